"""Drives a joiner as the gateway does, and reads its stream as the real SDKs do."""

import asyncio
import json
from dataclasses import dataclass, field
from itertools import pairwise

import openai
from anthropic.lib.streaming._messages import accumulate_event
from openai._models import construct_type
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from context_proxy.gateway.relay import Relay
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.hidden_tool import Hidden, StreamJoiner, Tool

HIDDEN = "context_recall"
TOOL = Tool(HIDDEN, "Looks back.", {"type": "object"})
TOOLS = {name: adapter.hidden_tools(Hidden(frozenset([HIDDEN]))) for name, adapter in ADAPTERS.items()}


def request_for(protocol, **fields):
    adapter = ADAPTERS[protocol]
    return adapter.parse({"model": "m", adapter.field: [{"role": "user", "content": "Go."}], **fields})


def joiner_for(protocol, **fields):
    return StreamJoiner(request_for(protocol, **fields), TOOLS[protocol])


@dataclass
class Relayed:
    live: bytes = b""
    ending: bytes = b""
    rounds: list = field(default_factory=list)

    @property
    def stream(self):
        return self.live + self.ending


async def _chunks_from(chunks):
    for chunk in chunks:
        if isinstance(chunk, Exception):
            raise chunk
        yield chunk


async def _ignore(_keep_alives):
    pass


def relay_round(joiner, chunks, relayed):
    async def run():
        relay = Relay(_chunks_from(chunks), joiner.assembler())
        await relay.open(_ignore)
        if relay.refusal:
            return
        while data := await relay.take():
            relayed.live += data
        relayed.rounds.append(relay.assembled().reply())
        relayed.ending = relay.ending

    asyncio.run(run())


def relay_rounds(protocol, *streams, **fields):
    joiner, relayed = joiner_for(protocol, **fields), Relayed()
    for number, chunks in enumerate(streams):
        if number:
            joiner.next_round()
        relay_round(joiner, chunks, relayed)
    return relayed


def split(data, cuts):
    offsets = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(offsets)]


def payloads(stream):
    events = sse.read(stream)
    return [json.loads(event.data) for event in events if event.data and event.data != b"[DONE]"]


def accumulated(protocol, stream):
    """The body that the SDK makes of a stream, which is checked to be one reply with no holes."""
    return {"chat": _completion, "messages": _message, "responses": _response}[protocol](stream, payloads(stream))


def _completion(stream, chunks):
    assert stream.count(b"data: [DONE]") == 1
    assert stream.rstrip().endswith(b"[DONE]")
    assert len({chunk["id"] for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [bool(choice.get("finish_reason")) for choice in choices] == [False] * (len(choices) - 1) + [True]
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(construct_type(type_=ChatCompletionChunk, value=chunk))
    body = state.current_completion_snapshot.to_dict(warnings=False)
    assert body["choices"][0]["message"]["role"] == "assistant"
    return body


def _message(_stream, events):
    types = [event["type"] for event in events]
    assert [each for each in types if each.startswith("message")] == ["message_start", "message_delta", "message_stop"]
    assert types[-1] == "message_stop"
    for edge in ("content_block_start", "content_block_stop"):
        assert [event["index"] for event in events if event["type"] == edge] == list(range(types.count(edge)))
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    return message.to_dict(warnings=False)


def _response(_stream, events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, last = [event["response"] for event in events if "response" in event]
    assert first["id"] == last["id"]
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in events:
        state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))

    # The SDK takes the last event's word for the output, so the events before it are compared with that.
    done = [(event["output_index"], event["item"]) for event in events if event["type"] == "response.output_item.done"]
    assert done == list(enumerate(last["output"]))
    ids = [item["id"] for item in last["output"]]
    assert len(set(ids)) == len(ids)
    assert all(event["item_id"] == ids[event["output_index"]] for event in events if "item_id" in event)
    return state._completed_response.to_dict(warnings=False) if last["status"] == "completed" else last
