"""OpenAI's Conversations API and stored responses, which the proxy serves from its own store."""

import time
from typing import Any, TypedDict

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint

from context_proxy.archive.responses_api import ManagedConversations, StoredResponses
from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.identity import user_of
from context_proxy.engine.resent_bytes import parse_body
from context_proxy.errors import invalid
from context_proxy.protocols import base
from context_proxy.providers.upstream import Caller
from context_proxy.size_limits import check_name
from context_proxy.store.users import Writer
from context_proxy.telemetry import logs
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access, headers_of
from context_proxy.web.bodies import Bodies
from context_proxy.web.replies import json_response, json_stream, query_number

# The API's own limits on metadata.
_MOST_PAIRS = 16
_LONGEST_KEY = 64
_LONGEST_VALUE = 512


class _Paging(TypedDict):
    after: str | None
    descending: bool
    limit: int


class ConversationEndpoints:
    def __init__(
        self, access: Access, conversations: ManagedConversations, responses: StoredResponses, bodies: Bodies
    ) -> None:
        self._access = access
        self._conversations = conversations
        self._responses = responses
        self._bodies = bodies

    def endpoints(self) -> list[Endpoint]:
        conversation = "/v1/conversations/{id}"
        item = f"{conversation}/items/{{item:path}}"
        return [
            Endpoint("/v1/conversations", self._create, methods=["POST"]),
            Endpoint(conversation, self._show),
            Endpoint(conversation, self._update, methods=["POST"]),
            Endpoint(conversation, self._delete, methods=["DELETE"]),
            Endpoint(f"{conversation}/items", self._list_items),
            Endpoint(f"{conversation}/items", self._add_items, methods=["POST"]),
            Endpoint(item, self._show_item),
            Endpoint(item, self._delete_item, methods=["DELETE"]),
            Endpoint("/v1/responses/{id:path}/input_items", self._list_input),
            Endpoint("/v1/responses/{id:path}", self._show_response),
            Endpoint("/v1/responses/{id:path}", self._delete_response, methods=["DELETE"]),
        ]

    async def _create(self, request: Request) -> Response:
        caller, writer = self._caller(request), _writer(request)
        body, size = await self._read(request)
        items = [] if body.get("items") is None else base.items_of(body, "items", may_be_empty=True)
        metadata = _metadata(body.get("metadata"))
        return json_response(await self._conversations.create(caller, metadata, items, size, writer))

    async def _show(self, request: Request) -> Response:
        return json_response(await self._conversations.describe(*self._named(request)))

    async def _update(self, request: Request) -> Response:
        named, writer = self._named(request), _writer(request)
        body, _ = await self._read(request)
        if "metadata" not in body:
            raise invalid("metadata", "is required")
        return json_response(await self._conversations.update(*named, _metadata(body["metadata"]), writer))

    async def _delete(self, request: Request) -> Response:
        caller, name = self._named(request)
        answer = await self._conversations.delete(caller, name)
        _audit_delete(caller, conversations=1, conversation=name)
        return json_response(answer)

    async def _list_items(self, request: Request) -> Response:
        return await json_stream(await self._conversations.page(*self._named(request), **_paging(request)))

    async def _add_items(self, request: Request) -> Response:
        named, writer = self._named(request), _writer(request)
        body, size = await self._read(request)
        items = base.items_of(body, "items")
        return await json_stream(await self._conversations.add_items(*named, items, size, writer))

    async def _show_item(self, request: Request) -> Response:
        return await json_stream(await self._conversations.item(*self._named(request), request.path_params["item"]))

    async def _delete_item(self, request: Request) -> Response:
        (caller, name), item = self._named(request), request.path_params["item"]
        answer = await self._conversations.delete_item(caller, name, item)
        _audit_delete(caller, conversations=0, item=item, conversation=name)
        return json_response(answer)

    async def _list_input(self, request: Request) -> Response:
        return await json_stream(await self._responses.input_items(*self._named(request), **_paging(request)))

    async def _show_response(self, request: Request) -> Response:
        return Response(await self._responses.body(*self._named(request)), media_type="application/json")

    async def _delete_response(self, request: Request) -> Response:
        caller, response_id = self._named(request)
        await self._responses.delete(caller, response_id)
        _audit_delete(caller, conversations=0, response=response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    def _caller(self, request: Request) -> Caller:
        caller = self._access.admit(request.scope).caller
        user = user_of(caller.headers, {})
        return caller._replace(user=user.id if user else None)

    def _named(self, request: Request) -> tuple[Caller, str]:
        return self._caller(request), request.path_params["id"]

    async def _read(self, request: Request) -> tuple[Object, int]:
        """The body and its size. A conversation may be created with no body at all."""
        caller = self._access.admit(request.scope).caller
        data = await self._bodies.read(caller, request.scope, request.receive) or b"{}"
        return await run_sized(lambda: parse_body(data, messages_field="items"), parses=data), len(data)


def _writer(request: Request) -> Writer | None:
    """Call it before the body is read. These bodies have no field for a user."""
    user = user_of(headers_of(request.scope), {})
    return Writer(user, time.monotonic()) if user else None


def _audit_delete(caller: Caller, *, conversations: int, **names: str) -> None:
    by = logs.named(tenant=caller.tenant, user=caller.user)
    logs.audit("delete", logs.named(**names), by=by, conversations=conversations)


def _paging(request: Request) -> _Paging:
    query = request.query_params
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise invalid("order", "must be asc or desc")
    return _Paging(
        after=check_name("after", query["after"]) if query.get("after") else None,
        descending=order == "desc",
        limit=query_number(request, "limit", default=20, lowest=1, highest=100),
    )


def _metadata(given: Any) -> Object:
    if given is None:
        return {}
    if not isinstance(given, dict) or len(given) > _MOST_PAIRS:
        raise invalid("metadata", f"must be an object of at most {_MOST_PAIRS} pairs")
    for key, value in given.items():
        if len(key) > _LONGEST_KEY or not isinstance(value, str) or len(value) > _LONGEST_VALUE:
            limits = f"keys of at most {_LONGEST_KEY} characters, and strings of at most {_LONGEST_VALUE} as values"
            raise invalid("metadata", f"must have {limits}")
    return given
