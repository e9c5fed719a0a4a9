"""The client's side of an exchange: its request, and the way back to it."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from context_proxy.prompt.draft import Plan
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.providers.upstream import Caller, Headers, UpstreamResponse
from context_proxy.telemetry.observer import RequestTrace
from context_proxy.text import jsonio


class ClientRequest(Struct, frozen=True):
    caller: Caller
    adapter: ProtocolAdapter
    body: bytes
    trace: RequestTrace
    limit_unread: Callable[[float], None] | None = None  # sets the seconds for which it may leave its reply unread


class ResponseWriter(Protocol):
    @property
    def started(self) -> bool:
        """Whether the status and headers have gone out."""

    async def start(self, status: int, headers: Headers, length: int | None) -> None: ...

    async def write(self, data: bytes, last: bool) -> None: ...


def context_headers(plan: Plan, warnings: list[str]) -> Headers:
    headers = [
        ("x-context-action", plan.action),
        ("x-context-original-tokens", str(plan.original_tokens)),
        ("x-context-forwarded-tokens", str(plan.forwarded_tokens)),
        ("x-context-restored", str(plan.restored)),
    ]
    if warnings:
        headers.append(("x-context-warning", ", ".join(warnings)))
    return headers


async def start_stream(writer: ResponseWriter, response: UpstreamResponse, headers: Headers) -> None:
    """It has started already if keep-alives were passed on."""
    if writer.started:
        return
    if "x-accel-buffering" not in dict(response.headers):
        headers = [("x-accel-buffering", "no"), *headers]  # or nginx would hold the events back
    await writer.start(200, [*response.headers, *headers], None)


async def send_whole(
    writer: ResponseWriter, adapter: ProtocolAdapter, response: UpstreamResponse, headers: Headers
) -> None:
    body = response.body
    if response.error:
        body = jsonio.dumps(adapter.error(response.error))
        headers = [("content-type", "application/json"), *headers]
    await writer.start(response.status, [*response.headers, *headers], len(body))
    await writer.write(body, last=True)
