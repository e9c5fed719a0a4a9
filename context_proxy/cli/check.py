"""context-proxy check"""

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator

from context_proxy.app import load_settings
from context_proxy.cli.serve import check_exposure
from context_proxy.planning import budget
from context_proxy.planning.budget import Window
from context_proxy.providers.routes import Providers
from context_proxy.providers.targets import DIRECT
from context_proxy.providers.upstream import Target
from context_proxy.settings import loader
from context_proxy.settings.schema import Route, Settings


def run(options: Namespace) -> None:
    settings = load_settings(options.config)
    check_exposure(settings)
    source = options.config or (loader.DEFAULT_FILE if loader.DEFAULT_FILE.exists() else None)
    routes = asyncio.run(_describe(settings))
    print("The settings are valid." if source else "There is no proxy.yaml here, so these are the built-in defaults.")
    store = settings.store if settings.store.startswith("sqlite:") else "PostgreSQL"
    auth = "with" if settings.auth.enabled else "without"
    print(f"Listens on {settings.server.host} port {settings.server.port}, {auth} auth.")
    kept = f"{settings.retention_days:g} days" if settings.retention_days else "until deleted"
    print(f"Store: {store}, kept {kept}.")
    for name, lines in routes.items():
        print(f"\n{name}")
        for label, text in lines:
            print(f"  {label:<11} {text}")


async def _describe(settings: Settings) -> dict[str, list[tuple[str, str]]]:
    providers = Providers(settings.routes, os.environ)
    described = {}
    try:
        for route in settings.routes:
            target = providers.resolve(route.name) if route.has_one_model else None
            configured = Window(route.context_window) if route.context_window else None
            window = await providers.window(target) if target else configured
            described[route.name] = [*_provider_lines(route, target), *_limit_lines(route, target, window)]
    finally:
        await providers.close()
    return described


def _provider_lines(route: Route, target: Target | None) -> Iterator[tuple[str, str]]:
    if target is None:
        yield "model", route.model or "the client's own"
        if route.api_key and not route.api_base and not route.model and route.name.startswith("*"):
            yield "warning", "this api_key goes to whichever provider a client names"
        return
    yield "model", f"{target.provider}/{target.model}" + (f" at {target.api_base}" if target.api_base else "")
    yield "transport", f"direct for {', '.join(target.protocols)}; LiteLLM for the rest" if target.direct else "litellm"
    variable = DIRECT[target.provider].key_variable if target.provider in DIRECT else None
    missing = f"none ({variable} is not set)" if variable else "the provider's usual variables"
    yield "key", "the caller's own" if route.forward_key else "set" if target.api_key else missing


def _limit_lines(route: Route, target: Target | None, window: Window | None) -> Iterator[tuple[str, str]]:
    compression = route.compression
    if window:
        source = (
            "configured" if route.context_window else "LiteLLM's table" if target and target.window else "/v1/models"
        )
        yield "window", f"{window.tokens} tokens{' of input' if window.input_only else ''} ({source})"
    else:
        unknown = "unknown: set context_window, or it is learned from the provider's first refusal"
        yield "window", unknown if target else "found for each model"
    room, _ = budget.prompt_room(window, None, compression.max_tokens, None)
    limits = [f"{room} tokens"] if room < budget.UNLIMITED else []
    limits += [f"{compression.max_messages} messages"] if compression.max_messages else []
    yield "limits", f"{' and '.join(limits) or 'the window'}; folds to {compression.compress_to:.0%}"
    summary = route.summary.max_tokens or budget.summary_share(room)
    writer = route.summary.route or "this route"
    yield "summariser", f"{writer}; up to {summary} tokens, placed as {route.summary.placement}"
    recall = budget.recall_share(room, False) if route.recall.max_tokens is None else route.recall.max_tokens
    semantic = f" and semantic through {route.recall.embedding_route}" if route.recall.embedding_route else ""
    yield "recall", f"up to {recall} tokens, lexical{semantic}" if recall else "off"
    yield "history", route.history
    if route.fallbacks:
        yield "fallbacks", ", ".join(route.fallbacks)
