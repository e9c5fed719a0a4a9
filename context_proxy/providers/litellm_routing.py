"""The arguments that tell LiteLLM where a request goes. None of them is taken from the client's body.

The prefix of LiteLLM's model string picks two things at once: the protocol that it speaks, and the vendor whose address
and key it falls back on. So a route's prefix is replaced, to get another protocol, only when the call has an address
and a key of its own. Otherwise an Azure route's prompt and key could end up at OpenAI.
"""

import os
import re
from collections import deque
from contextlib import suppress
from typing import Any

from context_proxy.errors import ProxyError
from context_proxy.providers import wire
from context_proxy.providers.addresses import PATHS, Address
from context_proxy.providers.catalog import Api
from context_proxy.providers.targets import given_base
from context_proxy.providers.upstream import Caller, Target
from context_proxy.text.jsonio import Object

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
    key = wire.key_for(target, caller)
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
    headers = wire.headers_for_litellm(target, caller) | options.get("extra_headers", {})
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
