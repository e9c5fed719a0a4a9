"""context-proxy check: validates the settings, and prints what each route resolves to."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator

from context_proxy.cli.check_live import check_live
from context_proxy.cli.reload import check_exposure
from context_proxy.planning import budget
from context_proxy.planning.budget import Window
from context_proxy.prompt.window import is_auto_for, summary_grows, summary_size, wish_of
from context_proxy.providers.routes import Providers, load_settings, may_use_variable
from context_proxy.providers.upstream import Target
from context_proxy.settings import loader
from context_proxy.settings.schema import Route, Settings, has_summariser

_Line = tuple[str, str]  # a label and its text


def run(options: Namespace) -> None:
    settings = load_settings(options.config)
    check_exposure(settings)
    if options.live is not None:
        asyncio.run(check_live(settings, options.live or None))
        return
    routes = asyncio.run(_describe_routes(settings))

    if options.config or loader.DEFAULT_FILE.exists():
        print("The settings are valid.")
    else:
        print("There is no proxy.yaml here, so these are the built-in defaults.")

    auth = "with" if settings.auth.enabled else "without"
    print(f"Listens on {settings.server.host} port {settings.server.port}, {auth} auth.")

    store = settings.store if settings.store.startswith("sqlite:") else "PostgreSQL"  # its URL may hold a password
    kept = f"{settings.retention_days:g} days" if settings.retention_days else "until deleted"
    print(f"Store: {store}, kept {kept}.")
    if settings.passthrough:
        print(f"Files, uploads, batches and vector stores pass to '{settings.passthrough}'. Tenants share its account.")

    for name, lines in routes.items():
        print(f"\n{name}")
        for label, text in lines:
            print(f"  {label:<11} {text}")


async def _describe_routes(settings: Settings) -> dict[str, list[_Line]]:
    providers = Providers(settings.routes, os.environ)
    try:
        return {route.name: await _describe_route(route, providers) for route in settings.routes}
    finally:
        await providers.close()


async def _describe_route(route: Route, providers: Providers) -> list[_Line]:
    if route.has_one_model:
        target = providers.resolve(route.name)
        route, window = target.route, await providers.windows.of(target)
        lines = [*_target_lines(target), ("window", await providers.windows.describe(target))]
        lines += _price_lines(target)
        wish, is_auto = wish_of(route, target.profile), is_auto_for(route, target.profile)
    else:
        window = Window(route.context_window) if route.context_window else None
        lines = list(_glob_lines(route))
        wish, is_auto = route.compression.fixed_limit, route.compression.max_tokens == "auto"
    return [*lines, *_compression_lines(route, window, wish, is_auto=is_auto)]


def _price_lines(target: Target) -> Iterator[_Line]:
    """Only where there is something to know."""
    if target.profile.priced_as:
        yield "prices", f"estimated, as those of {target.profile.priced_as}; set prices to be exact"
    elif target.route.compression.max_tokens == "auto" and not is_auto_for(target.route, target.profile):
        yield "prices", "none, so max_tokens: auto folds only at the window"


def _glob_lines(route: Route) -> Iterator[_Line]:
    """For a route whose model depends on what a client asks for, so that there is no one target to describe."""
    model = route.model or "the client's own"
    yield "model", f"{model} at {route.api_base}" if route.api_base else model
    if route.api_key and not route.api_base and not route.model and route.name.startswith("*"):
        yield "warning", "this api_key goes to whichever provider a client names"
    if route.context_window:
        yield "window", f"{route.context_window} tokens (configured)"
    else:
        yield "window", "found for each model"


def _target_lines(target: Target) -> Iterator[_Line]:
    model = f"{target.provider}/{target.model}"
    if target.api_base:
        model += f" at {target.api_base}"
    yield "model", model
    if target.direct:
        yield "transport", f"direct for {', '.join(target.protocols)}; LiteLLM for the rest"
    else:
        yield "transport", "litellm"
    yield "key", _describe_key(target)


def _describe_key(target: Target) -> str:
    if target.route.forward_key:
        return "the caller's own"
    if target.api_key:
        return "set"
    if target.route.api_key == "":
        return "none (api_key is empty)"
    if target.route.litellm_params.get("api_key"):
        return "set in litellm_params"
    if not may_use_variable(target.route, target.traits, os.environ):
        return f"none ({target.traits.key_variable} is not sent to this address; if it needs a key, set api_key)"
    if target.traits.is_direct:
        return f"none ({target.traits.key_variable} is not set)"
    return "the provider's usual variables"


def _compression_lines(route: Route, window: Window | None, wish: int | None, *, is_auto: bool) -> Iterator[_Line]:
    compression = route.compression
    room, _ = budget.prompt_room(window, max_tokens=None, cap=wish, scale=None)
    limits = []
    if room < budget.UNLIMITED:
        limits.append(f"{room} tokens")
    if compression.max_messages:
        limits.append(f"{compression.max_messages} messages")
    depth = "folds sooner where that saves money" if is_auto else f"folds to {compression.compress_to:.0%}"
    yield "limits", f"{' and '.join(limits) or 'the window'}; {depth}"
    room = min(room, budget.AUTO_ROOM) if is_auto else room

    extra = budget.extra_summary_share(room, budget.UNLIMITED) if summary_grows(route) else 0
    summary_tokens = summary_size(route, room) + extra
    summariser = (route.summary.route or "this route") if has_summariser(route) else "none, so a digest is made by rule"
    yield "summariser", f"{summariser}; up to {summary_tokens} tokens, placed as {route.summary.placement}"
    yield "recall", _describe_recall(route, room)
    if route.recall.notes_route:
        yield "index notes", f"written by {route.recall.notes_route}"
    if route.recall.query_route:
        yield "query words", f"written by {route.recall.query_route}"
    yield "history", route.history
    if route.fallbacks:
        yield "fallbacks", ", ".join(route.fallbacks)


def _describe_recall(route: Route, room: int) -> str:
    tokens = route.recall.max_tokens
    if tokens is None:
        tokens = budget.recall_share(room, tool_traffic=False)
    if tokens == 0:
        return "off"
    if route.recall.embedding_route:
        return f"up to {tokens} tokens, lexical and semantic through {route.recall.embedding_route}"
    return f"up to {tokens} tokens, lexical"
