"""The list of models, which the proxy answers by itself."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint

from context_proxy.limits import check_name
from context_proxy.providers.routes import Providers
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.replies import json_response


class LookupEndpoints:
    def __init__(self, access: Access, providers: Providers, routes: Sequence[Route]) -> None:
        self._access = access
        self._providers = providers
        self._names = [route.name for route in routes if not route.is_glob]

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/models", self._models),
            Endpoint("/v1/models/{name:path}", self._model),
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


def _describe_model(name: str) -> Object:
    """With the fields of both OpenAI's and Anthropic's listings."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "context-proxy"}
    return {**openai, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
