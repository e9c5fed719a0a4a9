"""The /context endpoints for what is stored, which openapi.json describes, and the inspector that calls them."""

from pathlib import Path

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Match
from starlette.routing import Route as Endpoint
from starlette.types import Scope

from context_proxy.archive.conversations import NOTHING_ERASED, Archive, Choice
from context_proxy.archive.export_import import Exporter
from context_proxy.archive.profiles import Profiles, Whose
from context_proxy.archive.usage import describe_conversation
from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.identity import user_of
from context_proxy.engine.resent_bytes import parse_body
from context_proxy.errors import invalid
from context_proxy.history.conversation import Span
from context_proxy.inspector.pages import Selection
from context_proxy.inspector.reasons import FATES, STATUSES
from context_proxy.inspector.views import Inspection
from context_proxy.size_limits import check_name
from context_proxy.store.conversations import Overview
from context_proxy.telemetry import logs
from context_proxy.web.access import Access, headers_of
from context_proxy.web.bodies import Bodies
from context_proxy.web.replies import LARGEST_NUMBER, json_response, json_stream, query_number

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


class _AnyText(PathConvertor):
    regex = "(?s:.+)"  # line breaks too


register_url_convertor("any_text", _AnyText())


class _BelowId(Endpoint):
    """A path below an ID's own. An escaped slash belongs to the ID: `a%2Fexport` is not the export of `a`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        if match is Match.NONE:
            return match, found
        ending = self.path_format.partition("{id}")[2]
        segments = scope["raw_path"].lower().split(b"/")[-ending.count("/") :]
        if any(b"%2f" in segment for segment in segments):
            return Match.NONE, {}
        return match, found


class ContextEndpoints:
    def __init__(
        self,
        access: Access,
        archive: Archive,
        inspection: Inspection,
        exporter: Exporter,
        profiles: Profiles,
        bodies: Bodies,
    ) -> None:
        self._access = access
        self._archive = archive
        self._inspection = inspection
        self._exporter = exporter
        self._profiles = profiles
        self._bodies = bodies

    def endpoints(self) -> list[Endpoint]:
        conversation = "/context/conversations/{id:path}"
        return [
            Endpoint("/context/conversations", self._list),
            _BelowId(f"{conversation}/export", self._export),
            _BelowId(f"{conversation}/requests", self._ledger),
            _BelowId(f"{conversation}/requests/{{number:int}}", self._explain),
            _BelowId(f"{conversation}/requests/{{number:int}}/prompt", self._prompt),
            _BelowId(f"{conversation}/branches", self._branches),
            _BelowId(f"{conversation}/branches/{{branch}}/messages", self._messages),
            Endpoint(conversation, self._show),
            Endpoint(conversation, self._delete, methods=["DELETE"]),
            _BelowId("/context/users/{id:any_text}/export", self._export_user),
            _BelowId("/context/users/{id:any_text}/profile", self._profile, methods=["GET", "POST"]),
            _BelowId("/context/users/{id:any_text}/profile/{statement}", self._statement, methods=["DELETE", "PUT"]),
            Endpoint("/context/users/{id:any_text}", self._erase_user, methods=["DELETE"]),
            Endpoint("/context/usage", self._usage),
            Endpoint("/context/usage/conversations", self._costliest),
            Endpoint("/context/openapi.json", self._description),
        ]

    async def _list(self, request: Request) -> Response:
        query = request.query_params
        page = await self._archive.page(
            self._tenant(request),
            user=query.get("user", ""),
            search=query.get("q", ""),
            after=query.get("after", ""),
            limit=query_number(request, "limit", default=50, lowest=1, highest=1000),
        )
        return json_response({**page, "sees_all": self._access.admit(request.scope).sees_all})

    async def _usage(self, request: Request) -> Response:
        query = request.query_params
        report = await self._archive.usage(
            self._tenant(request), by=query.get("by") or "day", first=query.get("from", ""), last=query.get("to", "")
        )
        return json_response(report)

    async def _costliest(self, request: Request) -> Response:
        limit = query_number(request, "limit", default=10, lowest=1, highest=1000)
        first, last = request.query_params.get("from", ""), request.query_params.get("to", "")
        return json_response(await self._archive.costliest(self._tenant(request), first=first, last=last, limit=limit))

    async def _show(self, request: Request) -> Response:
        return json_response(describe_conversation(await self._find(request)))

    async def _export(self, request: Request) -> Response:
        branches = request.query_params.get("branches", "newest")
        if branches not in ("newest", "all"):
            raise invalid("branches", "must be newest or all")
        overview = await self._find(request)
        _, chunks = await self._exporter.export(overview, all_branches=branches == "all")
        self._audit(request, "export", 1, conversation=overview.name, user=overview.user, tenant=overview.tenant)
        return await json_stream(chunks)

    async def _export_user(self, request: Request) -> Response:
        tenant, user = self._tenant(request), request.path_params["id"]
        conversations, chunks = await self._exporter.export_user(tenant, user)
        self._audit(request, "export", conversations, user=user, tenant=tenant)
        return await json_stream(chunks)

    async def _delete(self, request: Request) -> Response:
        choice = self._choice(request)
        deleted = await self._archive.delete(choice)
        self._audit(request, "delete", deleted, conversation=choice.name, user=choice.user, tenant=choice.tenant)
        return json_response({"id": choice.name, "deleted": True})

    async def _erase_user(self, request: Request) -> Response:
        tenant, user = self._tenant(request), request.path_params["id"]
        erased = await self._archive.erase_user(tenant, user)
        self._audit(request, "erasure", erased, user=user, tenant=tenant)
        answer = {"user": user, "deleted": erased > 0, "conversations": erased}
        return json_response(answer if erased else {**answer, "message": NOTHING_ERASED})

    async def _profile(self, request: Request) -> Response:
        whose = self._whose(request)
        if request.method == "POST":
            data = await self._bodies.read(self._access.admit(request.scope).caller, request.scope, request.receive)
            text = (await run_sized(lambda: parse_body(data, messages_field="text"), parses=data)).get("text")
            return json_response(await self._profiles.add(whose, text, default_tenant=self._access.operator_tenant))
        listed = (
            self._profiles.withdrawn if request.query_params.get("withdrawn") == "true" else self._profiles.standing
        )
        return json_response({"object": "list", "data": await listed(whose)})

    async def _statement(self, request: Request) -> Response:
        whose, statement = self._whose(request), request.path_params["statement"]
        is_withdrawal = request.method == "DELETE"
        await (self._profiles.withdraw if is_withdrawal else self._profiles.restore)(whose, statement)
        return json_response({"id": statement, "deleted": is_withdrawal})

    def _whose(self, request: Request) -> Whose:
        space = request.query_params.get("space", headers_of(request.scope).get("x-context-space", ""))
        return Whose(self._tenant(request), request.path_params["id"], space and check_name("space", space))

    async def _ledger(self, request: Request) -> Response:
        overview = await self._find(request)
        start = query_number(request, "start", default=0)
        limit = query_number(request, "limit", default=100, lowest=1, highest=2000)
        return json_response(await self._inspection.ledger(overview, start=start, limit=limit))

    async def _explain(self, request: Request) -> Response:
        overview = await self._find(request)
        number = request.path_params["number"]
        return json_response(await self._inspection.explain(overview, number, _selection(request)))

    async def _prompt(self, request: Request) -> Response:
        prompt = await self._inspection.prompt(
            await self._find(request),
            request.path_params["number"],
            start=query_number(request, "start", default=0),
            limit=query_number(request, "limit", default=100, lowest=1, highest=500),
            outline=request.query_params.get("outline") == "true",
        )
        return json_response(prompt)

    async def _branches(self, request: Request) -> Response:
        return json_response(await self._inspection.branches(await self._find(request)))

    async def _messages(self, request: Request) -> Response:
        overview = await self._find(request)
        branch = request.path_params["branch"]
        return json_response(await self._inspection.messages(overview, branch, _selection(request)))

    async def _description(self, _: Request) -> Response:
        return FileResponse(Path(__file__).with_name("openapi.json"))

    def _tenant(self, request: Request) -> str | None:
        """Whose conversations the request is about. None is everyone's."""
        visitor = self._access.admit(request.scope)
        if not visitor.sees_all:
            return visitor.caller.tenant
        chosen = request.query_params.get("tenant")
        return check_name("tenant", chosen) if chosen else None

    async def _find(self, request: Request) -> Overview:
        return await self._archive.find(self._choice(request))

    def _choice(self, request: Request) -> Choice:
        """An application that names its user in a header, as for a turn, means that user's conversation."""
        query, in_header = request.query_params, user_of(headers_of(request.scope), {})
        user = query.get("user", (in_header.as_sent or in_header.id) if in_header else None)
        shared = query.get("shared") == "true"
        return Choice(request.path_params["id"], self._tenant(request), user, shared, self._access.operator_tenant)

    def _audit(self, request: Request, action: str, conversations: int, **names: str | None) -> None:
        by = logs.named(tenant=self._access.admit(request.scope).caller.tenant)
        logs.audit(action, logs.named(**names), by=by, conversations=conversations)


def _selection(request: Request) -> Selection:
    query = request.query_params
    for name, choices in (("fate", FATES), ("status", STATUSES)):
        if query.get(name, "") not in ("", *choices):
            raise invalid(name, f"must be one of {', '.join(choices)}")
    return Selection(
        start=query_number(request, "start", default=0, lowest=-LARGEST_NUMBER),
        limit=query_number(request, "limit", default=100, lowest=1, highest=500),
        span=Span(query_number(request, "from", default=0), query_number(request, "to", default=LARGEST_NUMBER)),
        search=query.get("q", ""),
        numbered=query_number(request, "or_index", default=0) if query.get("or_index") else None,
        fate=query.get("fate", ""),
        status=query.get("status", ""),
        pinned=query.get("pinned") == "true",
        forwarded=query.get("forwarded") == "true",
    )


def inspector_endpoints() -> list[Endpoint]:
    """The inspector's files hold no data, so anyone may load them. What they fetch obeys auth."""
    files = {path.name: path for path in Path(__file__).with_name("ui").iterdir() if path.suffix in _MEDIA_TYPES}

    async def serve_file(request: Request) -> Response:
        path = files.get(request.path_params["name"] or "index.html")
        if path is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_PAGE_HEADERS)

    async def redirect(_: Request) -> Response:
        return RedirectResponse("ui/")

    return [Endpoint("/ui/{name:path}", serve_file), Endpoint("/", redirect), Endpoint("/ui", redirect)]
