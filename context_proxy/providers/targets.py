"""From a route and a model name to a provider, its address and its key, without importing LiteLLM.

The route gives a LiteLLM model string, such as `groq/llama3`. Its prefix names the provider. With no prefix, the
provider is inferred from the route's api_base, the model table or the model's family. For the providers in `DIRECT`,
this module finds the address and the key from the same variables as LiteLLM, so requests can bypass it. For the others,
LiteLLM finds whatever the route leaves out.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.providers import bundled
from context_proxy.providers.upstream import Target
from context_proxy.settings import routing
from context_proxy.settings.schema import Route


class Provider(NamedTuple):
    """A provider that can be reached directly: its usual address, and the variables that LiteLLM reads for it."""

    api_base: str | None
    key_variable: str
    base_variables: tuple[str, ...] = ()


OPENAI_BASE = "https://api.openai.com/v1"
DIRECT = {
    "openai": Provider(OPENAI_BASE, "OPENAI_API_KEY", ("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "anthropic": Provider(
        "https://api.anthropic.com", "ANTHROPIC_API_KEY", ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL")
    ),
    "cerebras": Provider("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY", ("CEREBRAS_API_BASE",)),
    "deepseek": Provider("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", ("DEEPSEEK_API_BASE",)),
    "groq": Provider("https://api.groq.com/openai/v1", "GROQ_API_KEY", ("GROQ_API_BASE",)),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", ("OPENROUTER_API_BASE",)),
    "xai": Provider("https://api.x.ai/v1", "XAI_API_KEY", ("XAI_API_BASE",)),
    "hosted_vllm": Provider(None, "HOSTED_VLLM_API_KEY", ("HOSTED_VLLM_API_BASE",)),
    "litellm_proxy": Provider(None, "LITELLM_PROXY_API_KEY", ("LITELLM_PROXY_API_BASE",)),
    "llamafile": Provider("http://127.0.0.1:8080/v1", "LLAMAFILE_API_KEY", ("LLAMAFILE_API_BASE",)),
    "lm_studio": Provider(None, "LM_STUDIO_API_KEY", ("LM_STUDIO_API_BASE",)),
    "openai_like": Provider(None, "OPENAI_LIKE_API_KEY", ("OPENAI_LIKE_API_BASE",)),
}
# The providers of models that are too new for the model table, by how the name starts.
_FAMILIES = {r"claude-": "anthropic", r"gpt-|chatgpt-|ft:gpt|o\d\b|text-embedding-": "openai"}
# Models whose window in the table limits the prompt alone. The others share theirs with the reply.
_INPUT_ONLY = re.compile(r"gemini|gpt-[5-9](?!.*chat)")
_CLAUDE_VERSION = re.compile(r"claude-(?P<family>[a-z]+)-(?:(?P<major>\d+)(?:[-.](?P<minor>\d)(?!\d))?|latest)")
_CREDENTIAL_VARIABLE = re.compile(
    r".*_API_(KEY|TOKEN)|AWS_(ACCESS_KEY_ID|PROFILE|BEARER.*)|GOOGLE_APPLICATION_CREDENTIALS|HF_TOKEN"
)
_CREDENTIAL_PARAMETER = re.compile("key|token|secret|credential")
# These also find credentials in files and on the machine itself.
_CLOUD_PROVIDERS = ("bedrock", "sagemaker", "vertex_ai")


def resolve(route: Route, name: str, environment: Mapping[str, str]) -> Target:
    litellm_model = routing.model_for(route, name)
    provider, model = _provider_and_model(litellm_model, route)
    api_base = _api_base(route, provider, environment)
    if route.transport == "direct" and not api_base:
        raise ProxyError(400, "bad_route", f"The route '{route.name}' has transport: direct, so it needs an api_base.")

    facts = bundled.facts(f"{provider}/{model}") or bundled.facts(model)
    implied_max_tokens = None
    if facts and "claude" in model and provider != "openai":
        implied_max_tokens = facts.longest_reply

    return Target(
        name=name,
        route=route,
        litellm_model=litellm_model,
        provider=provider,
        model=model,
        api_base=api_base,
        api_key=_api_key(route, provider, environment),
        protocols=route.protocols or _usual_protocols(provider, api_base),
        direct=bool(api_base) and _prefers_direct(route, provider),
        window=_window(route, model, facts),
        prices=facts.prices if facts else None,
        needs_breakpoints=provider == "anthropic" or "claude" in model,
        binds_thinking=_binds_thinking(model),
        implied_max_tokens=implied_max_tokens,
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
        if provider in DIRECT:
            return bool(environment.get(DIRECT[provider].key_variable))
        if provider in _CLOUD_PROVIDERS:
            return True
    # There is no telling which variable LiteLLM would read, so any credential counts.
    return any(value and _CREDENTIAL_VARIABLE.fullmatch(name) for name, value in environment.items())


def _provider_and_model(litellm_model: str, route: Route) -> tuple[str, str]:
    prefix, _, rest = litellm_model.partition("/")
    if rest and _is_provider(prefix):
        return prefix, rest

    family = _provider_of_family(litellm_model)
    if route.api_base and family != "anthropic":
        return "openai", litellm_model  # a server of one's own is taken to be OpenAI-compatible

    facts = bundled.facts(litellm_model)
    provider = facts.provider if facts else family
    provider = provider or route.litellm_params.get("custom_llm_provider")
    if not provider:
        message = (
            f"No provider is known for the model '{litellm_model}'. "
            f"Write it as provider/model, like openai/{litellm_model}, or give its route an api_base."
        )
        raise ProxyError(404, "model_not_found", message, param="model")
    return provider, litellm_model


def _is_provider(prefix: str) -> bool:
    # LiteLLM takes ollama_chat, but lists it in neither of its files.
    return prefix in DIRECT or prefix in bundled.providers() or prefix == "ollama_chat"


def _provider_of_family(model: str) -> str | None:
    for pattern, provider in _FAMILIES.items():
        if re.match(pattern, model):
            return provider
    return None


def _api_base(route: Route, provider: str, environment: Mapping[str, str]) -> str | None:
    if provider not in DIRECT:
        return route.api_base
    known = DIRECT[provider]
    from_environment = [environment.get(variable) for variable in known.base_variables]
    for candidate in (route.api_base, *from_environment, known.api_base):
        if candidate:
            return _without_endpoint(candidate, provider)
    return None


def _without_endpoint(url: str, provider: str) -> str:
    """People often give an endpoint's whole URL, and Anthropic's base is written both with and without /v1."""
    url = url.rstrip("/").removesuffix("/chat/completions")
    if provider == "anthropic":
        return url.removesuffix("/messages").removesuffix("/v1") + "/v1"
    return url


def _api_key(route: Route, provider: str, environment: Mapping[str, str]) -> str | None:
    if route.forward_key:
        return None
    key = route.api_key  # "" means that no key is sent, even if the provider's variable is set
    if key is None and provider in DIRECT:
        key = environment.get(DIRECT[provider].key_variable, "").strip()
    return key or None


def _usual_protocols(provider: str, api_base: str | None) -> tuple[str, ...]:
    if provider == "anthropic":
        return ("messages",)
    if api_base == OPENAI_BASE:
        return ("chat", "responses")
    return ("chat",)


def _prefers_direct(route: Route, provider: str) -> bool:
    if route.transport != "auto":
        return route.transport == "direct"
    if route.litellm_params:
        return False
    return provider in DIRECT or bool(route.protocols)


def _window(route: Route, model: str, facts: bundled.ModelFacts | None) -> Window | None:
    if route.context_window:
        return Window(route.context_window)
    if facts and facts.window:
        return Window(facts.window, input_only=bool(_INPUT_ONLY.search(model)))
    return None


def _binds_thinking(model: str) -> bool:
    """From Fable 5.1 and the 5.5 models on, Claude refuses thinking that follows turns which have since changed."""
    match = _CLAUDE_VERSION.search(model)
    if not match:
        return False
    if match["major"] is None:  # "latest"
        return True
    version = (int(match["major"][:3]), int(match["minor"] or 0))  # a client may send any number of digits
    if match["family"] in ("fable", "mythos"):
        return version >= (5, 1)
    return version >= (5, 5)
