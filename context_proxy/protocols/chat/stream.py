"""Puts a streamed chat completion back together."""

from typing import Any

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.adapter import EventKind, Reply, Usage
from context_proxy.protocols.envelope import openai_error, payload_of
from context_proxy.protocols.fragments import Fragments, joined
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_STREAMED = {"content", "refusal", "reasoning_content", "reasoning", "arguments", "input", "data", "transcript"}
_STREAMED |= {"thinking", "signature", "text", "summary"}


def read_reply(message: Object, finish: Any, usage: Any) -> Reply:
    """Null and empty fields are left out, since strict providers refuse them when the reply is sent back."""
    item = {"role": "assistant", **{key: value for key, value in message.items() if value not in (None, [], {})}}
    if not item.get("content"):
        item["content"] = None if "tool_calls" in item or "function_call" in item else ""
    usage = as_object(usage)
    cached = as_object(usage.get("prompt_tokens_details")).get("cached_tokens", usage.get("prompt_cache_hit_tokens"))
    counts = Usage(as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens")), as_count(cached))
    return Reply([item], counts, finish == "length", finish == "content_filter" or bool(item.get("refusal")))


class ChatAssembler:
    """With `n` above one, the first choice is the one that is kept."""

    signs: tuple[bytes, ...] = (b"[DONE]", b"error")

    def __init__(self) -> None:
        self._message: Object = {}
        self._text: Fragments | None = None
        self._calls: list[Object] = []
        self._call_at: dict[int | None, Object] = {}
        self._finish: Any = None
        self._usage: Any = None

    @property
    def finished(self) -> bool:
        return self._finish is not None

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        chunk = payload_of(event) if event.data != b"[DONE]" else {}
        if not chunk:
            return EventKind.END if (event.data or b"").strip() == b"[DONE]" else EventKind.DATA, event.raw
        if chunk.get("error"):
            return EventKind.ERROR, event.raw
        self._usage = chunk.get("usage") or self._usage
        match chunk.get("choices"):
            case [{"index": 0, "delta": {"content": str(text)} as delta} as only] if self._text is not None:
                if len(delta) == 1 and not only.get("finish_reason"):  # nearly every chunk
                    self._text.append(text)
                    return EventKind.DATA, event.raw
        for choice in as_objects(chunk.get("choices")):
            if not choice.get("index"):
                _merge(self._message, delta := as_object(choice.get("delta")))
                if "tool_calls" in delta:
                    self._add_calls(as_objects(delta["tool_calls"]))
                self._text = known if isinstance(known := self._message.get("content"), Fragments) else None
                self._finish = choice.get("finish_reason") or self._finish
        return EventKind.ERROR if self._finish == "error" else EventKind.DATA, event.raw

    def reply(self) -> Reply:
        return read_reply(joined({**self._message, "tool_calls": self._calls}), self._finish, self._usage)

    def failure(self, error: ProxyError) -> bytes:
        return sse.encode(openai_error(error))

    def _add_calls(self, pieces: list[Object]) -> None:
        """Some providers send no index, or the same one for every call: then a new ID starts a new call."""
        for piece in pieces:
            index = as_count(piece.pop("index", None))
            call = self._call_at.get(index)
            if call is None or (piece.get("id") and call.get("id") not in (None, piece["id"])):
                call = self._call_at[index] = {"type": "function"}
                self._calls.append(call)
            _merge(call, piece)


def _merge(whole: Object, delta: Object, depth: int = 0) -> None:
    for key, value in delta.items():
        known = whole.get(key)
        if value is None or key == "tool_calls" or depth > 8:
            continue
        if isinstance(value, str) and (key in _STREAMED or (key == "name" and known != [value])):
            if not isinstance(known, Fragments):
                known = whole[key] = Fragments()
            known.append(value)
        elif isinstance(value, dict):
            _merge(known if isinstance(known, dict) else _reset(whole, key, {}), value, depth + 1)
        elif isinstance(value, list):
            _extend(known if type(known) is list else _reset(whole, key, []), value, depth + 1)
        elif key != "name" and (value != "" or known is None):
            whole[key] = value


def _reset(whole: Object, key: str, empty: Any) -> Any:
    whole[key] = empty
    return empty


def _extend(blocks: list[Any], pieces: list[Any], depth: int) -> None:
    """Thinking arrives as pieces of blocks. A signature closes a block."""
    for piece in pieces:
        last = as_object(blocks[-1]) if blocks else {}
        kind = as_text(as_object(piece).get("type"))
        if kind not in ("thinking", "text", "reasoning.text", "reasoning.summary"):
            blocks.append(piece)
            continue
        if (last.get("type"), last.get("index")) != (kind, piece.get("index")) or joined(last.get("signature")):
            blocks.append(last := {})
        elif piece.get("signature") and piece.get("thinking") == joined(last.get("thinking")):
            piece = {**piece, "thinking": ""}  # LiteLLM repeats the whole text beside the signature
        _merge(last, piece, depth)
