"""The wire formats that no client of the proxy speaks: Gemini's, Bedrock's Converse and Ollama's."""

import base64
import json
import struct
import zlib
from collections.abc import Iterator

from testbed import prompts, replies
from testbed.prompts import Line, Object
from testbed.replies import Say, pieces_of

SSE = "text/event-stream"
AWS_EVENTS = "application/vnd.amazon.eventstream"
NDJSON = "application/x-ndjson"
LISTINGS = ("models", "catalogue", "running", "show")  # endpoints that describe the model
_AWS_STRING_HEADER = 7


def lines_of(protocol: str, body: Object) -> list[Line]:
    if protocol == "gemini":
        system = either(body, "systemInstruction", "system_instruction")
        turns = [*([{**system, "role": "system"}] if system else []), *body["contents"]]
        return [_gemini_line(turn) for turn in turns]
    if protocol == "converse":
        opening = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        return [_converse_line(message) for message in (*opening, *body["messages"])]
    if protocol == "ollama":
        return [_ollama_line(message) for message in body["messages"]]
    return prompts.lines_of(protocol, body)


def either(fields: Object, *spellings: str) -> Object:
    """Google's JSON takes each field in camel case or in snake case."""
    return next((fields[name] for name in spellings if name in fields), {})


def _gemini_line(turn: Object) -> Line:
    """Calls are paired with their results by name."""
    line = Line(turn.get("role", "user").replace("model", "assistant"))
    for part in turn["parts"]:
        if call := either(part, "functionCall", "function_call"):
            line.calls.append(call["name"])
            line.arguments += json.dumps(call.get("args", {}))
        elif result := either(part, "functionResponse", "function_response"):
            line.role = "tool"
            line.results.append(result["name"])
            line.text += json.dumps(result["response"], ensure_ascii=False)
        elif not part.get("thought"):
            line.text += part.get("text", "")
            line.images += bool(either(part, "inlineData", "inline_data", "fileData", "file_data"))
    return line


def _converse_line(message: Object) -> Line:
    line = Line(message["role"])
    for block in message["content"]:
        if "toolUse" in block:
            line.calls.append(block["toolUse"]["toolUseId"])
            line.arguments += json.dumps(block["toolUse"]["input"])
        elif "toolResult" in block:
            line.role = "tool"
            line.results.append(block["toolResult"]["toolUseId"])
            line.text += "".join(part.get("text", "") for part in block["toolResult"]["content"])
        else:
            line.text += block.get("text", "")
            line.images += "image" in block
    return line


def _ollama_line(message: Object) -> Line:
    line = Line(message["role"], str(message.get("content") or ""), images=len(message.get("images") or []))
    if line.role == "tool":
        line.results.append(message.get("tool_call_id", ""))
    for call in message.get("tool_calls") or []:
        line.calls.append(call.get("id", ""))
        line.arguments += json.dumps(call["function"]["arguments"])
    return line


def thought_signature(arguments: Object) -> str:
    """What Gemini puts on the first call of a reply."""
    return base64.b64encode(f"signed:{zlib.crc32(json.dumps(arguments, sort_keys=True).encode())}".encode()).decode()


def whole(protocol: str, say: Say, model: str) -> Object:
    """A reply, with its usage still to be filled in."""
    if protocol == "gemini":
        parts: list[Object] = [{"text": say.thinking, "thought": True}] if say.thinking else []
        parts += [{"text": say.text}] if say.text else []
        for position, (_, name, given) in enumerate(say.calls):
            signature = {} if position else {"thoughtSignature": thought_signature(given)}
            parts.append({"functionCall": {"name": name, "args": given}, **signature})
        finish = "MAX_TOKENS" if say.cut_off else "STOP"  # after a call too
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish, "index": 0}
        return {"candidates": [candidate], "modelVersion": model}
    if protocol == "converse":
        reasoning = {"reasoningText": {"text": say.thinking, "signature": f"signed:{say.thinking}"}}
        blocks: list[Object] = [{"reasoningContent": reasoning}] if say.thinking else []
        blocks += [{"text": say.text}] if say.text else []
        blocks += [{"toolUse": {"toolUseId": id_, "name": name, "input": given}} for id_, name, given in say.calls]
        stop = "max_tokens" if say.cut_off else "tool_use" if say.calls else "end_turn"
        output = {"message": {"role": "assistant", "content": blocks}}
        return {"output": output, "stopReason": stop, "metrics": {"latencyMs": 1}}
    if protocol == "ollama":
        message: Object = {"role": "assistant", "content": say.text}
        if say.thinking:
            message["thinking"] = say.thinking
        if say.calls:
            message["tool_calls"] = [
                {"id": id_, "function": {"index": index, "name": name, "arguments": given}}
                for index, (id_, name, given) in enumerate(say.calls)
            ]
        ending = {"done": True, "done_reason": "length" if say.cut_off else "stop"}
        return {"model": model, "created_at": "2026-01-01T00:00:00Z", "message": message, **ending}
    return {**replies.whole(protocol, say, prompt=0), "model": model}


def gemini_events(reply: Object) -> Iterator[bytes]:
    """Text comes in pieces and each call comes whole. Only the last chunk has a finish reason."""
    (candidate,) = reply["candidates"]
    parts: list[Object] = []
    for part in candidate["content"]["parts"]:
        parts += [{**part, "text": piece} for piece in pieces_of(part["text"])] if "text" in part else [part]
    candidates: list[Object] = [{"content": {"role": "model", "parts": [part]}, "index": 0} for part in parts]
    candidates.append({**candidate, "content": {"role": "model", "parts": [{"text": ""}]}})
    for each in candidates:
        yield f"data: {json.dumps({**reply, 'candidates': [each]})}\r\n\r\n".encode()


def converse_events(reply: Object) -> Iterator[bytes]:
    yield _aws_event("messageStart", {"role": "assistant"})
    for index, block in enumerate(reply["output"]["message"]["content"]):
        at = {"contentBlockIndex": index}
        deltas: list[Object]
        if "toolUse" in block:
            start = {name: block["toolUse"][name] for name in ("toolUseId", "name")}
            yield _aws_event("contentBlockStart", {**at, "start": {"toolUse": start}})
            deltas = [{"toolUse": {"input": piece}} for piece in pieces_of(json.dumps(block["toolUse"]["input"]))]
        elif "reasoningContent" in block:
            fields = block["reasoningContent"]["reasoningText"]
            deltas = [{"reasoningContent": {name: value}} for name, value in fields.items()]
        else:
            deltas = [{"text": piece} for piece in pieces_of(block["text"])]
        yield from (_aws_event("contentBlockDelta", {**at, "delta": delta}) for delta in deltas)
        yield _aws_event("contentBlockStop", at)
    yield _aws_event("messageStop", {"stopReason": reply["stopReason"]})
    yield _aws_event("metadata", {"usage": reply["usage"], "metrics": reply["metrics"]})


def invoke_events(reply: Object) -> Iterator[bytes]:
    """Bedrock's InvokeModel wraps each of Anthropic's own events."""
    for event in replies.message_events(reply):
        yield _aws_event("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def _aws_event(kind: str, payload: Object) -> bytes:
    """Two lengths and their checksum, the headers, the payload, and a checksum of all that."""
    headers = b""
    for name, value in {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}.items():
        headers += bytes([len(name)]) + name.encode() + struct.pack(">BH", _AWS_STRING_HEADER, len(value))
        headers += value.encode()
    data = json.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + data
    return frame + struct.pack(">I", zlib.crc32(frame))


def ollama_events(reply: Object) -> Iterator[bytes]:
    message, empty = reply["message"], {"role": "assistant", "content": ""}
    deltas: list[Object] = [
        {name: piece} for name in ("thinking", "content") for piece in pieces_of(message.get(name, ""))
    ]
    deltas += [{"tool_calls": [call]} for call in message.get("tool_calls", [])]
    head = {"model": reply["model"], "created_at": reply["created_at"], "done": False}
    for chunk in (*({**head, "message": empty | delta} for delta in deltas), {**reply, "message": empty}):
        yield f"{json.dumps(chunk)}\n".encode()
