"""Hidden tools in Chat Completions, and joining the rounds of a completion, streamed or whole.

A completion has one message, so the rounds' texts become its paragraphs, and their lists are put end to end.

In a stream, the first piece of a call need not say whose it is: the name may come later, or in pieces. Chunks wait in a
queue while that is open, so that they can still go out unchanged if the call turns out to be the client's. Where it
depends on the arguments, they wait until the reply is over.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Request
from context_proxy.protocols.chat.reply import ChatAssembler, read_reply
from context_proxy.protocols.hidden_tool import (
    EVERY_CALL,
    Hidden,
    HiddenTools,
    Result,
    RoundAssembler,
    Tool,
    joined_usage,
    joined_usage_object,
)
from context_proxy.protocols.parts import as_parts
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")
_PARAGRAPH_BREAK = "\n\n"
_CALL_REASONS = ("tool_calls", "function_call")
_IDENTITY_FIELDS = ("id", "created")
_DONE = b"data: [DONE]\n\n"

# A call begins with an ID or a name, somewhere after `tool_calls` in its event. The same characters inside arguments do
# not match, as their quotes are escaped.
_CALLS = b'_calls"'
_ID_OR_NAME = re.compile(rb'"(?:id|name)"\s*:\s*"[^"]')


class ChatTools(HiddenTools):
    def can_offer(self, name: str, body: Object) -> bool:
        # The API does not take `tools` beside the older `functions`.
        if body.get("n") not in (None, 1) or body.get("functions"):
            return False
        return super().can_offer(name, body)

    def definition(self, tool: Tool) -> Object:
        return {"type": "function", "function": tool._asdict()}

    def result_items(self, results: Sequence[Result]) -> list[Object]:
        return [{"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in results]

    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        usage = joined_usage(rounds)
        messages = [reply.items[0] if reply.items else {} for reply in rounds]
        if not any(messages):
            return rounds[-1]._replace(usage=usage)
        joined = read_reply(_joined_message(messages, self.hidden), finish_reason=None, usage=usage)
        return rounds[-1]._replace(items=joined.items, usage=usage)

    def joined_body(self, rounds: Sequence[Object]) -> Object:
        choices = [choice for body in rounds for choice in as_objects(body.get("choices"))[:1]]
        messages = [as_object(choice.get("message")) for choice in choices]
        if not choices or (len(rounds) == 1 and not _hidden_calls(messages[0], self.hidden)):
            return rounds[-1]

        message = _joined_message(messages, self.hidden)
        choice = _with_finish_reason({**choices[-1], "message": message}, has_calls="tool_calls" in message)
        body = {**rounds[-1], **_identity_of(rounds[0]), "choices": [choice]}
        usage = joined_usage_object([each.get("usage") for each in rounds], output="completion_tokens")
        if usage:
            body["usage"] = usage
        return body

    def assembler(self, request: Request, previous: "_Assembler | None") -> RoundAssembler:
        return _Assembler(self.hidden, previous)


@dataclass(slots=True)
class _StreamedCall:
    given_index: int | None
    id: str = ""
    name: list[str] = field(default_factory=list)  # its pieces
    arguments: list[str] = field(default_factory=list)
    is_hidden: bool | None = None  # None while that is open
    index: int = 0  # the client's


class _Chunk(NamedTuple):
    payload: Object
    raw: bytes
    pieces: list[tuple[_StreamedCall, Object]]  # of calls


class _Assembler(RoundAssembler):
    def __init__(self, hidden: Hidden, previous: "_Assembler | None") -> None:
        super().__init__(ChatAssembler(), is_first=previous is None)
        self._hidden = hidden
        self._calls: list[_StreamedCall] = []
        self._open_calls: list[_StreamedCall] = []  # from the first whose owner is not known
        self._latest_call_at: dict[int | None, _StreamedCall] = {}
        self._queue: list[_Chunk] = []
        self._envelope: Object = {}  # the latest chunk's fields, other than its choices and usage
        self._last_choice: Object = {}  # the one with the finish reason
        self._usage: Any = None
        self._usage_has_own_chunk = False

        self._identity: Object = previous._identity if previous else {}
        self._next_index: int = previous._next_index if previous else 0
        self._earlier_usages: list[Any] = [*previous._earlier_usages, previous._usage] if previous else []
        self._earlier_messages: list[Object] = previous._earlier_messages + previous.reply().items if previous else []
        earlier = _joined_message(self._earlier_messages, EVERY_CALL) if previous else {}
        self._needs_break = {key for key in _TEXT_FIELDS if earlier.get(key)}
        self._details_start = _end_of_details(earlier)
        self._text_start = _start_after(earlier)

    def may_change(self, chunk: bytes) -> bool:
        if self._queue or not self._is_verbatim:
            return True
        start = chunk.find(_CALLS)
        while start >= 0:
            match = _ID_OR_NAME.search(chunk, start)
            if match is None:
                break
            if chunk.find(b"\n\n", start, match.start()) < 0:
                return True
            start = chunk.find(_CALLS, match.end())  # that was the ID of the next event in the chunk
        return False

    def _rewrite(self, kind: EventKind, payload: Object, raw: bytes) -> bytes:
        if kind is EventKind.ERROR:
            return self._error(payload, raw)
        if kind is not EventKind.DATA:
            return raw if self._is_first or kind is EventKind.KEEP_ALIVE else b""

        pieces = as_objects(as_object(_choice_of(payload).get("delta")).get("tool_calls"))
        self._queue.append(_Chunk(payload, raw, [(self._add_to_call(piece), piece) for piece in pieces]))
        return self._release(is_over=self.finished)

    def _add_to_call(self, piece: Object) -> _StreamedCall:
        """Pieces are matched to calls, and names put together, as the plain assembler does it."""
        index, call_id = as_count(piece.get("index")), as_text(piece.get("id"))
        call = self._latest_call_at.get(index)
        if call is None or (call_id and call.id not in ("", call_id)):
            call = self._latest_call_at[index] = _StreamedCall(index)
            self._calls.append(call)
            self._open_calls.append(call)

        # A client would append an ID or a name that the provider repeats.
        if call.id:
            piece.pop("id", None)
        call.id = call.id or call_id
        tool = _tool_of(piece)
        if call.name == [tool.get("name")]:
            del tool["name"]
        elif as_text(tool.get("name")):
            call.name.append(tool["name"])
        if arguments := tool.get("arguments") or tool.get("input"):
            call.arguments.append(as_text(arguments))
        return call

    def _release(self, *, is_over: bool) -> bytes:
        """The queued chunks, unless they have a call whose owner is still open."""
        hidden = self._hidden
        while self._open_calls:
            call = self._open_calls[0]
            name = "".join(call.name)
            is_followed = name in hidden.names and len(self._open_calls) > 1
            name_is_whole = is_followed or (name and call.arguments)
            may_be_hidden = not name_is_whole and any(one.startswith(name) for one in (*hidden.names, *hidden.unloaded))
            if not is_over and (may_be_hidden or name in hidden.unloaded):
                return b""
            self._settle(self._open_calls.pop(0), is_hidden=hidden.has(name, "".join(call.arguments)))
        queue, self._queue = self._queue, []
        return b"".join(chunk.raw if self._is_verbatim else self._shown(chunk) for chunk in queue)

    def _settle(self, call: _StreamedCall, *, is_hidden: bool) -> None:
        call.is_hidden = is_hidden
        if is_hidden:
            self._is_verbatim = False
            return
        call.index = self._next_index
        if self._is_verbatim and call.given_index is not None:
            call.index = max(call.index, call.given_index)  # some providers count from one
        self._next_index = call.index + 1

    def _shown(self, chunk: _Chunk) -> bytes:
        """The chunk without the hidden calls, and without what belongs to the closing events."""
        payload, choice = chunk.payload, _choice_of(chunk.payload)
        if payload.get("object") == "" and not (choice.get("delta") or choice.get("finish_reason")):
            return b""  # Azure's filter results, whose blank fields must not become those of the closing chunks
        self._identity = self._identity or _identity_of(payload)
        payload.update(self._identity)
        usage = payload.pop("usage", None)
        if usage:
            self._usage, self._usage_has_own_chunk = usage, not choice
        self._envelope = {key: value for key, value in payload.items() if key != "choices"}

        if choice.get("finish_reason"):
            self._last_choice = {key: value for key, value in choice.items() if key != "logprobs"}
            choice = {"index": 0, "delta": choice.get("delta"), "logprobs": choice.get("logprobs")}
        delta = self._shown_delta(as_object(choice.get("delta")), chunk.pieces)
        if not any(delta.values()):
            return b""
        if chunk.pieces and "logprobs" in choice:
            choice["logprobs"] = None  # they may spell out a hidden call
        return sse.encode({**self._envelope, "choices": [{**choice, "delta": delta, "finish_reason": None}]})

    def _shown_delta(self, delta: Object, pieces: list[tuple[_StreamedCall, Object]]) -> Object:
        if not self._is_first:
            delta.pop("role", None)
        delta.pop("tool_calls", None)
        shown_pieces = [{**piece, "index": call.index} for call, piece in pieces if not call.is_hidden]
        if shown_pieces:
            delta["tool_calls"] = shown_pieces
        for key in _TEXT_FIELDS:
            if key in self._needs_break and as_text(delta.get(key)):
                delta[key] = _PARAGRAPH_BREAK + delta[key]
                self._needs_break.remove(key)
        _amend_details(delta, start=self._details_start, hidden_ids=[call.id for call in self._calls if call.is_hidden])
        _shift_annotations(delta, by=self._text_start)
        return delta

    def _error(self, payload: Object, raw: bytes) -> bytes:
        if self._is_verbatim and not _hidden_calls(as_object(_choice_of(payload).get("delta")), self._hidden):
            return raw
        if "choices" in payload:
            payload["choices"] = [{**choice, "delta": {}} for choice in as_objects(payload["choices"])]
            payload.update(self._identity)
        return sse.encode(payload)

    def _closing(self, last_event: bytes) -> bytes:
        released = self._release(is_over=True)
        if self._is_verbatim:
            return released + last_event

        envelope = {"object": "chat.completion.chunk", **self._envelope, **self._identity}
        choice = _with_finish_reason({**self._last_choice, "index": 0, "delta": {}}, has_calls=self._next_index > 0)
        chunks = [{**envelope, "choices": [choice]}]
        usage = joined_usage_object([*self._earlier_usages, self._usage], output="completion_tokens")
        if usage:
            if self._usage_has_own_chunk:
                chunks.append({**envelope, "choices": []})
            chunks[-1]["usage"] = usage
        return released + b"".join(map(sse.encode, chunks)) + _DONE


def _hidden_calls(message: Object, hidden: Hidden) -> list[Object]:
    calls = as_objects(message.get("tool_calls"))
    return [call for call in calls if hidden.has(_tool_of(call).get("name"), _tool_of(call).get("arguments"))]


def _joined_message(messages: Sequence[Object], hidden: Hidden) -> Object:
    """The rounds' messages as one, without the hidden calls."""
    whole: Object = {}
    for message, of_round in hidden.by_round(messages):
        own = _hidden_calls(message, of_round)
        shown = {
            **message,
            "tool_calls": [call for call in as_objects(message.get("tool_calls")) if call not in own],
        }
        _amend_details(shown, start=_end_of_details(whole), hidden_ids=[call.get("id") for call in own])
        _shift_annotations(shown, by=_start_after(whole))
        for key, value in shown.items():
            whole[key] = _joined_field(key, whole.get(key), value)

    calls = whole.pop("tool_calls", None)
    if calls:
        # Some providers number the calls of a whole message too.
        whole["tool_calls"] = [{**call, "index": at} if "index" in call else call for at, call in enumerate(calls)]
    elif not whole.get("content"):
        whole["content"] = ""  # it may be null only beside a call
    return whole


def _with_finish_reason(choice: Object, *, has_calls: bool) -> Object:
    """The choice with a finish reason that speaks of calls only if the client has some."""
    reason = choice.get("finish_reason")
    if reason and (has_calls or reason not in _CALL_REASONS):
        return choice
    reason = "tool_calls" if has_calls else "stop"
    native = {"native_finish_reason": reason} if "native_finish_reason" in choice else {}  # OpenRouter's
    return {**choice, **native, "finish_reason": reason}


def _identity_of(completion: Object) -> Object:
    return {key: completion[key] for key in _IDENTITY_FIELDS if key in completion}


def _joined_field(key: str, before: Any, after: Any) -> Any:
    if not before or not after:
        return before or after
    if key in _TEXT_FIELDS and isinstance(before, str) and isinstance(after, str):
        return before + _PARAGRAPH_BREAK + after
    if isinstance(before, list) or isinstance(after, list):
        return as_parts(before) + as_parts(after)
    return after


def _tool_of(call: Object) -> Object:
    return as_object(call.get("function") or call.get("custom"))


def _end_of_details(message: Object) -> int:
    indexes = [as_count(detail.get("index")) for detail in as_objects(message.get("reasoning_details"))]
    return max((index + 1 for index in indexes if index is not None), default=0)


def _start_after(message: Object) -> int:
    """Where the next round's words begin in the joined content."""
    text = as_text(message.get("content"))
    return len(text) + len(_PARAGRAPH_BREAK) if text else 0


def _shift_annotations(message: Object, *, by: int) -> None:
    """A citation of a web page names the characters of the content that it belongs to."""
    if not by or not message.get("annotations"):
        return
    shifted = []
    for annotation in as_objects(message["annotations"]):
        cited = as_object(annotation.get("url_citation"))
        ends = {end: cited[end] + by for end in ("start_index", "end_index") if as_count(cited.get(end)) is not None}
        shifted.append({**annotation, "url_citation": cited | ends} if ends else annotation)
    message["annotations"] = shifted


def _amend_details(message: Object, *, start: int, hidden_ids: Container[Any]) -> None:
    """Clients merge `reasoning_details` by their index. One that signs a call has that call's ID."""
    details = as_objects(message.get("reasoning_details"))
    if details:
        message["reasoning_details"] = [
            detail if as_count(detail.get("index")) is None else {**detail, "index": start + detail["index"]}
            for detail in details
            if not (detail.get("id") and detail["id"] in hidden_ids)
        ]


def _choice_of(chunk: Object) -> Object:
    choices = as_objects(chunk.get("choices"))
    return choices[0] if choices else {}
