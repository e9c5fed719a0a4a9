"""Every setting, with its type, default and meaning. docs/settings.md is checked against these models."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import SchemaError, SchemaValidator, core_schema

_SMALLEST_LIMIT = 64  # tokens
_CACHE_MB = 64
_LARGE_CACHE_MB = 256

NEVER_FORWARDED = frozenset(
    (
        *("authorization", "x-api-key", "api-key", "x-provider-key", "proxy-authorization", "cookie"),
        *("host", "connection", "keep-alive", "te", "upgrade", "expect", "via", "accept-encoding"),
        *("content-length", "content-type", "content-encoding", "transfer-encoding"),
    )
)
_PROMPT_FIELDS = (
    *("model", "messages", "input", "system", "instructions", "prompt", "previous_response_id", "conversation"),
    *("tools", "tool_choice", "stream", "stream_options", "max_tokens", "max_completion_tokens", "max_output_tokens"),
)

_AMOUNT = re.compile(
    r"(?P<whole>\d{1,3}(?:[, _]\d{3})+|[1-9]\d*|0)(?P<fraction>\.\d+)? ?(?P<unit>[km]?)", re.IGNORECASE
)
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
# Python reads these as the end of the text and as plain characters. Rust has \z, and reads the others as word edges.
_RESPELT = {"Z": r"\z", "<": "<", ">": ">"}


# Single values


def amount(value: Any) -> Any:
    """A whole number as people write it. `8k` is 8,000, which is never above a window of that name."""
    if not isinstance(value, str):
        return value
    match = _AMOUNT.fullmatch(value.strip())
    # A fraction needs a unit: `128.000` is 128 to some people and 128,000 to others.
    if match and (match["unit"] or match["fraction"] in (None, ".0")):
        digits = re.sub(r"\D", "", match["whole"]) + (match["fraction"] or "")
        return round(float(digits) * _UNITS[match["unit"].lower()])
    raise ValueError(f"'{value}' is not a positive whole number. Write it like 8192, 8k or 128,000")


def token_limit(value: Any) -> Any:
    """`compression.max_tokens`: an amount, or auto."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        tokens = amount(value)
    except ValueError as error:
        raise ValueError(f"{error}, or as auto") from None
    if not isinstance(tokens, int | float) or tokens < _SMALLEST_LIMIT or tokens % 1:
        raise ValueError(f"it must be a whole number of {_SMALLEST_LIMIT} or more, or auto")
    return tokens


@lru_cache(maxsize=256)
def searcher(pattern: str) -> Callable[[str], bool]:
    """Says whether a text holds a match of an operator's regular expression. Raises ValueError.

    These run on users' text. Rust's engine, in pydantic, never backtracks, so the time is proportional to its length.
    """
    respelt = _ESCAPE.sub(lambda escape: _RESPELT.get(escape[1], escape[0]), pattern)
    try:
        validator = SchemaValidator(core_schema.str_schema(pattern=respelt, regex_engine="rust-regex"))
    except SchemaError as error:
        raise ValueError(str(error).rpartition("error: ")[2]) from None
    return lambda text: validator.isinstance_python(text.encode(errors="replace"))


def _listed(value: Any) -> Any:
    """A list of one name may be written as just that name."""
    return [value] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be a URL that starts with http:// or https://, like http://127.0.0.1:8080/v1")
    if parts.username:
        raise ValueError("it must not hold a user name or password. Put the key in api_key")
    return value.rstrip("/")


def _store(value: str) -> str:
    if not re.fullmatch(r"sqlite:///[^?]+(\?synchronous=(normal|full))?|postgres(ql)?(\+\w+)?://.*", value):
        raise ValueError("it must be sqlite:///relative/path, sqlite:////absolute/path or postgresql://...")
    if value.startswith("sqlite:///:memory:"):
        raise ValueError("a store in memory would lose every conversation. Name a file")
    return value


def _key(value: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise ValueError("it holds a line break or a character that an HTTP header cannot carry")
    return value


def _header(value: str) -> str:
    name = value.strip().lower()
    if not re.fullmatch(r"[a-z0-9_.*-]+", name):
        raise ValueError("it must be the name of a header, like x-team, or a glob, like helicone-*")
    if name in NEVER_FORWARDED:
        raise ValueError(f"{name} describes the connection, or may hold a key to the proxy, so it is never passed on")
    return name


def _field(name: str) -> str:
    if name in _PROMPT_FIELDS:
        raise ValueError(f"{name} is part of the prompt or shapes the reply, so the proxy's own calls never carry it")
    return name


def _pattern(value: str) -> str:
    try:
        matches = searcher(value)
    except ValueError as error:
        raise ValueError(f"it is not a valid regular expression: {error}") from None
    if matches(""):
        raise ValueError("it matches an empty text, so it would pin every message")
    return value


def _template(value: str) -> str:
    if "{transcript}" not in value:
        raise ValueError("it must hold {transcript}, where the folded turns go")
    return value


Amount = Annotated[int, BeforeValidator(amount)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Secret = Annotated[str, AfterValidator(_key)]
Lower = BeforeValidator(_lower)
ProtocolName = Annotated[Literal["chat", "responses", "messages"], Lower]


# Sections


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False)


class Server(Section):
    host: Name = "127.0.0.1"
    port: Amount = Field(default=8000, ge=0, le=65535)
    max_body_mb: float = Field(default=64, gt=0)
    in_flight_mb: float = Field(default=256, gt=0)
    cors_origins: Names = ()
    allowed_hosts: Names = ()
    allow_unauthenticated: bool = False
    cache_mb: float | None = Field(default=None, gt=0)
    user_memory_mb: float = Field(default=256, gt=0)
    summary_concurrency: Amount = Field(default=8, ge=1)
    drain_seconds: float = Field(default=60, ge=0)
    log_format: Annotated[Literal["text", "json"], Lower] = "text"

    @property
    def cache_bytes(self) -> int:
        return int((self.cache_mb or _CACHE_MB) * 2**20)

    @property
    def large_cache_bytes(self) -> int:
        """Besides `cache_bytes`, for long conversations. A `cache_mb` that is set is one bound for all."""
        return 0 if self.cache_mb else _LARGE_CACHE_MB * 2**20


class CallerKey(Section):
    name: Name
    key: Secret = Field(min_length=1, repr=False)


class Auth(Section):
    keys: tuple[CallerKey, ...] = ()
    admin_key: Secret | None = Field(default=None, min_length=1, repr=False)

    @property
    def enabled(self) -> bool:
        return bool(self.keys or self.admin_key)


class Compression(Section):
    max_tokens: Annotated[int | Literal["auto"], BeforeValidator(token_limit)] | None = None
    max_messages: Amount | None = Field(default=None, ge=2)
    compress_to: float = Field(default=0.5, gt=0, le=1)
    reply_tokens: Amount | None = Field(default=None, ge=1)
    long_message: Annotated[Literal["refuse", "excerpt"], Lower] = "refuse"

    @property
    def fixed_limit(self) -> int | None:
        return None if self.max_tokens == "auto" else self.max_tokens


class Pin(Section):
    max_tokens: Amount | None = Field(default=None, ge=0)
    statements_tokens: Amount | None = Field(default=None, ge=0)
    tools: Names | None = None
    patterns: Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], BeforeValidator(_listed)] | None = None


class Summary(Section):
    route: Name | None = None
    prompt: Annotated[str, AfterValidator(_template)] | None = None
    max_tokens: Amount | None = Field(default=None, ge=24)
    placement: Annotated[Literal["auto", "system", "merged", "user"], Lower] = "auto"
    wait_seconds: float = Field(default=20, ge=0)


class Recall(Section):
    scope: Annotated[Literal["conversation", "user"], Lower] = "conversation"
    max_tokens: Amount | None = Field(default=None, ge=0)
    profile_tokens: Amount | None = Field(default=None, ge=0)
    embedding_route: Name | None = None
    notes_route: Name | None = None
    query_route: Name | None = None
    tool: Annotated[Literal["auto", "always", "never"], Lower] = "auto"
    tool_rounds: Amount = Field(default=4, ge=1)
    tool_tokens: Amount | None = Field(default=None, ge=100)


class Tools(Section):
    max_tokens: Amount | None = Field(default=None, ge=200)


class RoutePrices(Section):
    """In US dollars a million tokens."""

    input: float | None = Field(default=None, ge=0)
    output: float | None = Field(default=None, ge=0)
    cache_read: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)


class RouteDefaults(Section):
    model: Name | None = None
    api_base: Annotated[str, AfterValidator(_url)] | None = None
    api_key: Secret | None = Field(default=None, repr=False)
    forward_key: bool = False
    forward_headers: Annotated[tuple[Annotated[str, AfterValidator(_header)], ...], BeforeValidator(_listed)] = ()
    forward_fields: Annotated[tuple[Annotated[Name, AfterValidator(_field)], ...], BeforeValidator(_listed)] = ()
    transport: Annotated[Literal["auto", "direct", "litellm"], Lower] = "auto"
    protocols: Annotated[tuple[ProtocolName, ...], BeforeValidator(_listed), Field(min_length=1)] | None = None
    context_window: Amount | None = Field(default=None, ge=64)
    history: Annotated[Literal["auto", "full", "append", "window"], Lower] = "auto"
    shared_conversations: bool = False
    observe: float = Field(default=0, ge=0, le=1)
    fallbacks: Names = ()
    timeout: float = Field(default=600, gt=0)
    cache_breakpoints: bool | None = None
    cache_seconds: float | None = Field(default=None, gt=0)
    stream_usage: bool | Literal["auto"] = "auto"
    litellm_params: dict[str, Any] = Field(default={}, repr=False)
    compression: Compression = Compression()
    pin: Pin = Pin()
    summary: Summary = Summary()
    recall: Recall = Recall()
    tools: Tools = Tools()
    prices: RoutePrices = RoutePrices()


class Route(RouteDefaults):
    name: Name
    is_transparent: ClassVar[bool] = False

    @property
    def is_glob(self) -> bool:
        return any(sign in self.name for sign in "*?[")

    @property
    def has_one_model(self) -> bool:
        """False where the model depends on the name that a client asks for."""
        if not self.is_glob:
            return True
        return self.model is not None and "*" not in self.model


class ProgramRoute(Route):
    """Leads a program under `run` to its own provider, which gets its headers, queries and other paths as they came.

    No settings file can make one: it is safe only because the route holds no key, and has one caller.
    """

    is_transparent: ClassVar[bool] = True


class Settings(Section):
    server: Server = Server()
    store: Annotated[str, AfterValidator(_store)] = Field(default="sqlite:///context-proxy.db", repr=False)
    retention_days: float | None = Field(default=None, gt=0)
    auth: Auth = Auth()
    passthrough: Name | None = None
    defaults: RouteDefaults = RouteDefaults()
    routes: tuple[Route, ...] = Field(default=(Route(name="*"),), min_length=1)


def setting_paths(section: type[BaseModel] = Settings) -> Iterator[tuple[str, ...]]:
    """Every setting and section, like ("routes", "summary", "prompt")."""
    for name, field in section.model_fields.items():
        yield (name,)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                for path in setting_paths(kind):
                    yield (name, *path)


# Routes


def match(routes: Sequence[Route], name: str) -> Route | None:
    """The route that serves a model name. An exact name wins, then the first glob."""
    for route in routes:
        if route.name == name:
            return route
    for route in routes:
        if route.is_glob and fnmatchcase(name, route.name):
            return route
    return None


class RouteTable:
    """What the settings now say of a name that a stored request was sent to. A reload replaces `routes`."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self.routes = routes

    def has_memory(self, name: str) -> bool:
        route = match(self.routes, name)
        return route is not None and has_memory(route)

    def is_shared(self, name: str | None) -> bool:
        route = match(self.routes, name) if name else None
        return route is not None and route.shared_conversations


def has_memory(route: Route) -> bool:
    """What a model says from one user's memory, the others in a group would read."""
    return route.recall.scope == "user" and not route.shared_conversations


def has_summariser(route: Route) -> bool:
    """`summary.route: none` names no route, in any letter case."""
    return (route.summary.route or "").lower() != "none"


def summarises_stubs(route: Route) -> bool:
    """Where the aim is to save money, raw output is not paid for a second time, if the model can get it back."""
    return route.compression.max_tokens is not None and route.recall.max_tokens != 0


def model_for(route: Route, name: str) -> str:
    """The LiteLLM model string.

    A `*` in the route's model stands for what the `*` in its name matched: with the name `my-*` and the model `groq/*`,
    `my-llama` becomes `groq/llama`.
    """
    if not route.model:
        return name
    prefix, star, suffix = route.name.partition("*")
    matched = name
    if star:
        matched = name.removeprefix(prefix).removesuffix(suffix)
    return route.model.replace("*", matched)
