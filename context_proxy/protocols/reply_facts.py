"""What a reply says of itself: its ID, its model, why it ended and its usage. Nothing of its content is kept."""

import re
from typing import Any

from context_proxy.protocols import sse
from context_proxy.protocols.base import Usage
from context_proxy.protocols.chat import reply as chat
from context_proxy.protocols.messages import reply as messages
from context_proxy.protocols.responses import reply as responses
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_NAME = re.compile(r"[\w.:/@+=-]{1,256}", re.ASCII)
_CLOSING_TYPES = ("message_stop", "response.completed", "response.incomplete")
_ERROR_TYPES = ("error", "response.failed")
_UNFINISHED_STATUSES = ("queued", "in_progress")


class ReplyFacts:
    """Takes in a whole body, or the events of a stream. It needs no request, and accepts a reply of any shape."""

    def __init__(self, protocol: str) -> None:
        self.id: str | None = None
        self.model: str | None = None
        self.finish_reasons: dict[int, str] = {}  # by choice
        self.is_error = False
        self.is_closed = False  # the stream's last event has come
        self._protocol = protocol
        self._usage: Object = {}

    @property
    def usage(self) -> Usage:
        if self._protocol == "messages":
            return messages.read_reply([], stop_reason=None, usage=self._usage).usage
        if self._protocol in ("responses", "compact"):
            return responses.read_reply({"usage": self._usage}, echo={}).usage
        return chat.read_usage(self._usage)

    def feed(self, event: sse.Event) -> None:
        payload = sse.payload_of(event) or {}
        self.read(payload)
        if self.is_error or payload.get("type") in _CLOSING_TYPES or (event.data or b"").strip() == b"[DONE]":
            self.is_closed = True

    def read(self, payload: Object) -> None:
        # An event of Responses, and the first of Messages, hold the reply in a field.
        reply = as_object(payload.get("response")) or as_object(payload.get("message")) or payload
        self.id = self.id or _name(reply.get("id"))
        self.model = self.model or _name(reply.get("model"))
        for field, count in as_object(reply.get("usage")).items():
            self._usage[field] = count or self._usage.get(field, count)  # a later zero erases no count
        for index, given in _finish_reasons(reply):
            if reason := _name(given):
                self.finish_reasons[index] = reason
        if reply.get("error") or payload.get("type") in _ERROR_TYPES or "error" in self.finish_reasons.values():
            self.is_error = True


def _finish_reasons(reply: Object) -> list[tuple[int, Any]]:
    """In the provider's own words. Responses has a status in their place."""
    if "choices" in reply:
        choices = as_objects(reply["choices"])
        return [(as_count(choice.get("index")) or 0, choice.get("finish_reason")) for choice in choices]
    if "output" in reply and reply.get("status") not in _UNFINISHED_STATUSES:
        return [(0, as_object(reply.get("incomplete_details")).get("reason") or reply.get("status"))]
    return [(0, reply.get("stop_reason") or as_object(reply.get("delta")).get("stop_reason"))]


def _name(value: Any) -> str | None:
    """None for anything else, such as a sentence that a provider put where a name belongs."""
    text = as_text(value)
    return text if _NAME.fullmatch(text) else None
