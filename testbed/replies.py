"""A reply in each protocol's wire format, whole or as a stream."""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from testbed.prompts import Object


@dataclass
class Say:
    text: str = ""
    calls: list[tuple[str, str, Object]] = field(default_factory=list)  # ID, name, arguments
    items: list[Object] = field(default_factory=list)  # in Responses, output of other kinds, which follows the calls
    cut_off: bool = False
    delay: float = 0  # seconds before the first byte
    pace: float = 0  # and between events
    stop_after: int | None = None  # events, after which the stream ends early
    abort: bool = False  # it ends by dropping the connection
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # of the prompt; None where the provider says nothing of a cache
    written_tokens: int | None = None
    written_for_an_hour: int = 0  # of those
    thinking: str = ""  # signed, in each protocol's way


def whole(protocol: str, say: Say, prompt: int) -> Object:
    used = len(say.text) // 4 + 1
    if protocol == "chat":
        message: Object = {"role": "assistant", "content": say.text or (None if say.calls else ""), "refusal": None}
        functions = [(id_, {"name": name, "arguments": json.dumps(given)}) for id_, name, given in say.calls]
        if functions:
            message["tool_calls"] = [{"id": id_, "type": "function", "function": f} for id_, f in functions]
        if say.thinking:
            signed = {"text": say.thinking, "signature": _signed(say.thinking)["signature"]}
            message["reasoning_details"] = [{"type": "reasoning.text", **signed, "index": 0}]  # as OpenRouter has it
        finish = "length" if say.cut_off else "tool_calls" if say.calls else "stop"
        usage: Object = {"prompt_tokens": prompt, "completion_tokens": used, "total_tokens": prompt + used}
        if say.cached_tokens is not None:
            written = {} if say.written_tokens is None else {"cache_write_tokens": say.written_tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": say.cached_tokens, **written}
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return {**_identity("chatcmpl"), "object": "chat.completion", "created": 1, "choices": choices, "usage": usage}
    usage = {"input_tokens": prompt, "output_tokens": used}
    if protocol == "messages":
        if say.cached_tokens is not None:
            usage["cache_read_input_tokens"] = say.cached_tokens
            usage["cache_creation_input_tokens"] = say.written_tokens or 0
            if say.written_for_an_hour:
                usage["cache_creation"] = {"ephemeral_1h_input_tokens": say.written_for_an_hour}
            usage["input_tokens"] -= say.cached_tokens + (say.written_tokens or 0)
        blocks = [_signed(say.thinking)] if say.thinking else []
        blocks += [{"type": "text", "text": say.text}] if say.text else []
        blocks += [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given in say.calls]
        stop = "max_tokens" if say.cut_off else "tool_use" if say.calls else "end_turn"
        ending = {"stop_reason": stop, "stop_sequence": None, "usage": usage}
        return {**_identity("msg"), "type": "message", "role": "assistant", "content": blocks, **ending}
    text = {"type": "output_text", "text": say.text, "annotations": []}
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": _signed(say.thinking)["signature"]}
    output: list[Object] = [reasoning] if say.thinking else []
    output += [{"type": "message", "role": "assistant", "content": [text]}] if say.text else []
    output += [{"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)} for i, n, a in say.calls]
    output = [{**item, "id": _identity("item")["id"], "status": "completed"} for item in (*output, *say.items)]
    cached = {"cached_tokens": say.cached_tokens or 0}
    if say.written_tokens is not None:
        cached["cache_write_tokens"] = say.written_tokens
    details = {"input_tokens_details": cached, "output_tokens_details": {"reasoning_tokens": 0}}
    ending = {
        "status": "incomplete" if say.cut_off else "completed",
        "usage": {**usage, **details, "total_tokens": prompt + used},
    }
    options = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {**_identity("resp"), "object": "response", "created_at": 1, "output": output, **ending, **options}


def events(protocol: str, reply: Object) -> Iterator[bytes]:
    if protocol == "chat":
        yield from (f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chat_chunks(reply))
        yield b"data: [DONE]\n\n"
        return
    for number, event in enumerate(message_events(reply) if protocol == "messages" else _responses(reply)):
        event = {**event, "sequence_number": number} if protocol == "responses" else event
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def _identity(prefix: str) -> Object:
    return {"id": f"{prefix}_{secrets.token_hex(8)}", "model": "mock"}


def _signed(thinking: str) -> Object:
    return {"type": "thinking", "thinking": thinking, "signature": f"signed:{thinking}"}


def pieces_of(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


def chat_chunks(reply: Object) -> Iterator[Object]:
    head = {"id": reply["id"], "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    (choice,) = reply["choices"]
    deltas: list[Object] = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_details": [block]} for block in choice["message"].get("reasoning_details", [])]
    deltas += [{"content": piece} for piece in pieces_of(choice["message"]["content"] or "")]
    for index, call in enumerate(choice["message"].get("tool_calls", [])):
        deltas.append({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        pieces = pieces_of(call["function"]["arguments"])
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
    yield from ({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas)
    yield {
        **head,
        "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}],
        "usage": reply["usage"],
    }


def message_events(reply: Object) -> Iterator[Object]:
    yield {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}}
    for index, block in enumerate(reply["content"]):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces_of(block["text"])]
            yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        elif block["type"] == "thinking":
            fields = ("thinking", "signature")
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in fields]
            yield {"type": "content_block_start", "index": index, "content_block": block | dict.fromkeys(fields, "")}
        else:
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces_of(json.dumps(block["input"]))]
            yield {"type": "content_block_start", "index": index, "content_block": {**block, "input": {}}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": reply["usage"]["output_tokens"]}}
    yield {"type": "message_stop"}


def _responses(reply: Object) -> Iterator[Object]:
    yield {"type": "response.created", "response": {**reply, "output": [], "status": "in_progress", "usage": None}}
    for index, item in enumerate(reply["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty: Object = {name: type(item[name])() for name in ("content", "arguments") if name in item}
        yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **empty}}
        for part in item.get("content", []):
            yield {"type": "response.content_part.added", **at, "content_index": 0, "part": {**part, "text": ""}}
            for piece in pieces_of(part["text"]):
                yield {"type": "response.output_text.delta", **at, "content_index": 0, "delta": piece, "logprobs": []}
        for piece in pieces_of(item["arguments"] if item["type"] == "function_call" else ""):
            yield {"type": "response.function_call_arguments.delta", **at, "delta": piece}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{reply['status']}", "response": reply}
