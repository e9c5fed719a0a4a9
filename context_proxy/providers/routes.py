"""The routes of the settings: where each leads, with which key, and over which transport.

A route gives a LiteLLM model string, such as `groq/llama3`. Its prefix names the provider. With no prefix, the provider
is inferred from the route's api_base, the model table or the model's name. For the providers whose variables are in the
catalog, the address and the key are found here as LiteLLM would find them, so that requests can bypass it. For the
others, LiteLLM finds whatever the route leaves out.
"""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from context_proxy.errors import ProxyError, UpstreamError, UsageError
from context_proxy.providers import catalog, spans, upstream
from context_proxy.providers.catalog import Api, Traits
from context_proxy.providers.discovery import ListedWindows
from context_proxy.providers.http import DirectTransport, RawRequest, unless_stalled
from context_proxy.providers.litellm import LiteLLMTransport
from context_proxy.providers.redaction import spellings, without_keys
from context_proxy.providers.upstream import (
    Address,
    Caller,
    Target,
    UpstreamResponse,
    given_base,
    place_of,
    read_address,
)
from context_proxy.settings import loader, schema
from context_proxy.settings.schema import Route, Settings
from context_proxy.telemetry import tracing
from context_proxy.text.jsonio import Object, as_text

_MOST_TARGETS = 1024  # that are cached; a glob route serves as many names as clients care to send
_CREDENTIAL_VARIABLE = re.compile(
    r".*_API_(KEY|TOKEN)|AWS_(ACCESS_KEY_ID|PROFILE|BEARER.*)|GOOGLE_APPLICATION_CREDENTIALS|HF_TOKEN"
)
_SECRET_VARIABLE = re.compile(r".*_API_(KEY|TOKEN)|.*_(AUTH|AD)_TOKEN|AWS_(SESSION_TOKEN|BEARER.*)|HF_TOKEN")


class Providers:
    """Resolves a model name to a `Target`, and sends a request to it: directly if the upstream speaks the request's
    protocol, and otherwise through LiteLLM.

    The routes can be replaced while requests are open. A request pins the routes that it begins with, in a context
    variable. Each task that it starts inherits them, so its fallbacks and background jobs still find a removed route.
    """

    def __init__(self, routes: Sequence[Route], environment: Mapping[str, str], *, owns_process: bool = True) -> None:
        """A library passes `owns_process=False`. LiteLLM is then used as the host has set it up, and no environment
        variable, LiteLLM setting or logger level is changed."""
        self._table = _RouteTable(routes, environment)
        self._pinned: ContextVar[_RouteTable] = ContextVar("routes")
        self._environment = environment
        self._direct = DirectTransport()
        self._litellm = LiteLLMTransport(owns_process=owns_process)
        self._litellm_import: asyncio.Future[object] | None = None
        self.windows = ListedWindows(self._direct)

    def start(self) -> None:
        """Begin to import LiteLLM if a route is likely to need it, so that the first request does not wait."""
        if self._table.expects_litellm():
            self._litellm_import = self._litellm.load()

    def replace_routes(self, routes: Sequence[Route]) -> None:
        """The connections stay, and so does all that is known of each model."""
        table = _RouteTable(routes, self._environment)
        if table.expects_litellm():
            self._litellm.load()  # `ready` stays true, or a reload would take every replica out of its load balancer
        self._table = table

    def pin_routes(self) -> None:
        """This task, and those that it starts, keep the present routes even if they are replaced."""
        self._pinned.set(self._table)

    async def close(self) -> None:
        self.windows.close()
        await self._direct.close()

    @property
    def ready(self) -> bool:
        return self._litellm_import is None or self._litellm_import.done()

    def resolve(self, name: str) -> Target:
        """Raises ProxyError for a model that no route serves."""
        return self._pinned.get(self._table).resolve(name)

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        """Returns any HTTP reply, even a refusal. If none comes, this call or its chunks raise UpstreamError."""
        send = self._direct.send if target.relays(protocol) else self._litellm.send
        try:
            response = await _traced(send)(target, protocol, body, caller)
        except UpstreamError:
            self.windows.forget(target, caller)
            raise
        return unless_stalled(without_keys(response, target, caller, body), target)

    async def pass_through(self, target: Target, request: RawRequest, caller: Caller) -> UpstreamResponse:
        """For what is not a conversation. Most rerankers have an API of their own, which LiteLLM translates."""
        body = request.body if isinstance(request.body, dict) else None
        if target.takes_http:
            response = await spans.pass_in_span(self._direct.pass_through, target, request, caller)
        elif request.path == "rerank" and body is not None:
            response = await _traced(self._litellm.send)(target, "rerank", body, caller)
        else:
            raise ProxyError(400, "cannot_bridge", _why_unreachable(target, f"/v1/{request.path}"))
        response = without_keys(response, target, caller, body)
        is_events = any(name == "content-type" and "event-stream" in value for name, value in response.headers)
        return unless_stalled(response, target) if is_events else response


def _traced(send: spans.Send) -> spans.Send:
    return partial(spans.send_in_span, send) if tracing.current().is_recorded else send


def _why_unreachable(target: Target, what: str) -> str:
    return (
        f"The route '{target.route.name}' is reached only through LiteLLM, which cannot pass {what} on unchanged. "
        "If its provider has an OpenAI-compatible API, give a route that api_base and a model like openai/NAME."
    )


class _RouteTable:
    def __init__(self, routes: Sequence[Route], environment: Mapping[str, str]) -> None:
        self._routes = routes
        self._environment = environment
        self.resolve = lru_cache(maxsize=_MOST_TARGETS)(self._resolve)

    def expects_litellm(self) -> bool:
        return any(_expects_litellm(self.resolve(route.name)) for route in self._routes if not route.is_glob)

    def _resolve(self, name: str) -> Target:
        route = schema.match(self._routes, name)
        if route is None:
            names = ", ".join(known.name for known in self._routes)
            message = f"No route serves the model '{name}'. There are: {names}."
            raise ProxyError(404, "model_not_found", message, param="model")
        return resolve(route, name, self._environment)


def _expects_litellm(target: Target) -> bool:
    if not target.direct:
        return True
    # Clients are taken to speak Chat Completions, unless the route names its protocols.
    return not target.route.protocols and not target.relays("chat")


def load_settings(source: Path | Mapping[str, Any] | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`source` is a YAML file, or a mapping of the same shape. None means ./proxy.yaml, or else the built-in defaults.

    Raises UsageError, with a line for each wrong setting and each route that leads to no provider.
    """
    fault_of = partial(_fault_of, environment=environment)
    if isinstance(source, Mapping):
        settings = loader.load_mapping(source, environment, fault_of)
    else:
        settings = loader.load(source, environment, fault_of)
    if settings.passthrough:
        _check_passthrough(settings, settings.passthrough, environment)
    return settings


def _check_passthrough(settings: Settings, name: str, environment: Mapping[str, str]) -> None:
    route = schema.match(settings.routes, name)
    assert route, "the loader has checked that a route serves it"
    try:
        target = resolve(route, name, environment)
    except ProxyError as error:
        raise UsageError(f"passthrough: {error.message}") from None
    if not target.takes_http:
        raise UsageError(f"passthrough: {_why_unreachable(target, 'files and batches')}")


def _fault_of(route: Route, environment: Mapping[str, str]) -> str | None:
    """Why a route cannot be resolved. Where its model depends on the client's, only a request can show that."""
    try:
        if route.has_one_model:
            resolve(route, route.name, environment)
    except ProxyError as error:
        return error.message
    return None


def resolve(route: Route, name: str, environment: Mapping[str, str]) -> Target:
    """`name` is the model that a client asks this route for. Raises ProxyError."""
    litellm_model = schema.model_for(route, name)
    provider, model = _provider_and_model(litellm_model, route)
    traits = catalog.traits_of(provider)
    address = _address(route, traits, environment)
    if route.transport == "direct" and not address:
        raise ProxyError(400, "bad_route", f"The route '{route.name}' has transport: direct, so it needs an api_base.")
    api_key = _api_key(route, traits, environment)
    url = given_base(route) or (address.base if address else None)
    profile = catalog.profile_of(route, provider, model)
    return Target(
        name=name,
        route=_with_models_defaults(route, profile.longest_reply),
        subject=f"{route.name} {provider}/{model} {route.context_window or ''}",
        litellm_model=litellm_model,
        provider=provider,
        model=model,
        traits=traits,
        profile=profile,
        has_own_window=catalog.own_window(route, traits) is not None,
        address=address,
        place=place_of(url) if url else provider,
        api_key=api_key,
        secrets=_secrets(route, traits, address, api_key, environment),
        protocols=route.protocols or _usual_protocols(traits, address, catalog.facts_of(provider, model)),
        direct=address is not None and _prefers_direct(route, traits, address, api_key),
    )


def holds_keys(route: Route, environment: Mapping[str, str]) -> bool:
    """Whether a caller of this route could spend a key of the operator's."""
    if route.forward_key or route.api_key == "":
        return False
    if route.api_key or any(upstream.secrets_in(route.litellm_params)):
        return True

    model = route.model or route.name
    prefix = model.partition("/")[0]
    client_picks_provider = route.is_glob and any(sign in prefix for sign in "*?[")
    if not client_picks_provider:
        provider, _ = _provider_and_model(model, route)
        traits = catalog.traits_of(provider)
        if traits.is_direct:
            return bool(usual_key(route, traits, environment))
        if traits.api is Api.CLOUD:
            return True
    # There is no telling which variable LiteLLM would read, so any credential counts.
    return any(value and _CREDENTIAL_VARIABLE.fullmatch(name) for name, value in environment.items())


def usual_key(route: Route, traits: Traits, environment: Mapping[str, str]) -> str | None:
    """The key in the provider's usual variable, if it may go where the route leads."""
    if not may_use_variable(route, traits, environment):
        return None
    return environment.get(traits.key_variable, "").strip() or None


def may_use_variable(route: Route, traits: Traits, environment: Mapping[str, str]) -> bool:
    def is_home(url: str) -> bool:
        host, vendor = place_of(url).partition("/")[0], place_of(traits.api_base or "")
        is_vendors = url.lower().startswith("https:") and f".{host}".endswith(f".{vendor}")  # it has regional hosts
        named = filter(None, map(environment.get, traits.base_variables))
        return is_vendors or place_of(url) in map(place_of, named)

    # With both, each transport takes its own.
    return not traits.key_stays_home or all(map(is_home, filter(None, (route.api_base, given_base(route)))))


def _provider_and_model(litellm_model: str, route: Route) -> tuple[str, str]:
    prefix, _, rest = litellm_model.partition("/")
    if rest and _is_provider(prefix):
        return prefix, rest

    maker = catalog.maker_of(litellm_model)
    if route.api_base and catalog.traits_of(maker or "").api is Api.OPENAI:
        return "openai", litellm_model  # a server of one's own is taken to be OpenAI-compatible

    facts = catalog.facts(litellm_model)
    provider = facts.provider if facts else maker
    provider = provider or route.litellm_params.get("custom_llm_provider")
    if not provider:
        message = (
            f"No provider is known for the model '{litellm_model}'. "
            f"Write it as provider/model, like openai/{litellm_model}, or give its route an api_base."
        )
        raise ProxyError(404, "model_not_found", message, param="model")
    return provider, litellm_model


def _is_provider(prefix: str) -> bool:
    return prefix in catalog.PROVIDERS or prefix in catalog.providers()


def _with_models_defaults(route: Route, longest_reply: int | None) -> Route:
    """The most that is reserved for a reply depends on the model."""
    compression = route.compression
    if compression.reply_tokens is None:
        compression = compression.model_copy(update={"reply_tokens": longest_reply})
    return route.model_copy(update={"compression": compression})


def _address(route: Route, traits: Traits, environment: Mapping[str, str]) -> Address | None:
    from_environment = [environment.get(variable) for variable in traits.base_variables]
    url = next(filter(None, (route.api_base, *from_environment, traits.api_base)), None)
    if url is None:
        return None
    api_version = as_text(route.litellm_params.get("api_version")) or environment.get("AZURE_API_VERSION")
    has_own_key = route.api_key is not None or route.forward_key
    return read_address(url, traits.api, has_own_key=has_own_key, api_version=api_version)


def _api_key(route: Route, traits: Traits, environment: Mapping[str, str]) -> str | None:
    if route.forward_key:
        return None
    if route.api_key is not None:
        return route.api_key or None  # "" means that no key is sent, even if the provider's variable is set
    return usual_key(route, traits, environment)


def _secrets(
    route: Route, traits: Traits, address: Address | None, api_key: str | None, environment: Mapping[str, str]
) -> tuple[bytes, ...]:
    in_query = dict(parse_qsl(address.query if address else ""))
    keys = [api_key, *upstream.secrets_in(route.litellm_params), *upstream.secrets_in(in_query)]
    if not (api_key or route.forward_key or traits.is_direct):  # there is no telling which variable LiteLLM reads
        keys += [value.strip() for name, value in environment.items() if _SECRET_VARIABLE.fullmatch(name)]
    return spellings(keys)


def _usual_protocols(traits: Traits, address: Address | None, facts: catalog.ModelFacts | None) -> tuple[str, ...]:
    if facts and facts.only_responses and traits.serves_responses:
        return ("responses",)
    if traits.hosted_protocols and address and address.base == traits.api_base:
        return traits.hosted_protocols
    return traits.protocols


def _prefers_direct(route: Route, traits: Traits, address: Address, api_key: str | None) -> bool:
    if route.transport != "auto":
        return route.transport == "direct"
    if route.litellm_params or address.api is Api.CLOUD:
        return False
    if address.api is Api.AZURE and not api_key and not route.forward_key:
        return False  # LiteLLM can sign in with Entra ID
    return traits.is_direct or bool(route.protocols and (route.api_base or traits.key_variable))
