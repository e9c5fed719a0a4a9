"""From a route and a model name to a provider, its address and its key, without importing LiteLLM.

The route gives a LiteLLM model string, such as `groq/llama3`. Its prefix names the provider. With no prefix, the
provider is inferred from the route's api_base, the model table or the model's name. For the providers whose variables
are in the catalog, this module finds the address and the key as LiteLLM would, so requests can bypass it. For the
others, LiteLLM finds whatever the route leaves out.
"""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl

from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.providers import bundled, catalog, redaction, wire
from context_proxy.providers.addresses import Address, place_of, read_address
from context_proxy.providers.catalog import Api, Family, Traits
from context_proxy.providers.prices import prices_for
from context_proxy.providers.upstream import Target
from context_proxy.settings import routing
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import as_count, as_text

_CREDENTIAL_VARIABLE = re.compile(
    r".*_API_(KEY|TOKEN)|AWS_(ACCESS_KEY_ID|PROFILE|BEARER.*)|GOOGLE_APPLICATION_CREDENTIALS|HF_TOKEN"
)
_SECRET_VARIABLE = re.compile(r".*_API_(KEY|TOKEN)|.*_(AUTH|AD)_TOKEN|AWS_(SESSION_TOKEN|BEARER.*)|HF_TOKEN")
_CREDENTIAL_PARAMETER = re.compile("key|token|secret|credential")


def resolve(route: Route, name: str, environment: Mapping[str, str]) -> Target:
    litellm_model = routing.model_for(route, name)
    provider, model = _provider_and_model(litellm_model, route)
    traits, family = catalog.traits_of(provider), catalog.family_of(provider, model)
    address = _address(route, traits, environment)
    if route.transport == "direct" and not address:
        raise ProxyError(400, "bad_route", f"The route '{route.name}' has transport: direct, so it needs an api_base.")
    api_key = _api_key(route, traits, environment)
    url = given_base(route) or (address.base if address else None)

    facts = bundled.facts(f"{provider}/{model}") or bundled.facts(model)
    implied_max_tokens = None
    if facts and family.demands_max_tokens and traits.assumes_max_tokens:
        implied_max_tokens = facts.longest_reply
    longest_reply = facts.longest_reply if facts and not traits.is_self_hosted else None
    own_window = route.context_window or as_count(route.litellm_params.get(traits.window_parameter))

    return Target(
        name=name,
        route=_with_models_defaults(route, longest_reply),
        litellm_model=litellm_model,
        provider=provider,
        model=model,
        traits=traits,
        family=family,
        address=address,
        place=place_of(url) if url else provider,
        api_key=api_key,
        secrets=_secrets(route, traits, address, api_key, environment),
        protocols=route.protocols or _usual_protocols(traits, address, facts),
        direct=address is not None and _prefers_direct(route, traits, address, api_key),
        window=Window(own_window) if own_window else _table_window(model, family, facts),
        has_own_window=bool(own_window),
        prices=prices_for(route, facts.prices if facts else None),
        binds_thinking=catalog.binds_thinking(model),
        longest_reply=longest_reply,
        implied_max_tokens=implied_max_tokens,
        facts=facts,
    )


def fault_of(route: Route, environment: Mapping[str, str]) -> str | None:
    """Why a route cannot be resolved. Where its model depends on the client's, only a request can show that."""
    try:
        if route.has_one_model:
            resolve(route, route.name, environment)
    except ProxyError as error:
        return error.message
    return None


def holds_keys(route: Route, environment: Mapping[str, str]) -> bool:
    """Whether a caller of this route could spend a key of the operator's."""
    if route.forward_key or route.api_key == "":
        return False
    if route.api_key or any(_CREDENTIAL_PARAMETER.search(name) for name in route.litellm_params):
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


def given_base(route: Route) -> str | None:
    """The address that the route gives. One in `litellm_params` wins, since LiteLLM is handed those last."""
    parameters = route.litellm_params
    return as_text(parameters.get("base_url") or parameters.get("api_base")) or route.api_base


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

    facts = bundled.facts(litellm_model)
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
    return prefix in catalog.PROVIDERS or prefix in bundled.providers()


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
    keys = [api_key, *wire.secrets_in(route.litellm_params), *wire.secrets_in(in_query)]
    if not (api_key or route.forward_key or traits.is_direct):  # there is no telling which variable LiteLLM reads
        keys += [value.strip() for name, value in environment.items() if _SECRET_VARIABLE.fullmatch(name)]
    return redaction.spellings(keys)


def _usual_protocols(traits: Traits, address: Address | None, facts: bundled.ModelFacts | None) -> tuple[str, ...]:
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


def _table_window(model: str, family: Family, facts: bundled.ModelFacts | None) -> Window | None:
    if facts is None or not facts.window:
        return None
    input_only = bool(family.input_only_window and re.search(family.input_only_window, model))
    return Window(facts.window, input_only=input_only)
