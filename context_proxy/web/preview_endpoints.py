"""/context/preview, and the two endpoints that count tokens, which are previews too."""

from contextlib import AbstractAsyncContextManager

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.parsing import parse_body
from context_proxy.errors import ContextLengthError, invalid
from context_proxy.gateway.client import ClientRequest
from context_proxy.gateway.gateway import Gateway, Preview
from context_proxy.prompt.draft import new_request_id
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.telemetry.observer import RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.bodies import Bodies
from context_proxy.web.replies import json_response


class PreviewEndpoints:
    def __init__(self, access: Access, gateway: Gateway, bodies: Bodies, first_model: str | None) -> None:
        """`first_model` is the route that counts a request which names none."""
        self._access = access
        self._gateway = gateway
        self._bodies = bodies
        self._first_model = first_model

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/context/preview", self._preview, methods=["POST"]),
            Endpoint("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Endpoint("/v1/responses/input_tokens", self._input_tokens, methods=["POST"]),
        ]

    async def _preview(self, request: Request) -> Response:
        protocol = request.query_params.get("protocol", "chat")
        if protocol not in ADAPTERS:
            raise invalid("protocol", f"must be one of {', '.join(ADAPTERS)}")
        async with self._read(request) as data:
            plan, headers = await self._dry_run(request, protocol, data)
            return json_response({**plan.body, "model": plan.target.model}, headers=dict(headers))

    async def _count_tokens(self, request: Request) -> Response:
        async with self._read(request) as data:
            return await self._count(request, "messages", data, {})

    async def _input_tokens(self, request: Request) -> Response:
        async with self._read(request) as data:
            filled = await run_sized(lambda: _with_defaults(data, self._first_model), json_bytes=2 * len(data))
            return await self._count(request, "responses", filled, {"object": "response.input_tokens"})

    async def _count(self, request: Request, protocol: str, body: bytes, fields: Object) -> Response:
        """What would be forwarded, so that an agent does not compact a history which the proxy keeps in bounds."""
        try:
            plan, headers = await self._dry_run(request, protocol, body)
        except ContextLengthError as error:
            return json_response({**fields, "input_tokens": error.original_tokens})
        tokens = round(plan.forwarded_tokens * (plan.profile.scale or 1))
        return json_response({**fields, "input_tokens": tokens}, headers=dict(headers))

    def _read(self, request: Request) -> AbstractAsyncContextManager[bytes]:
        return self._bodies.read(self._access.admit(request.scope).caller, request.receive)

    async def _dry_run(self, request: Request, protocol: str, body: bytes) -> Preview:
        caller = self._access.admit(request.scope).caller
        trace = RequestTrace(new_request_id(), protocol)
        return await self._gateway.preview(ClientRequest(caller, ADAPTERS[protocol], body, trace))


def _with_defaults(data: bytes, model: str | None) -> bytes:
    """A count needs neither a model nor any input, where a response needs both."""
    body = parse_body(data, messages_field="input")
    if body.get("model") is None:
        body["model"] = model
    if not any(map(body.get, ("input", "conversation", "previous_response_id"))):
        body["input"] = ""
    return jsonio.dumps(body)
