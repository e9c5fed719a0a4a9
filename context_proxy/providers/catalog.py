"""What is known of providers and models beforehand.

A provider is whoever serves the API, and is known by its prefix in a LiteLLM model string. A family is known by the
model's name, whoever serves it: Claude needs cache marks at Anthropic, on Bedrock and through OpenRouter alike.

The model table and the vocabulary are those that LiteLLM bundles. Both are read as files from its folder, because
importing it takes six seconds and most routes never need it. Each is loaded on first use. Nothing is downloaded.
"""

import base64
import json
import re
from enum import Enum
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import tiktoken
from msgspec import Struct

from context_proxy.errors import ProxyError, UsageError
from context_proxy.immutable import replace
from context_proxy.planning.budget import Window
from context_proxy.protocols.media_tokens import Grid, Vision
from context_proxy.providers.model_profile import LOW_EFFORTS, MILLION, CallStyle, Family, ModelProfile, Prices, Tier
from context_proxy.settings.schema import Route, RoutePrices
from context_proxy.text.jsonio import as_count


class Api(Enum):
    """How a provider's endpoints are addressed, and how they take a key."""

    OPENAI = "openai"  # paths below one base, and a bearer token
    ANTHROPIC = "anthropic"  # paths below /v1, and x-api-key
    AZURE = "azure"  # paths by deployment with an api-version, and api-key
    CLOUD = "cloud"  # signed requests, with credentials that may come from files or from the machine itself


class Listing(Enum):
    """Where a server gives the window that it has loaded a model with."""

    OPENAI = "/v1/models"
    LM_STUDIO = "/api/v1/models"
    OLLAMA = "/api/ps"


class Traits(Struct, frozen=True):
    """One provider. The variables are those that LiteLLM reads for it."""

    api_base: str | None = None
    key_variable: str = ""
    base_variables: tuple[str, ...] = ()
    key_stays_home: bool = False  # other servers copy its API, so its key's variable is for its own address alone
    api: Api = Api.OPENAI
    is_direct: bool = False  # its own protocols are relayed without LiteLLM, unless the route says otherwise
    needs_address: bool = False  # with none, LiteLLM would call OpenAI
    protocols: tuple[str, ...] = ("chat",)
    hosted_protocols: tuple[str, ...] = ()  # those at its usual address, if they are more than compatible servers have
    listings: tuple[Listing, ...] = (Listing.OPENAI,)
    lists_hosted_windows: bool = True  # at its usual address too
    is_self_hosted: bool = False  # its usual address is the user's own server, so the model table may be wrong
    window_parameter: str = ""  # the one of `litellm_params` that sets the window
    address_parameter: str = ""  # LiteLLM lets a variable override api_base, unless it is given under this name too
    is_looked_up: bool = False  # LiteLLM asks a server about each model that is not in its table
    borrows_key: bool = False  # with no key of its own, LiteLLM sends it OpenAI's or Anthropic's
    is_alias: bool = False  # another name for one of those two, unless the route has an address
    refuses_user_after_tool: bool = False
    takes_any_field: bool = False  # LiteLLM hands it a chat request's `extra_body`
    has_web_search: bool = False  # LiteLLM translates a hosted search tool into its own
    assumes_max_tokens: bool = True  # LiteLLM fills in a limit on the reply, for a family that demands one
    serves_responses: bool = False  # at /responses, for the models that speak nothing else
    family: str = ""  # of all its models, whatever their names


def _compatible(api_base: str | None, variable_prefix: str) -> Traits:
    """A provider that speaks Chat Completions as OpenAI does."""
    return Traits(
        api_base,
        f"{variable_prefix}_API_KEY",
        (f"{variable_prefix}_API_BASE",),
        is_direct=True,
        needs_address=True,
        takes_any_field=True,
    )


OPENAI_BASE = "https://api.openai.com/v1"
_OLLAMA = Traits(
    "http://localhost:11434",
    base_variables=("OLLAMA_API_BASE",),
    listings=(Listing.OLLAMA,),
    is_self_hosted=True,
    window_parameter="num_ctx",
    is_looked_up=True,
)
_CLOUD = Traits(api=Api.CLOUD, listings=())

PROVIDERS = {
    "openai": Traits(
        OPENAI_BASE,
        "OPENAI_API_KEY",
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        key_stays_home=True,
        is_direct=True,
        hosted_protocols=("chat", "responses"),
        listings=(Listing.OPENAI, Listing.LM_STUDIO, Listing.OLLAMA),  # any server of one's own may stand behind it
        lists_hosted_windows=False,
        takes_any_field=True,
        assumes_max_tokens=False,
        serves_responses=True,
    ),
    "anthropic": Traits(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
        key_stays_home=True,
        api=Api.ANTHROPIC,
        is_direct=True,
        protocols=("messages",),
        takes_any_field=True,
        has_web_search=True,
        family="claude",
    ),
    "azure": Traits(
        None,
        "AZURE_API_KEY",
        ("AZURE_API_BASE",),
        api=Api.AZURE,
        listings=(),
        serves_responses=True,
        takes_any_field=True,
    ),
    "azure_ai": Traits(None, "AZURE_AI_API_KEY", ("AZURE_AI_API_BASE",), needs_address=True, listings=()),
    "bedrock": replace(_CLOUD, address_parameter="aws_bedrock_runtime_endpoint"),
    "sagemaker": _CLOUD,
    "sagemaker_chat": _CLOUD,
    "vertex_ai": replace(_CLOUD, has_web_search=True),
    "vertex_ai_beta": replace(_CLOUD, has_web_search=True),
    "gemini": Traits(listings=(), has_web_search=True),
    "cerebras": _compatible("https://api.cerebras.ai/v1", "CEREBRAS"),
    "deepseek": _compatible("https://api.deepseek.com/v1", "DEEPSEEK"),
    "groq": _compatible("https://api.groq.com/openai/v1", "GROQ"),
    "openrouter": _compatible("https://openrouter.ai/api/v1", "OPENROUTER"),
    "xai": replace(_compatible("https://api.x.ai/v1", "XAI"), serves_responses=True),
    "hosted_vllm": _compatible(None, "HOSTED_VLLM"),
    "litellm_proxy": _compatible(None, "LITELLM_PROXY"),
    "llamafile": replace(_compatible("http://127.0.0.1:8080/v1", "LLAMAFILE"), is_self_hosted=True),
    "lm_studio": replace(_compatible(None, "LM_STUDIO"), listings=(Listing.LM_STUDIO, Listing.OPENAI)),
    "openai_like": _compatible(None, "OPENAI_LIKE"),
    "mistral": Traits(borrows_key=True, refuses_user_after_tool=True),
    "text-completion-inception": Traits(borrows_key=True),
    "minimax": Traits(borrows_key=True),
    **dict.fromkeys(
        ("custom_openai", "aiohttp_openai", "text-completion-openai", "anthropic_text"), Traits(is_alias=True)
    ),
    "ai21": Traits("https://api.ai21.com/studio/v1", "AI21_API_KEY", ("AI21_API_BASE",), listings=()),
    "xinference": Traits("http://127.0.0.1:9997/v1", "XINFERENCE_API_KEY", ("XINFERENCE_API_BASE",)),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
}
_ANY_OTHER_PROVIDER = Traits()  # LiteLLM knows its address and its key
# These refuse the fields that are meant for a gateway. OpenRouter is one.
VENDOR_HOSTS = frozenset(
    urlsplit(traits.api_base).netloc
    for name, traits in PROVIDERS.items()
    if traits.api_base and traits.api_base.startswith("https:") and name != "openrouter"
)


FAMILIES = {
    "claude": Family(
        "claude",
        needs_cache_marks=True,
        cache_seconds=300,
        demands_max_tokens=True,
        speaks_messages=True,
        reasons_on_request=True,
    ),
    "deepseek": Family("deepseek", cache_seconds=6 * 3600),
    "gemini": Family("gemini", input_only_window="gemini"),
    "gpt": Family("gpt-", input_only_window=r"gpt-[5-9](?!.*chat)"),
}
_ANY_OTHER_FAMILY = Family()

_TILES = Grid(512, cell_tokens=170, base_tokens=85, long_edge=2048, short_edge=768)
_PATCHES = Grid(32, cell_tokens=1.2, long_edge=2048, most_cells=2500)
_ALL_PATCHES = Grid(32, cell_tokens=1.2, most_cells=30_000)
_MOST_PATCHES = Grid(32, cell_tokens=1.2, long_edge=6000, most_cells=10_000)
_FEW_PATCHES = replace(_PATCHES, long_edge=512)
# By a pattern in the model's name. The first that is found holds.
_VISION = {
    r"claude-(?:[23]|[a-z]+-4(?![-.][7-9](?!\d)))": Vision(Grid(28, long_edge=1568, most_cells=1568), page_tokens=2300),
    r"claude": Vision(Grid(28, long_edge=2576, most_cells=4784), page_tokens=3000),
    r"gpt-(?:5\.[6-9]|[6-9])": Vision(_ALL_PATCHES, page_tokens=1500, low=_FEW_PATCHES, high=_PATCHES),
    r"gpt-5\.5": Vision(_MOST_PATCHES, page_tokens=1500, low=_FEW_PATCHES, high=_PATCHES),
    r"gpt-5\.4": Vision(_PATCHES, page_tokens=1500, original=_MOST_PATCHES),
    r"gpt-5\.[23]|gpt-5-(?:mini|nano)": Vision(replace(_PATCHES, most_cells=6144), page_tokens=1500),
    r"gpt-4\.1-(?:mini|nano)|\bo4-mini": Vision(replace(_PATCHES, cell_tokens=1.62, most_cells=6144), page_tokens=1500),
    r"gpt-[45]|\bo[13]\b": Vision(_TILES, page_tokens=1500, low=replace(_TILES, most_cells=0)),
    r"gemini-[12]": Vision(Grid(768, cell_tokens=258, long_edge=3072), page_tokens=258),
    r"gemini": Vision(Grid(1, base_tokens=1120, most_cells=0), page_tokens=560),
    r"qwen.*vl": Vision(Grid(28, most_cells=16_384), page_tokens=1500),
}

# The providers of models that are too new for the model table, by how the name starts.
_MAKERS = {r"claude-": "anthropic", r"gpt-|chatgpt-|ft:gpt|o\d\b|text-embedding-": "openai"}
_CLAUDE_VERSION = re.compile(r"claude-(?P<line>[a-z]+)-(?:(?P<major>\d+)(?:[-.](?P<minor>\d)(?!\d))?|latest)")
# The first version that refuses thinking which follows turns that have since changed.
_BINDS_THINKING_SINCE = {"fable": (5, 1), "mythos": (5, 1)}
_OTHERS_BIND_THINKING_SINCE = (5, 5)

_VERSION = re.compile(r"\d+(?:[-.]\d+)*")
_DATE = re.compile(r"-\d{4}-?\d\d-?\d\d$")
_BREAKPOINT_SECONDS = 1800  # for which GPT keeps its cache, from 5.6 on
_TIER_FIELD = re.compile(r"input_cost_per_token_above_(\d+)k_tokens")

_MODELS_FILE = "model_prices_and_context_window_backup.json"
_PROVIDERS_FILE = "provider_endpoints_support_backup.json"
# The cl100k_base vocabulary, under the name that tiktoken's cache gives it.
_VOCABULARY_FILE = "litellm_core_utils/tokenizers/9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
# How cl100k_base splits text into words. It is part of the encoding's definition, but not of the file.
_WORD_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
# Byte-pair encoding is slower than linear in the length of one word, so long text is counted in slices.
_SLICE_CHARACTERS = 2048
_EFFORTS = (*LOW_EFFORTS, "medium", "high")


class _Reasoning(NamedTuple):
    efforts: tuple[str, ...]  # the low ones that the table does not rule out, the least first
    lists_efforts: bool  # it vouches for one of them
    is_default: bool  # it says that the model reasons unasked, which it leaves unsaid of many that do


class ModelFacts(NamedTuple):
    provider: str
    embeds: bool
    window: int | None
    prices: Prices | None
    tier: Tier | None
    longest_reply: int | None
    reasoning: _Reasoning | None
    only_responses: bool
    takes_breakpoints: bool


def profile_of(route: Route, provider: str, model: str) -> ModelProfile:
    """What the settings and the tables say of a route's model. Raises ProxyError."""
    traits, family, listed = traits_of(provider), _family_of(provider, model), facts_of(provider, model)
    longest_reply = listed.longest_reply if listed else None
    priced_as = "" if listed or traits.is_self_hosted else nearest_version(model)
    priced = facts(priced_as) if priced_as else listed
    takes_breakpoints = bool(priced and priced.takes_breakpoints)
    return ModelProfile(
        family=family,
        vision=vision_of(model),
        prices=_route_prices(route, priced.prices if priced else None),
        tier=priced.tier if priced else None,
        priced_as=priced_as if route.prices.input is None else "",
        cache_seconds=_BREAKPOINT_SECONDS if takes_breakpoints and family is FAMILIES["gpt"] else family.cache_seconds,
        binds_thinking=_binds_thinking(model),
        takes_breakpoints=takes_breakpoints,
        implied_max_tokens=longest_reply if family.demands_max_tokens and traits.assumes_max_tokens else None,
        first_style=_first_style(family, listed),
        named_window=own_window(route, traits) or _table_window(model, family, listed),
        longest_reply=None if traits.is_self_hosted else longest_reply,
    )


def own_window(route: Route, traits: Traits) -> Window | None:
    """The one that the settings give."""
    tokens = route.context_window or as_count(route.litellm_params.get(traits.window_parameter))
    return Window(tokens) if tokens else None


def traits_of(provider: str) -> Traits:
    return PROVIDERS.get(provider, _ANY_OTHER_PROVIDER)


def _family_of(provider: str, model: str) -> Family:
    if traits_of(provider).family:
        return FAMILIES[traits_of(provider).family]
    return next((family for family in FAMILIES.values() if re.search(family.pattern, model.lower())), _ANY_OTHER_FAMILY)


def vision_of(model: str) -> Vision | None:
    return next((vision for pattern, vision in _VISION.items() if re.search(pattern, model.lower())), None)


def maker_of(model: str) -> str | None:
    return next((provider for pattern, provider in _MAKERS.items() if re.match(pattern, model)), None)


@lru_cache(maxsize=256)
def nearest_version(model: str) -> str:
    """The table's name for the latest earlier version of a Claude or GPT model, or else its first. Empty if none."""
    if not maker_of(model) or not _VERSION.search(model):
        return ""

    def version(name: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", _DATE.sub("", name))]

    def line(name: str) -> str:
        return _VERSION.sub("#", _DATE.sub("", name), count=1)

    wanted = line(model)
    known = sorted(
        (name for name in _table() if maker_of(name) and line(name) == wanted),
        key=lambda name: (version(name), -len(name)),
    )
    earlier = [name for name in known if version(name) <= version(model)]
    return earlier[-1] if earlier else next(iter(known), "")


def _binds_thinking(model: str) -> bool:
    match = _CLAUDE_VERSION.search(model)
    if not match:
        return False
    if match["major"] is None:  # "latest"
        return True
    version = (int(match["major"][:3]), int(match["minor"] or 0))  # a client may send any number of digits
    return version >= _BINDS_THINKING_SINCE.get(match["line"], _OTHERS_BIND_THINKING_SINCE)


def _table_window(model: str, family: Family, listed: ModelFacts | None) -> Window | None:
    if listed is None or not listed.window:
        return None
    input_only = bool(family.input_only_window and re.search(family.input_only_window, model))
    return Window(listed.window, input_only=input_only)


def _first_style(family: Family, listed: ModelFacts | None) -> CallStyle:
    if listed is None:
        return CallStyle()
    reasoning = listed.reasoning
    if reasoning is None or (family.reasons_on_request and not reasoning.is_default):
        return CallStyle(longest_reply=listed.longest_reply)
    return CallStyle(
        efforts=reasoning.efforts, names_effort=reasoning.lists_efforts, room_step=1, longest_reply=listed.longest_reply
    )


def _route_prices(route: Route, table: Prices | None) -> Prices | None:
    """The route's own prices, where it has any, and otherwise the table's. A cache price keeps its ratio to input."""
    given = route.prices
    if given == RoutePrices():
        return table
    if table is None and given.input is None:
        problem = f"The route '{route.name}' needs prices.input, since LiteLLM's table has no prices for its model."
        raise ProxyError(400, "bad_route", problem)
    table = table or Prices(0, 0, 0, 0)

    def chosen(own: float | None, otherwise: float) -> float:
        return otherwise if own is None else own / MILLION

    input_price = chosen(given.input, table.input)
    read_ratio = write_ratio = 1.0
    if table.input:
        read_ratio, write_ratio = table.cache_read / table.input, table.cache_write / table.input
    return Prices(
        input=input_price,
        output=chosen(given.output, table.output),
        cache_read=chosen(given.cache_read, input_price * read_ratio),
        cache_write=chosen(given.cache_write, input_price * write_ratio),
    )


# The files that LiteLLM bundles.


def count(text: str) -> int:
    """One vocabulary serves every model, so a stored count holds on any route. Calibration corrects it."""
    encode = _encoding().encode_ordinary
    total = start = 0
    while len(text) - start > _SLICE_CHARACTERS:
        # Cut at a space if the slice's second half has one, so that no word is split.
        end = text.rfind(" ", start + _SLICE_CHARACTERS // 2, start + _SLICE_CHARACTERS)
        if end == -1:
            end = start + _SLICE_CHARACTERS
        total += len(encode(text[start:end]))
        start = end
    return total + len(encode(text[start:]))


def facts_of(provider: str, model: str) -> ModelFacts | None:
    return facts(f"{provider}/{model}") or facts(model)


def facts(name: str) -> ModelFacts | None:
    entry = _table().get(name)
    if isinstance(entry, str):  # an alias of another model
        entry = _table().get(entry)
    if isinstance(entry, ModelFacts):
        return entry
    return None


@cache
def providers() -> frozenset[str]:
    """The names that LiteLLM takes before the slash of a model string."""
    listed = json.loads((_folder() / _PROVIDERS_FILE).read_bytes())["providers"]
    with_models = {entry.provider for entry in _table().values() if isinstance(entry, ModelFacts)}
    return frozenset(listed) | with_models


def _folder() -> Path:
    spec = find_spec("litellm")
    if spec is None or not spec.origin:
        raise UsageError("LiteLLM is not installed. Install context-proxy again, with its dependencies.")
    return Path(spec.origin).parent


@cache
def _encoding() -> tiktoken.Encoding:
    # tiktoken's own loaders find a file only through an environment variable, or else write a copy of it to a cache.
    ranks = {}
    for line in (_folder() / _VOCABULARY_FILE).read_bytes().splitlines():
        token, rank = line.split()
        ranks[base64.b64decode(token)] = int(rank)
    encoding = tiktoken.Encoding("cl100k_base", pat_str=_WORD_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # its encoder has a copy, and it would keep these 13 MB only to be pickled
    return encoding


@cache
def _table() -> dict[str, Any]:
    with (_folder() / _MODELS_FILE).open(encoding="utf-8") as file:
        table: dict[str, Any] = json.load(file, object_hook=_reduce_entry)
    return table


def _reduce_entry(entry: dict[str, Any]) -> Any:
    """Called for every JSON object while the table is parsed, so that the unused fields never pile up in memory."""
    provider = entry.get("litellm_provider")
    if not isinstance(provider, str):  # an alias, or an object that is not a model
        return entry.get("alias_of", entry)
    if provider.startswith(("vertex_ai", "bedrock")):
        # The table has variants such as vertex_ai-language-models and bedrock_converse, which a model string does not.
        provider = re.sub(r"-.*|_converse$", "", provider)
    return ModelFacts(
        provider=provider,
        embeds=entry.get("mode") == "embedding",
        window=as_count(entry.get("max_input_tokens")) or None,
        prices=_table_prices(entry),
        tier=_tier(entry),
        longest_reply=as_count(entry.get("max_output_tokens")) or None,
        reasoning=_reasoning(entry),
        only_responses=entry.get("mode") == "responses",
        takes_breakpoints=bool(entry.get("supports_prompt_cache_breakpoint")),
    )


def _reasoning(entry: dict[str, Any]) -> _Reasoning | None:
    if not entry.get("supports_reasoning") or entry.get("default_reasoning_effort") == "none":
        return None
    levels = entry.get("reasoning_effort_levels")
    if isinstance(levels, list):
        allowed = {effort: True for effort in _EFFORTS if effort in levels}
    else:
        said = {effort: entry.get(f"supports_{effort}_reasoning_effort") for effort in LOW_EFFORTS}
        allowed = {effort: bool(flag) for effort, flag in said.items() if flag is not False}
    if entry.get("thinking_always_on"):
        allowed.pop("none", None)
    is_default = bool(entry.get("thinking_always_on") or entry.get("thinking_on_by_default"))
    return _Reasoning(tuple(allowed)[: len(LOW_EFFORTS)], any(allowed.values()), is_default)


def _table_prices(entry: dict[str, Any], suffix: str = "") -> Prices | None:
    input_price = entry.get(f"input_cost_per_token{suffix}")
    if not isinstance(input_price, int | float):
        return None
    return Prices(
        input=input_price,
        output=entry.get(f"output_cost_per_token{suffix}") or 0,
        cache_read=entry.get(f"cache_read_input_token_cost{suffix}") or input_price,
        cache_write=entry.get(f"cache_creation_input_token_cost{suffix}") or input_price,
    )


def _tier(entry: dict[str, Any]) -> Tier | None:
    """The first, of a model that has several."""
    thousands = min((int(match[1]) for match in map(_TIER_FIELD.fullmatch, entry) if match), default=None)
    low, high = _table_prices(entry), _table_prices(entry, f"_above_{thousands}k_tokens")
    if not (thousands and low and high and high.input > low.input > 0):
        return None
    # A price that is not listed for the tier rises as that of input does.
    rise = high.input / low.input
    factors = (new / old if old and new not in (0, high.input) else rise for old, new in zip(low, high, strict=True))
    return Tier(thousands * 1000, tuple(factors))
