"""The provider's endpoints that are not conversations, so that one base URL serves a whole application.

Only the paths listed here pass. The route's key may be able to administer its account, and no caller may borrow that.
The route by which `run` leads a program to its own provider has no key, so there every path passes.
"""

import math
import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from starlette.routing import Route as Endpoint
from starlette.types import Receive, Scope

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.resent_bytes import parse_body
from context_proxy.errors import ProxyError
from context_proxy.gateway.passthrough import MESSAGE_BATCHES, Passthrough
from context_proxy.gateway.relay import ClientRequest, ResponseWriter
from context_proxy.providers.http import Form, RawRequest
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from context_proxy.telemetry.logs import Observer, RequestTrace
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.bodies import Bodies, body_chunks
from context_proxy.web.connection import peer_of
from context_proxy.web.model_endpoints import AsgiWriter, TracedEndpoint, until_the_client_leaves
from context_proxy.web.replies import adapter_for, describe_call

# These name a model, and leave nothing behind at the provider.
_MODEL_PATHS = (
    *("completions", "moderations", "decisions", "rerank"),
    *("audio/speech", "audio/transcriptions", "audio/translations"),
    *("images/generations", "images/edits", "images/variations"),
)
# These, and all below them, belong to the provider's account.
_ACCOUNT_PATHS = ("files", "uploads", "batches", "vector_stores", MESSAGE_BATCHES, "content_provenance_checks")
_ACCOUNT_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]  # not TRACE, which would echo the key
# No dot segment, and nothing that a server on the way could decode or trim into one.
_PLAIN_PATH = re.compile(r"(/[A-Za-z0-9_-][A-Za-z0-9_.:=-]*)+")
_PASSED_HEADERS = ("accept", "content-type", "content-length", "content-encoding", "idempotency-key")


def passthrough_endpoints(
    passthrough: Passthrough, access: Access, observer: Observer, bodies: Bodies, *, with_accounts: bool
) -> list[Endpoint]:
    endpoints = []
    for path in _MODEL_PATHS:
        to_model = _ToModel(path, passthrough, access=access, observer=observer, bodies=bodies)
        endpoints.append(Endpoint(f"/v1/{path}", to_model, methods=["POST"]))
    for path in _ACCOUNT_PATHS if with_accounts else ():
        to_account = _ToAccount(path, passthrough, access=access, observer=observer)
        endpoints.append(Endpoint(f"/v1/{path}", to_account, methods=_ACCOUNT_METHODS))
        endpoints.append(Endpoint(f"/v1/{path}/{{rest:path}}", to_account, methods=_ACCOUNT_METHODS))
    return endpoints


def any_other_path(route: Route, passthrough: Passthrough, access: Access, observer: Observer) -> Endpoint:
    """For a transparent route. It must be the last endpoint."""
    return Endpoint("/{path:path}", _ToProgramProvider(route, passthrough, access=access, observer=observer))


class _ToModel(TracedEndpoint):
    def __init__(
        self, path: str, passthrough: Passthrough, *, access: Access, observer: Observer, bodies: Bodies
    ) -> None:
        super().__init__(path, access=access, observer=observer)
        self._path = path
        self._passthrough = passthrough
        self._bodies = bodies

    async def serve(
        self, scope: Scope, receive: Receive, caller: Caller, trace: RequestTrace, writer: AsgiWriter
    ) -> None:
        body: Object | Form
        async with AsyncExitStack() as held:
            if caller.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                body = await held.enter_async_context(self._bodies.read_form(caller, receive))
            else:
                data = await self._bodies.read(caller, scope, receive)
                body = await run_sized(lambda: parse_body(data, messages_field=""), parses=data)
            writer.restart_clock()
            client = ClientRequest(caller, adapter_for(scope), b"", trace)
            work = self._passthrough.to_model(client, self._path, body, writer)
            await until_the_client_leaves(work, trace, writer, peer_of(scope))


class _ToAccount(TracedEndpoint):
    def __init__(self, path: str, passthrough: Passthrough, *, access: Access, observer: Observer) -> None:
        super().__init__(path, access=access, observer=observer)
        self._passthrough = passthrough

    async def serve(
        self, scope: Scope, receive: Receive, caller: Caller, trace: RequestTrace, writer: AsgiWriter
    ) -> None:
        trace.call = describe_call(scope)
        if not _PLAIN_PATH.fullmatch(scope["path"]):
            problem = "each of its segments must be a plain name or ID"
            raise ProxyError(404, "unknown_route", f"{trace.call} is not passed on: {problem}.")

        request = RawRequest(
            method=scope["method"],
            path=scope["path"].removeprefix("/v1/"),
            body=None,
            headers={
                name: value for name, value in caller.headers.items() if name in _PASSED_HEADERS and value.isascii()
            },
            query=caller.query,
        )
        client = ClientRequest(caller, adapter_for(scope), b"", trace)
        await _stream_on(self._passthrough.to_account, client, request, scope, receive, writer)


class _ToProgramProvider(TracedEndpoint):
    def __init__(self, route: Route, passthrough: Passthrough, *, access: Access, observer: Observer) -> None:
        super().__init__("other", access=access, observer=observer)
        self._send = partial(passthrough.to_program_provider, route)

    async def serve(
        self, scope: Scope, receive: Receive, caller: Caller, trace: RequestTrace, writer: AsgiWriter
    ) -> None:
        trace.call = describe_call(scope)
        about_body = {name: value for name, value in caller.headers.items() if name.startswith("content-")}
        request = RawRequest(scope["method"], scope["raw_path"].decode("latin-1"), None, about_body)
        client = ClientRequest(caller, adapter_for(scope), b"", trace)
        await _stream_on(self._send, client, request, scope, receive, writer)


async def _stream_on(
    send: Callable[[ClientRequest, RawRequest, ResponseWriter], Awaitable[None]],
    client: ClientRequest,
    request: RawRequest,
    scope: Scope,
    receive: Receive,
    writer: AsgiWriter,
) -> None:
    """Sends the request with the client's body, which goes on as it comes, in whatever encoding it has."""
    headers = client.caller.headers
    if headers.get("content-length", "0") != "0" or "transfer-encoding" in headers:
        request = request._replace(body=body_chunks({}, receive, most_mb=math.inf, is_held=False))
    await until_the_client_leaves(send(client, request, writer), client.trace, writer, peer_of(scope))
