"""Spans, as the rest of the proxy sees them. This module imports nothing of OpenTelemetry.

Only the web server opens a trace. Every other span is a child of the current one, which is kept in a context variable,
so a background job stays under the request that started it. Where there is no trace, as in the library, the current
span is one that does nothing and is its own child.

No attribute may hold message text, a query, the text of an error, a key or an end user's ID.
"""

from collections.abc import Mapping
from contextvars import ContextVar

from context_proxy.telemetry.logs import RequestTrace

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

Attributes = Mapping[str, str | int | float | list[str] | None]  # None and "" are left out


class Span:
    """The span that does nothing. A `with` block makes a span the current one, and ends it."""

    is_recorded = False

    def child(self, name: str, *, conversation: str = "", is_call: bool = False) -> "Span":
        """It belongs to its parent's conversation unless one is named. `is_call` is for a call to another server."""
        return self

    def follow(self, request: RequestTrace) -> None:
        """Take the attributes of this request, which is still being filled in."""

    def set(self, attributes: Attributes) -> None:
        pass

    def add_event(self, name: str, attributes: Attributes) -> None:
        pass

    def fail(self, error_type: str) -> None:
        """`error_type` is a code, never a message."""

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts."""

    def headers(self) -> dict[str, str]:
        """Those that make another server's spans children of this one."""
        return {}

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass


NO_SPAN = Span()
CURRENT: ContextVar[Span] = ContextVar("context_proxy.span", default=NO_SPAN)
current = CURRENT.get


def span(name: str, *, conversation: str = "") -> Span:
    return current().child(name, conversation=conversation)


def is_wanted(environment: Mapping[str, str]) -> bool:
    """Whether the `OTEL_*` variables ask for traces. The SDK is not asked, since it is imported only if so."""
    exporter = environment.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    return bool(exporter or any(map(environment.get, _ENDPOINT_VARIABLES)))
