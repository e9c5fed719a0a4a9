"""The /context routes, which openapi.json describes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from context_proxy.errors import ProxyError, invalid
from context_proxy.limits import check_name
from context_proxy.service.archive import Archive, describe
from context_proxy.service.explanation import FATES, Selection
from context_proxy.service.means import Means
from context_proxy.service.proxy import Proxy
from context_proxy.service.turn import Call
from context_proxy.store.rows import Overview
from context_proxy.telemetry.observer import RequestTrace
from context_proxy.web.access import ADMIN, ANONYMOUS, Access
from context_proxy.web.replies import json_response, read_body

_LARGEST = 10**9


class _Subroute(Route):
    """A route below a conversation. An escaped slash belongs to the ID: `a%2Fexport` is not the export of `a`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        if match is Match.NONE:
            return match, found
        ending = self.path_format.partition("{id}")[2]
        segments = scope["raw_path"].lower().split(b"/")[-ending.count("/") :]
        return (Match.NONE, {}) if any(b"%2f" in segment for segment in segments) else (match, found)


class ContextRoutes:
    def __init__(self, means: Means, access: Access, proxy: Proxy, archive: Archive) -> None:
        self._means, self._access, self._proxy, self._archive = means, access, proxy, archive

    def routes(self) -> list[Route]:
        one = "/context/conversations/{id:path}"
        return [
            Route("/context/preview", self._preview, methods=["POST"]),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/context/conversations", self._list),
            _Subroute(f"{one}/export", self._export),
            _Subroute(f"{one}/requests", self._ledger),
            _Subroute(f"{one}/requests/{{number:int}}", self._explain),
            Route(one, self._show),
            Route(one, self._delete, methods=["DELETE"]),
        ]

    async def _list(self, request: Request) -> Response:
        tenant, query = self._tenant(request), request.query_params
        limit = _number(request, "limit", 50, 1, 1000)
        page = await self._archive.page(tenant, query.get("q", ""), query.get("after", ""), limit)
        return json_response({**page, "sees_all": self._access.admit(request.scope).sees_all})

    async def _show(self, request: Request) -> Response:
        return json_response(describe(await self._find(request)))

    async def _export(self, request: Request) -> Response:
        return json_response(await self._archive.export(await self._find(request)))

    async def _delete(self, request: Request) -> Response:
        await self._archive.delete(overview := await self._find(request))
        return json_response({"id": overview.name, "deleted": True})

    async def _ledger(self, request: Request) -> Response:
        overview = await self._find(request)
        page = _number(request, "start", 0, 0, _LARGEST), _number(request, "limit", 100, 1, 2000)
        return json_response(await self._archive.ledger(overview, *page))

    async def _explain(self, request: Request) -> Response:
        overview, query = await self._find(request), request.query_params
        if query.get("fate", "") not in ("", *FATES):
            raise invalid("fate", f"must be one of {', '.join(FATES)}")
        selection = Selection(
            start=_number(request, "start", 0, -_LARGEST, _LARGEST),
            limit=_number(request, "limit", 100, 1, 500),
            fate=query.get("fate", ""),
            search=query.get("q", ""),
            span=(_number(request, "from", 0, 0, _LARGEST), _number(request, "to", _LARGEST, 0, _LARGEST)),
            forwarded=query.get("forwarded") == "true",
        )
        return json_response(await self._archive.explain(overview, request.path_params["number"], selection))

    async def _preview(self, request: Request) -> Response:
        if (protocol := request.query_params.get("protocol", "chat")) not in self._means.adapters:
            raise invalid("protocol", f"must be one of {', '.join(self._means.adapters)}")
        plan, headers = await self._proxy.preview(await self._dry_call(request, protocol))
        return json_response({**plan.body, "model": plan.target.model}, headers=dict(headers))

    async def _count_tokens(self, request: Request) -> Response:
        """What would be forwarded, so that an agent does not compact a history which the proxy keeps in bounds."""
        call = await self._dry_call(request, "messages")
        try:
            plan, headers = await self._proxy.preview(call)
        except ProxyError as error:
            if error.code != "context_length_exceeded":
                raise
            return json_response({"input_tokens": call.trace.original})
        return json_response(
            {"input_tokens": round(plan.forwarded * (plan.knowledge.scale or 1))}, headers=dict(headers)
        )

    async def _dry_call(self, request: Request, protocol: str) -> Call:
        caller = self._access.admit(request.scope).caller
        body = await read_body(caller.headers, request.receive, self._means.settings.server.max_body_mb)
        return Call(caller, self._means.adapters[protocol], body, RequestTrace("", protocol), dry=True)

    def _tenant(self, request: Request) -> str | None:
        visitor = self._access.admit(request.scope)
        if not visitor.sees_all:
            return visitor.caller.tenant
        return check_name("tenant", tenant) if (tenant := request.query_params.get("tenant")) else None

    async def _find(self, request: Request) -> Overview:
        tenant, name = self._tenant(request), request.path_params["id"]
        own = ADMIN if self._means.settings.auth.enabled else ANONYMOUS
        return await self._archive.find(tenant, name, own)


def _number(request: Request, name: str, default: int, lowest: int, highest: int) -> int:
    text = request.query_params.get(name, str(default))
    if not (text.removeprefix("-").isdecimal() and len(text) < 12 and lowest <= int(text) <= highest):
        raise invalid(name, f"must be a whole number from {lowest} to {highest}")
    return int(text)
