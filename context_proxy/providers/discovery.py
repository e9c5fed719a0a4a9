"""What providers tell of their models: the windows that they list, and the limits that their refusals have shown.

`ModelProfiles.of` is the one thing to ask about a model. It adds both to what the settings and the catalog say.
"""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from cachetools import LRUCache, TTLCache

from context_proxy.errors import StoreError
from context_proxy.immutable import replace
from context_proxy.planning.budget import Caps, Window
from context_proxy.providers import upstream
from context_proxy.providers.catalog import Api, Listing
from context_proxy.providers.http import NETWORK_ERRORS, DirectTransport
from context_proxy.providers.model_profile import CallStyle, ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import NOBODY, Caller, Target
from context_proxy.store.driver import Store
from context_proxy.store.leases import read_limits, write_limit
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_MOST_MODELS = 1024  # a glob route serves as many names as clients care to send
_REMEMBERED_SECONDS = 3600
_REREAD_SECONDS = 10  # so long may a process go by the limits that it last read, while no provider refuses it
_RELIST_SECONDS = 60  # a local server may be started again with another window
_LISTING_TIMEOUT = 3  # for all of a server's listings together

# The stored names of the limits, besides those of the quirks.
_WINDOW = "window"  # a negative number where it caps the input alone
_GUESS = "guess"
_IMAGES = "images"
_BYTES = "bytes"
_LONGEST_REPLY = "longest_reply"

# What servers call the window in /v1/models. The size that a model was loaded with comes before the largest it allows.
_WINDOW_FIELDS = (
    "n_ctx",
    "max_model_len",
    "loaded_context_length",
    "context_length",
    "context_window",
    "max_context_length",
    "max_input_tokens",
)
_NUM_CTX = re.compile(r"^num_ctx\s+(\d{1,9})$", re.MULTILINE)

_ListingKey = tuple[str, str | None, str, bytes]


class ModelProfiles:
    """Keeps what refusals have shown for an hour. Limits are shared by all replicas, and call styles are not.

    A refusal alone proves little, and what is learned here applies to every tenant. So it is kept only once a request
    that acted on it has been answered.
    """

    def __init__(self, windows: "ListedWindows", store: Store, observer: Observer) -> None:
        self._windows = windows
        self._store = store
        self._observer = observer
        # Each is by a target's `subject`.
        self._limits: TTLCache[str, Mapping[str, int]] = TTLCache(_MOST_MODELS, _REREAD_SECONDS)
        self._unshared: TTLCache[str, dict[str, int]] = TTLCache(_MOST_MODELS, _REMEMBERED_SECONDS)  # store was down
        self._styles: TTLCache[str, CallStyle] = TTLCache(_MOST_MODELS, _REMEMBERED_SECONDS)

    async def of(self, target: Target, caller: Caller, *, ask_upstream: bool = True) -> ModelProfile:
        """All that is known of a model before a request is sent."""
        profile = target.profile
        window = await self._windows.of(target, caller, ask=ask_upstream)
        if window != profile.named_window:
            profile = replace(profile, named_window=window)
        limits = self._limits.get(target.subject)
        if limits is None:
            limits = await self._read(target)
        return _limited(profile, limits)

    async def refreshed(self, target: Target, profile: ModelProfile) -> ModelProfile:
        """After a refusal: the profile with any limits that another replica has learned since they were last read."""
        return _limited(profile, await self._read(target))

    async def confirm(self, target: Target, *, refused: ModelProfile, answered: ModelProfile, keep_guess: bool) -> None:
        """Keep what differs between the profile of a refused request and that of its answered retry."""
        if answered.from_echo:
            return
        route = target.route.name
        window = answered.named_window
        if window and window != refused.named_window:
            advice = "Set the route's context_window to spare it the refused call."
            self._observer.degraded(DegradedMode.OVERFLOW, route, f"it takes {window.tokens} tokens. {advice}")
            await self._remember(target, _WINDOW, -window.tokens if window.input_only else window.tokens)
        guess = answered.guessed_window
        if keep_guess and guess and guess != refused.guessed_window:
            problem = f"its refusal had no numbers, so prompts are folded for a window of {guess}."
            self._observer.degraded(DegradedMode.OVERFLOW, route, f"{problem} Set the route's context_window.")
            await self._remember(target, _GUESS, guess)
        for name, cap, before in zip((_IMAGES, _BYTES), answered.caps, refused.caps, strict=True):
            if cap is not None and cap != before:
                self._observer.degraded(DegradedMode.OVERFLOW, route, f"requests are kept to {cap} {name}.")
                await self._remember(target, name, cap)
        longest_reply = answered.longest_reply
        if longest_reply and longest_reply != refused.longest_reply:
            self._observer.degraded(DegradedMode.QUIRK, route, f"bridged replies are kept to {longest_reply} tokens.")
            await self._remember(target, _LONGEST_REPLY, longest_reply)
        for quirk in answered.quirks - refused.quirks:
            self._observer.degraded(DegradedMode.QUIRK, route, f"requests now follow the rule '{quirk.value}'.")
            await self._remember(target, quirk.value, 1)

    def call_style(self, target: Target) -> CallStyle:
        return self._styles.get(target.subject) or target.profile.first_style

    def confirm_style(self, target: Target, answered: CallStyle) -> None:
        if answered != self.call_style(target):
            self._styles[target.subject] = answered

    async def _read(self, target: Target) -> Mapping[str, int]:
        limits = dict(self._unshared.get(target.subject, {}))
        with store_optional(self._observer, "Learned windows cannot be read."):
            limits |= await read_limits(self._store, target.subject)
            self._limits[target.subject] = limits
        return limits

    async def _remember(self, target: Target, name: str, value: int) -> None:
        try:
            await write_limit(self._store, target.subject, name, value, _REMEMBERED_SECONDS)
        except StoreError as error:
            self._unshared[target.subject] = {**self._unshared.get(target.subject, {}), name: value}
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} A learned limit is not shared.")
        self._limits.pop(target.subject, None)


def _limited(profile: ModelProfile, limits: Mapping[str, int]) -> ModelProfile:
    if not limits:
        return profile

    def least(name: str, known: int | None) -> int | None:
        return min((limit for limit in (limits.get(name), known) if limit is not None), default=None)

    window = profile.named_window
    if _WINDOW in limits:
        learned = Window(abs(limits[_WINDOW]), input_only=limits[_WINDOW] < 0)
        window = min(window or learned, learned)
    return replace(
        profile,
        named_window=window,
        guessed_window=least(_GUESS, profile.guessed_window),
        quirks=profile.quirks | {quirk for quirk in Quirk if quirk.value in limits},
        caps=Caps(images=least(_IMAGES, profile.caps.images), size=least(_BYTES, profile.caps.size)),
        longest_reply=limits.get(_LONGEST_REPLY, profile.longest_reply),
    )


class _Listed(NamedTuple):
    window: Window | None = None
    is_unloaded: bool = False  # the server will know once a request has made it load the model
    listing: Listing | None = None


class ListedWindows:
    """Asks a server for the window that it has loaded a model with, or a provider for the one that it lists.

    An answer that is old stays in use while the next is fetched in the background.
    """

    def __init__(self, transport: DirectTransport) -> None:
        self._transport = transport
        self._listed: LRUCache[_ListingKey, _Listed] = LRUCache(_MOST_MODELS)
        self._lookups: TTLCache[_ListingKey, asyncio.Future[None]] = TTLCache(_MOST_MODELS, _RELIST_SECONDS)

    def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()

    async def of(self, target: Target, caller: Caller = NOBODY, *, ask: bool = True) -> Window | None:
        """The configured window, or the upstream's own, or the model table's. `ask` allows a request for it."""
        if not _may_list(target):
            return target.profile.named_window
        caller = caller if target.route.forward_key else NOBODY
        key = _listing_key(target, caller)
        if ask:
            if key not in self._lookups:
                self._lookups[key] = asyncio.ensure_future(self._look_up(target, caller))
            lookup, known = self._lookups[key], self._listed.get(key)
            if known is None or known.is_unloaded:  # a request waits only if there is no firm answer
                await asyncio.shield(lookup)
        return self._listed.get(key, _Listed()).window or target.profile.named_window

    async def describe(self, target: Target, caller: Caller = NOBODY) -> str:
        """The window and where it comes from, for people."""
        window = await self.of(target, caller)
        if window is None:
            return "unknown: set context_window, or it is learned from the provider's first refusal"
        listed = self._listed.get(_listing_key(target, caller), _Listed())
        if listed.window and listed.listing:
            source = listed.listing.value
        else:
            source = "configured" if target.has_own_window else "LiteLLM's table"
        unit = "tokens of input" if window.input_only else "tokens"
        return f"{window.tokens} {unit} ({source})"

    def forget(self, target: Target, caller: Caller) -> None:
        """For a server that is down, and may come back with another window."""
        key = _listing_key(target, caller)
        self._lookups.pop(key, None)
        self._listed.pop(key, None)

    async def _look_up(self, target: Target, caller: Caller) -> None:
        key = _listing_key(target, caller)
        listed = await _ask_server(self._transport, target, caller)
        before = self._listed.get(key, _Listed())
        if before.window and not before.is_unloaded and (listed.is_unloaded or not listed.window):
            return  # a server unloads an idle model, and most likely loads it again as it was
        self._listed[key] = listed
        if listed.is_unloaded:
            self._lookups.pop(key, None)  # so that the next request asks again


def _listing_key(target: Target, caller: Caller) -> _ListingKey:
    """With the address, since a reload may lead the same route to another server.

    What a provider lists to one caller's key, or refuses it, says nothing of another's.
    """
    if not target.route.forward_key:
        return target.subject, target.api_base, "", b""
    return target.subject, target.api_base, caller.tenant, hashlib.sha256((caller.provider_key or "").encode()).digest()


def _may_list(target: Target) -> bool:
    """Whether to ask. The model table has a model's largest window, and a server of one's own often loads less."""
    traits = target.traits
    if target.has_own_window or target.address is None or not traits.listings:
        return False
    if target.address.base == traits.api_base and not traits.is_self_hosted:
        return target.profile.named_window is None and traits.lists_hosted_windows
    return True


async def _ask_server(transport: DirectTransport, target: Target, caller: Caller) -> _Listed:
    server = _Server(transport, target, caller)
    try:
        async with asyncio.timeout(_LISTING_TIMEOUT):
            for listing in _listings(target):
                listed = await _READERS[listing](server)
                if listed != _Listed():
                    return listed._replace(listing=listing)
    except NETWORK_ERRORS:
        pass  # the request that follows will meet the same failure, and report it
    return _Listed()


def _listings(target: Target) -> list[Listing]:
    """Those after the first are guesses. A key is not sent to a server's root on a guess, if its API is elsewhere."""
    first, *guesses = target.traits.listings
    is_at_root = urlsplit(target.api_base or "").path in ("", "/v1")
    return [first, *(listing for listing in guesses if is_at_root or listing is Listing.OPENAI)]


def _catalogue_query(caller: Caller) -> str:
    """ChatGPT's backend lists the models that one version of Codex can use, and demands to be told which."""
    if "chatgpt-account-id" not in caller.headers:
        return ""
    return urlencode({"client_version": caller.headers.get("version", "0.0.0")}, errors="replace")


class _Server:
    def __init__(self, transport: DirectTransport, target: Target, caller: Caller) -> None:
        self._transport = transport
        self._target = target
        self._caller = upstream.for_own_call(target, caller)
        self.model = target.model
        self.api = target.traits.api
        self.catalogue_query = _catalogue_query(caller)

    async def ask(self, path: str, body: Object | None = None, query: str = "") -> Object:
        """Empty if the server has no such endpoint."""
        method, data = ("POST", jsonio.dumps(body)) if body else ("GET", None)
        response = await self._transport.request(method, self._target, path, self._caller, data=data, query=query)
        try:
            return as_object(jsonio.loads(await response.read()))
        except ValueError:
            return {}


async def _openai(server: _Server) -> _Listed:
    listing = await server.ask("models", query=server.catalogue_query)
    models, catalogue = as_objects(listing.get("data")), as_objects(listing.get("models"))
    model = _named(models, "id", [server.model]) or _named(catalogue, "slug", [server.model])
    if not model and models and server.api is Api.ANTHROPIC:  # its list comes in pages, and has no aliases
        model = await server.ask(f"models/{quote(server.model, safe='', errors='replace')}")
    if not model.get("id") and len(models) == 1 and not listing.get("has_more"):
        model = models[0]  # a server with one model answers to any name
    fields = {**model, **as_object(model.get("meta"))}
    return _listed(next(filter(None, (as_count(fields.get(name)) for name in _WINDOW_FIELDS)), None))


async def _lm_studio(server: _Server) -> _Listed:
    models = as_objects((await server.ask("/api/v1/models")).get("models"))
    loaded = [instance for model in models for instance in as_objects(model.get("loaded_instances"))]
    model = _named(models, "key", [server.model])
    instances = [_named(loaded, "id", [server.model]), *as_objects(model.get("loaded_instances"))]
    sizes = (as_count(as_object(instance.get("config")).get("context_length")) for instance in instances)
    tokens = next(filter(None, sizes), None)
    if tokens or not model:
        return _listed(tokens)
    return _listed(as_count(model.get("max_context_length")))._replace(is_unloaded=True)


async def _ollama(server: _Server) -> _Listed:
    running = (await server.ask("/api/ps")).get("models")
    if not isinstance(running, list):
        return _Listed()
    model = _named(as_objects(running), "name", [server.model, f"{server.model}:latest"])
    if model:
        return _listed(as_count(model.get("context_length")))
    parameters = as_text((await server.ask("/api/show", {"model": server.model})).get("parameters"))
    setting = _NUM_CTX.search(parameters)
    return _listed(int(setting[1]) if setting else None)._replace(is_unloaded=True)


def _named(models: Sequence[Object], field: str, names: Sequence[str]) -> Object:
    return next((model for model in models if model.get(field) in names), {})


def _listed(tokens: int | None) -> _Listed:
    return _Listed(Window(tokens) if tokens else None)


_READERS: dict[Listing, Callable[[_Server], Awaitable[_Listed]]] = {
    Listing.OPENAI: _openai,
    Listing.LM_STUDIO: _lm_studio,
    Listing.OLLAMA: _ollama,
}
