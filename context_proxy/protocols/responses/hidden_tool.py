"""Hidden tools in Responses. The rounds' items follow one another, without the hidden calls.

A response object repeats the request's `tools`, so it has to be amended even if the hidden tool is never called.

A server that bridges to Chat Completions may announce a call before it knows the name. Events then wait in a queue
until that call is done, as they do for one that its arguments may make a hidden call.
"""

from collections.abc import Container, Sequence

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Request
from context_proxy.protocols.hidden_tool import (
    EVERY_CALL,
    Hidden,
    HiddenTools,
    Indexes,
    Result,
    RoundAssembler,
    Tool,
    has_room_for,
    joined_usage_object,
)
from context_proxy.protocols.responses.reply import ResponsesAssembler, failure_event, read_reply
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

# These are the first round's. A later round may have been sent with another `tool_choice` than the client's.
_FIRST_ROUND_FIELDS = ("id", "created_at", "tool_choice")

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


class ResponsesTools(HiddenTools):
    def can_offer(self, name: str, body: Object) -> bool:
        return super().can_offer(name, body) and has_room_for(name, tools_in_input(body))

    def definition(self, tool: Tool) -> Object:
        # This API is strict by default, which would make every parameter a required one.
        return {"type": "function", **tool._asdict(), "strict": False}

    def result_items(self, results: Sequence[Result]) -> list[Object]:
        return [{"type": "function_call_output", "call_id": each.call_id, "output": each.text} for each in results]

    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        # Each round's `whole` has the request's echo already.
        return read_reply(self.joined_body([reply.whole or {} for reply in rounds]), echo={})

    def joined_body(self, rounds: Sequence[Object]) -> Object:
        return _joined_response(rounds, self.hidden)

    def assembler(self, request: Request, previous: "_Assembler | None") -> RoundAssembler:
        return _Assembler(self.hidden, request.echo, previous)


def tools_in_input(body: Object) -> list[Object]:
    holders = [item for item in as_objects(body.get("input")) if item.get("type") in _ITEMS_WITH_TOOLS]
    return [tool for item in holders for tool in as_objects(item.get("tools"))]


class _Assembler(RoundAssembler):
    plain: ResponsesAssembler

    def __init__(self, hidden: Hidden, echo: Object, previous: "_Assembler | None") -> None:
        super().__init__(ResponsesAssembler(echo), is_first=previous is None)
        self._hidden = hidden
        self._echo = echo
        self._hidden_ids: set[str] = set()
        self._open_calls: set[int | None] = set()  # by index
        self._queue: list[tuple[Object, bytes]] = []
        self._has_begun = False
        self._indexes: Indexes = Indexes(previous._indexes if previous else None)
        self._sequence_number: int = previous._sequence_number if previous else 0  # the client's next
        self._earlier: list[Object] = previous._responses() if previous else []
        self._taken_ids = _ids_of(_joined_output(self._earlier, EVERY_CALL))

    def may_change(self, chunk: bytes) -> bool:
        return self._has_own_numbers or chunk.find(b"_item.") >= 0

    def failure(self, error: ProxyError) -> bytes:
        return failure_event(error, self._sequence_number) if self._has_own_numbers else self.plain.failure(error)

    @property
    def _has_own_numbers(self) -> bool:
        """Whether the client has been sent anything other than the provider's events so far."""
        return not self._is_verbatim or bool(self._queue)

    def _responses(self) -> list[Object]:
        return [*self._earlier, self.reply().whole or {}]

    def _rewrite(self, kind: EventKind, payload: Object, raw: bytes) -> bytes:
        if not self._has_own_numbers:
            self._sequence_number = self.plain.sequence_number  # that of the event in hand
        if kind is EventKind.DATA or (kind is EventKind.KEEP_ALIVE and self._has_begun):
            self._has_begun = True
            self._queue.append((payload, raw))
            self._note_call(payload)
            return b"" if self._open_calls else self._release()
        if kind is EventKind.PRELUDE and not self._is_verbatim:
            return b""
        if as_object(payload.get("response")):
            return self._response_event(payload, raw)
        if self._is_verbatim:
            return raw
        if kind is EventKind.KEEP_ALIVE:
            payload.pop("sequence_number", None)  # this attempt may yet be dropped, so it cannot use up numbers
        return self._encode(payload)

    def _note_call(self, payload: Object) -> None:
        index = as_count(payload.get("output_index"))
        item = as_object(payload.get("item"))
        if item.get("type") != "function_call":
            return
        name = as_text(item.get("name"))
        if payload.get("type") != "response.output_item.done" and (not name or name in self._hidden.unloaded):
            self._open_calls.add(index)
            return
        self._open_calls.discard(index)
        if _is_hidden_call(item, self._hidden):
            self._is_verbatim = False
            self._hidden_ids |= _ids_of([item])
            if index is not None:
                self._indexes.hidden.add(index)

    def _release(self) -> bytes:
        queue, self._queue = self._queue, []
        return b"".join(self._item_event(payload, raw) for payload, raw in queue)

    def _item_event(self, payload: Object, raw: bytes) -> bytes:
        index = as_count(payload.get("output_index"))
        item = as_object(payload.get("item"))
        item_id = as_text(payload.get("item_id") or item.get("id"))
        is_hidden = item_id in self._hidden_ids if index is None else index in self._indexes.hidden
        if is_hidden or (item.get("type") == "function_call" and as_text(item.get("name")) in self._hidden.names):
            return b""

        if index is not None:
            payload["output_index"] = self._indexes.for_client(index)
        if self._is_verbatim:
            return raw
        if item:
            payload["item"] = _with_free_id(item, "id", self._taken_ids)
        if "response_id" in payload and self._earlier:
            payload["response_id"] = self._earlier[0].get("id")
        event = self._encode(_with_free_id(payload, "item_id", self._taken_ids))
        self._sequence_number += 1
        return event

    def _response_event(self, payload: Object, raw: bytes) -> bytes:
        given = payload["response"]
        if any(_is_hidden_call(item, self._hidden) for item in as_objects(given.get("output"))):
            self._is_verbatim = False
        if not self._is_verbatim:
            # This is the last event. It is not counted, since it is not sent if another round follows.
            return self._encode({**payload, "response": _joined_response(self._responses(), self._hidden)})

        response = _with_client_tools(given, self._hidden)
        if response is given:
            return self._release() + raw
        response |= self._echo
        return self._release() + sse.encode({**payload, "response": response}, name=as_text(payload.get("type")))

    def _encode(self, payload: Object) -> bytes:
        if "sequence_number" in payload:
            payload["sequence_number"] = self._sequence_number
        return sse.encode(payload, name=as_text(payload.get("type")))


def _joined_response(rounds: Sequence[Object], hidden: Hidden) -> Object:
    """The rounds' response objects as one, with no sign of the hidden tools. It may be the very one given."""
    response = _with_client_tools(rounds[-1], hidden)
    output = _joined_output(rounds, hidden)
    if len(rounds) == 1 and len(output) == len(as_objects(response.get("output"))):
        return response

    response = {**response, "output": output}
    for field in _FIRST_ROUND_FIELDS:
        if field in rounds[0]:
            response[field] = rounds[0][field]
        else:
            response.pop(field, None)
    usage = joined_usage_object([each.get("usage") for each in rounds], output="output_tokens")
    if usage:
        response["usage"] = usage
    if isinstance(response.get("output_text"), str):  # the SDKs work this out, but some servers send it
        response["output_text"] = "".join(as_text(each.get("output_text")) for each in rounds)
    return response


def _with_client_tools(response: Object, hidden: Hidden) -> Object:
    tools = as_objects(response.get("tools"))
    if tools and hidden.client_tools:
        return {**response, "tools": hidden.client_tools}
    # A server that bridges to Chat Completions may repeat the tools in that protocol's shape.
    kept = [tool for tool in tools if as_text(as_object(tool.get("function") or tool).get("name")) not in hidden.names]
    return response if len(kept) == len(tools) else {**response, "tools": kept}


def _joined_output(rounds: Sequence[Object], hidden: Hidden) -> list[Object]:
    output: list[Object] = []
    for response, of_round in hidden.by_round(rounds):
        taken = _ids_of(output)
        items = as_objects(response.get("output"))
        output += [_with_free_id(item, "id", taken) for item in items if not _is_hidden_call(item, of_round)]
    return output


def _is_hidden_call(item: Object, hidden: Hidden) -> bool:
    return item.get("type") == "function_call" and hidden.has(item.get("name"), item.get("arguments"))


def _ids_of(items: list[Object]) -> set[str]:
    return {as_text(item.get("id")) for item in items} - {""}


def _with_free_id(holder: Object, field: str, taken: Container[str]) -> Object:
    """Some servers number the items of each response afresh, and clients tell items apart by their IDs."""
    given = as_text(holder.get(field))
    if given not in taken:
        return holder
    number = 2
    while f"{given}_{number}" in taken:
        number += 1
    return {**holder, field: f"{given}_{number}"}
