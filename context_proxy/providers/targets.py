"""From a route and a model name to a provider, its address and its key, without importing LiteLLM.

The route gives a LiteLLM model string, such as `groq/llama3`. Its prefix names the provider. With no prefix, the
provider is inferred from the route's api_base, the model table or the model's name. For the providers whose variables
are in the catalog, this module finds the address and the key as LiteLLM would, so requests can bypass it. For the
others, LiteLLM finds whatever the route leaves out.
"""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.providers import catalog, http, upstream
from context_proxy.providers import catalog as bundled
from context_proxy.providers.catalog import Api, Family, Traits, prices_for
from context_proxy.providers.upstream import GATEWAY_FIELDS, PATHS, Address, Caller, Target, place_of, read_address
from context_proxy.settings import schema
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object, as_count, as_object, as_text

_CREDENTIAL_VARIABLE = re.compile(
    r".*_API_(KEY|TOKEN)|AWS_(ACCESS_KEY_ID|PROFILE|BEARER.*)|GOOGLE_APPLICATION_CREDENTIALS|HF_TOKEN"
)
_SECRET_VARIABLE = re.compile(r".*_API_(KEY|TOKEN)|.*_(AUTH|AD)_TOKEN|AWS_(SESSION_TOKEN|BEARER.*)|HF_TOKEN")
_CREDENTIAL_PARAMETER = re.compile("key|token|secret|credential")


def resolve(route: Route, name: str, environment: Mapping[str, str]) -> Target:
    litellm_model = schema.model_for(route, name)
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
    keys = [api_key, *upstream.secrets_in(route.litellm_params), *upstream.secrets_in(in_query)]
    if not (api_key or route.forward_key or traits.is_direct):  # there is no telling which variable LiteLLM reads
        keys += [value.strip() for name, value in environment.items() if _SECRET_VARIABLE.fullmatch(name)]
    return http.spellings(keys)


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


# The arguments that tell LiteLLM where a request goes. None of them is taken from the client's body.
#
# The prefix of LiteLLM's model string picks two things at once: the protocol that it speaks, and the vendor whose
# address and key it falls back on. So a route's prefix is replaced, to get another protocol, only when the call has an
# address and a key of its own. Otherwise an Azure route's prompt and key could end up at OpenAI.

_NO_KEY = "none"  # with no key at all, LiteLLM refuses, or takes another vendor's variable
_PLAIN_HTTP_PREFIX = "hosted_vllm"  # OpenAI-compatible, and not called through OpenAI's SDK, which garbles a query
_OPENAIS_FINE_TUNE = re.compile("ft:(gpt|davinci|babbage)")  # LiteLLM calls it as OpenAI, whatever its provider
_MOST_ENTERED_MODELS = 1024  # on a glob route, clients choose the names


def route_options(litellm: Any, target: Target, protocol: str, caller: Caller) -> Object:
    """Raises ProxyError if the route does not say where its provider is."""
    options: Object = {
        "model": f"{target.provider}/{target.model}",
        "timeout": target.route.timeout,
        "max_retries": 0,
        "num_retries": 0,
    }
    key = upstream.key_for(target, caller)
    if key:
        options["api_key"] = key
    if target.address:
        options |= _at(target.address, target, protocol, key)
    elif target.traits.needs_address and "api_base" not in target.route.litellm_params:
        raise _no_address(target)
    if target.traits.api is Api.AZURE and options["model"].startswith("azure/") and _to_responses(target, protocol):
        options["model"] = options["model"].replace("/", "/responses/", 1)

    if protocol == "responses" and protocol not in target.protocols:
        options["use_chat_completions_api"] = True
    if protocol == "messages" and not litellm.use_chat_completions_url_for_anthropic_messages:
        options["model"] = _through_chat_completions(target, options["model"])
    options |= target.route.litellm_params
    if not options.get("api_key") and _falls_back_on_a_vendors_key(litellm, target):
        options["api_key"] = _own_key(litellm, options, target) or _NO_KEY
    headers = upstream.headers_for_litellm(target, caller) | options.get("extra_headers", {})
    return options | {"extra_headers": headers} if headers else options


def spoken_protocol(target: Target, protocol: str) -> str:
    """The one in which LiteLLM calls a server that has OpenAI's or Anthropic's API."""
    if protocol in ("embeddings", "rerank"):
        return protocol
    if target.protocols == ("messages",):
        return "messages"
    if _to_responses(target, protocol) or (protocol == "responses" and protocol in target.protocols):
        return "responses"
    return "chat"


class KnownModels:
    """Enters models in LiteLLM's table, so that it does not ask a server about them.

    It would ask on the event loop, and at the provider's usual address instead of the route's.
    """

    def __init__(self) -> None:
        self._entered: deque[str] = deque()

    def enter(self, litellm: Any, target: Target) -> None:
        name = f"{target.provider}/{target.model}"
        if not target.traits.is_looked_up or name in litellm.model_cost:
            return
        if len(self._entered) == _MOST_ENTERED_MODELS:
            litellm.model_cost.pop(self._entered.popleft(), None)
        self._entered.append(name)
        litellm.model_cost[name] = {"litellm_provider": target.provider, "mode": "chat"}


def _at(address: Address, target: Target, protocol: str, key: str | None) -> Object:
    if address.api is Api.AZURE:
        options = {"api_base": address.base, "model": f"{target.provider}/{address.deployment or target.model}"}
        return options | ({"api_version": address.api_version} if address.api_version else {})
    if address.api is Api.CLOUD or not (target.route.api_base or target.traits.key_variable):
        return dict.fromkeys(filter(None, ("api_base", target.traits.address_parameter)), address.given)

    if spoken_protocol(target, protocol) == "messages":
        prefix, spoken = "anthropic", "messages"
    elif _to_responses(target, protocol):
        prefix, spoken = "openai/responses", "responses"
    elif target.direct or target.traits.is_direct:
        # With `protocols`, the settings say that it speaks OpenAI's, whatever LiteLLM takes its provider to speak.
        prefix = target.provider if target.traits.is_direct else "openai"
        spoken = protocol if protocol in ("embeddings", *target.protocols) else "chat"
    else:
        return {"api_base": address.given}  # LiteLLM knows this provider's URLs, and the variable for its key

    api_base = address.base
    if address.query or prefix == "anthropic":
        # LiteLLM would add its own path after this whole URL. After a #, that path is never sent.
        api_base = address.url(PATHS[spoken], model=target.model) + "#"
        if spoken in ("chat", "embeddings"):
            prefix = _PLAIN_HTTP_PREFIX
    return {"model": f"{prefix}/{target.model}", "api_base": api_base, "api_key": key or _NO_KEY}


def _falls_back_on_a_vendors_key(litellm: Any, target: Target) -> bool:
    """LiteLLM calls these as it does OpenAI or Anthropic, and takes that vendor's variable if their own is unset."""
    traits = target.traits
    if traits.is_alias:
        return given_base(target.route) is not None
    is_listed = target.provider in litellm.openai_compatible_providers
    return is_listed or traits.borrows_key or traits.is_direct or bool(_OPENAIS_FINE_TUNE.search(target.model))


def _own_key(litellm: Any, options: Object, target: Target) -> str | None:
    if target.traits.key_stays_home or target.traits.is_alias:
        return target.api_key
    key: str | None = None
    with suppress(Exception):  # LiteLLM raises plain Exception too. The call will meet the same fault, and report it
        _, _, key, _ = litellm.get_llm_provider(options["model"], api_base=options.get("api_base"))
    return key or os.environ.get(f"{target.provider.upper()}_API_KEY")


def _to_responses(target: Target, protocol: str) -> bool:
    """Whether the request has to be bridged to Responses, since the upstream speaks nothing else that would do."""
    is_foreign = protocol in ("chat", "messages") and protocol not in target.protocols
    return is_foreign and "responses" in target.protocols and "chat" not in target.protocols


def _through_chat_completions(target: Target, model: str) -> str:
    """Unless a global setting says otherwise, LiteLLM bridges Messages to /responses for every `openai/` model.

    A library may not change that setting. So for a server with no /responses, it uses LiteLLM's other name for an
    OpenAI-compatible provider, which is always bridged to Chat Completions.
    """
    if model.startswith("openai/") and "responses" not in target.protocols:
        return f"custom_{model}"
    return model


def _no_address(target: Target) -> ProxyError:
    problem = f"The route '{target.route.name}' does not say where its {target.provider} server is."
    return ProxyError(400, "bad_route", f"{problem} Give it an api_base.")


# The fields that tell a gateway or provider how to handle a request's text, and which of them a target takes.
#
# A vendor refuses a field that its protocol lacks, so from one protocol to another only what is valid there is carried.
# A gateway takes them all. It is known by the request's having a field that only gateways read.

# What a protocol takes from another. Many servers of Chat Completions refuse `store`, and none stores unless asked.
_TAKEN_OVER = {"responses": ("safety_identifier", "store", "metadata"), "messages": ("inference_geo",)}
_LONGEST_USER = {"responses": 64, "messages": 256}


def carried(fields: Object, written_in: str, target: Target, protocol: str) -> Object:
    """For a call to the target in `protocol`. The fields are those of a request that was `written_in` any."""
    if protocol == written_in:
        return _without_refused(fields, protocol) if _is_vendor(target) else fields
    kept = _only(fields, _TAKEN_OVER.get(protocol, ())) | _user_in(protocol, fields)
    if is_for_gateway(fields, target):
        metadata = as_object(kept.get("metadata")) | as_object(fields.get("metadata"))
        return kept | fields | ({"metadata": metadata} if metadata else {})
    return kept if _is_vendor(target) else kept | _only(fields, target.route.forward_fields)


def is_for_gateway(fields: Object, target: Target) -> bool:
    return any(name in fields for name in GATEWAY_FIELDS) and not _is_vendor(target)


def _is_vendor(target: Target) -> bool:
    """At any address but a vendor's own, a server with OpenAI's or Anthropic's API may be a gateway."""
    if not (target.direct or target.traits.takes_any_field) or target.traits.api is Api.AZURE:
        return True
    return target.place.partition("/")[0] in catalog.VENDOR_HOSTS


def _without_refused(fields: Object, protocol: str) -> Object:
    refused = {*GATEWAY_FIELDS}
    if protocol == "chat" and not fields.get("store"):
        refused.add("metadata")
    return _only(fields, fields.keys() - refused)


def _user_in(protocol: str, fields: Object) -> Object:
    names = (fields.get("user"), fields.get("safety_identifier"), as_object(fields.get("metadata")).get("user_id"))
    user = next(filter(None, map(as_text, names)), "")
    if not user or len(user) > _LONGEST_USER.get(protocol, len(user)):
        return {}
    if protocol == "messages":
        return {} if "@" in user else {"metadata": {"user_id": user}}  # Anthropic refuses an email address
    return {"user": user}


def _only(fields: Object, names: Iterable[str]) -> Object:
    return {name: fields[name] for name in names if name in fields}
