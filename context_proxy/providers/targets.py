"""From a route and a model name to a provider, its address and its key, without importing LiteLLM."""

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
    """One that can be reached directly. Its variables are those that LiteLLM reads."""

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
_FAMILIES = {r"claude-": "anthropic", r"gpt-|chatgpt-|ft:gpt|o\d\b|text-embedding-": "openai"}
_INPUT_ONLY = re.compile(r"gemini|gpt-[5-9](?!.*chat)")
_CLAUDE_VERSION = re.compile(r"claude-([a-z]+)-(?:(\d+)(?:[-.](\d)(?!\d))?|latest)")
_CREDENTIAL = re.compile(
    r".*_API_(KEY|TOKEN)|AWS_(ACCESS_KEY_ID|PROFILE|BEARER.*)|GOOGLE_APPLICATION_CREDENTIALS|HF_TOKEN"
)


def resolve(route: Route, name: str, environment: Mapping[str, str]) -> Target:
    provider, model = _split(routing.model_for(route, name), route)
    known = DIRECT.get(provider)
    api_base, api_key = route.api_base, route.api_key
    if known:
        api_base = api_base or next(filter(None, map(environment.get, known.base_variables)), known.api_base)
        api_key = environment.get(known.key_variable, "").strip() if api_key is None else api_key
    if api_base and known:
        api_base = api_base.rstrip("/").removesuffix("/chat/completions")
        if provider == "anthropic":
            api_base = api_base.removesuffix("/messages").removesuffix("/v1") + "/v1"
    if route.transport == "direct" and not api_base:
        raise ProxyError(400, "bad_route", f"The route '{route.name}' has transport: direct, so it needs an api_base.")
    chosen = bool(known or route.protocols) and not route.litellm_params and route.transport == "auto"
    usual = (
        ("messages",) if provider == "anthropic" else ("chat", "responses") if api_base == OPENAI_BASE else ("chat",)
    )
    facts = bundled.facts(f"{provider}/{model}") or bundled.facts(model)
    window = None
    if route.context_window:
        window = Window(route.context_window)
    elif facts and facts.window:
        window = Window(facts.window, bool(_INPUT_ONLY.search(model)))
    return Target(
        name=name,
        route=route,
        provider=provider,
        model=model,
        api_base=api_base,
        api_key=None if route.forward_key else api_key or None,
        protocols=route.protocols or usual,
        direct=bool(api_base) and (chosen or route.transport == "direct"),
        window=window,
        prices=facts.prices if facts else None,
        needs_breakpoints=provider == "anthropic" or "claude" in model,
        binds_thinking=_binds_thinking(model),
        implied_max_tokens=facts.longest_reply if facts and "claude" in model and provider != "openai" else None,
    )


def fault_of(route: Route, environment: Mapping[str, str]) -> str | None:
    """Where the model depends on what a client asks for, only a request can show a fault."""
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
    if route.api_key or any(re.search("key|token|secret|credential", name) for name in route.litellm_params):
        return True
    prefix = (route.model or route.name).partition("/")[0]
    if route.is_glob and any(sign in prefix for sign in "*?["):
        provider = None
    else:
        provider = _split(route.model or route.name, route)[0]
    if provider in DIRECT:
        return bool(environment.get(DIRECT[provider].key_variable))
    # These two clouds also find credentials in files and on the machine itself.
    ambient = provider in ("bedrock", "sagemaker", "vertex_ai")
    return ambient or any(value and _CREDENTIAL.fullmatch(name) for name, value in environment.items())


def _split(model: str, route: Route) -> tuple[str, str]:
    prefix, slash, rest = model.partition("/")
    if slash and rest and (prefix in DIRECT or prefix in bundled.providers() or prefix == "ollama_chat"):
        return prefix, rest
    facts = bundled.facts(model)
    family = next((provider for pattern, provider in _FAMILIES.items() if re.match(pattern, model)), None)
    if route.api_base and family != "anthropic":
        return "openai", model
    if provider := (facts.provider if facts else family) or route.litellm_params.get("custom_llm_provider"):
        return provider, model
    problem = f"No provider is known for the model '{model}'. Write it as provider/model, like openai/{model},"
    raise ProxyError(404, "model_not_found", f"{problem} or give its route an api_base.", "model")


def _binds_thinking(model: str) -> bool:
    """From Fable 5.1 and the 5.5 models on, Claude refuses thinking that follows turns which have since changed."""
    if not (match := _CLAUDE_VERSION.search(model)):
        return False
    family, major, minor = match.groups()
    return major is None or (int(major[:3]), int(minor or 0)) >= ((5, 1) if family in ("fable", "mythos") else (5, 5))
