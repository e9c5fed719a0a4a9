"""The /v1 endpoints that the proxy answers by itself: the list of models, and stored responses."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint

from context_proxy.archive.responses import StoredResponses
from context_proxy.limits import check_name
from context_proxy.providers.routes import Providers
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.replies import json_response


class LookupEndpoints:
    def __init__(
        self, access: Access, providers: Providers, responses: StoredResponses, routes: Sequence[Route]
    ) -> None:
        self._access = access
        self._providers = providers
        self._responses = responses
        self._names = [route.name for route in routes if not route.is_glob]

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/models", self._models),
            Endpoint("/v1/models/{name:path}", self._model),
            Endpoint("/v1/responses/{id:path}", self._response, methods=["GET", "DELETE"]),
        ]

    async def _models(self, request: Request) -> Response:
        self._access.admit(request.scope)
        listing = {
            "object": "list",
            "data": [_describe_model(name) for name in self._names],
            "has_more": False,
            "first_id": self._names[0] if self._names else None,
            "last_id": self._names[-1] if self._names else None,
        }
        return json_response(listing)

    async def _model(self, request: Request) -> Response:
        self._access.admit(request.scope)
        target = self._providers.resolve(check_name("model", request.path_params["name"]))
        return json_response(_describe_model(target.name))

    async def _response(self, request: Request) -> Response:
        tenant = self._access.admit(request.scope).caller.tenant
        response_id = request.path_params["id"]
        if request.method == "DELETE":
            await self._responses.delete(tenant, response_id)
            return json_response({"id": response_id, "object": "response", "deleted": True})
        return Response(await self._responses.body(tenant, response_id), media_type="application/json")


def _describe_model(name: str) -> Object:
    """With the fields of both OpenAI's and Anthropic's listings."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "context-proxy"}
    return {**openai, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
