"""Chooses the routes to check, says what that may cost, and prints each result as it comes."""

import os
from collections.abc import AsyncIterator, Iterator

from context_proxy.cli import tables
from context_proxy.cli.live import samples
from context_proxy.cli.live.checks import Line, RouteChecks, Verdict, reply_limit
from context_proxy.cli.live.session import open_session
from context_proxy.errors import UsageError
from context_proxy.providers import bundled
from context_proxy.providers.routes import Providers
from context_proxy.providers.targets import may_use_variable, usual_key
from context_proxy.providers.upstream import ANONYMOUS, Caller, Target
from context_proxy.settings.routing import has_summariser
from context_proxy.settings.schema import Route, Settings

# Round figures above what the checks send, for the cost that is stated beforehand.
_CHAT_REQUESTS = 5
_CHAT_INPUT_TOKENS = 2000
_READING_TOKENS = 3500  # the long chat once more, with instructions: for its summary, and for its index notes
_WRITING_TOKENS = 6000  # of one such job, most of it room for a model that reasons
_SMALL_CALL_TOKENS = 500


async def check_live(settings: Settings, name: str | None) -> None:
    """`name` is a route's, or a model name that a glob route serves. Raises UsageError if any check fails."""
    providers = Providers(settings.routes, os.environ)
    targets = _chosen(settings, providers, name)
    print("The checks send real requests. At most they use about:")
    for target in targets:
        print(f"  {target.name}: {_cost(target, settings, providers)}")
    for route in settings.routes:
        if name is None and route.is_glob:
            print(f"  {route.name}: not checked. Name a model that it serves: check --live MODEL")

    failed = []
    for target in targets:
        print(f"\n{target.name}", flush=True)
        async for line in _check(settings, target):
            print(f"  {line.label:<10} {line.verdict.value:<9} {line.text}", flush=True)
            if line.verdict is Verdict.FAILS:
                failed.append(target.name)
    if failed:
        raise UsageError(f"Checks failed for {', '.join(dict.fromkeys(failed))}.")


def _chosen(settings: Settings, providers: Providers, name: str | None) -> list[Target]:
    names = [name] if name else [route.name for route in settings.routes if not route.is_glob]
    if not names or any(sign in names[0] for sign in "*?["):
        raise UsageError("A route with a glob for its name has no one model to check. Name one: check --live MODEL")
    return [providers.resolve(one) for one in names]


def _embeds(target: Target, settings: Settings) -> bool:
    facts = bundled.facts(target.litellm_model) or bundled.facts(target.model)
    return bool(facts and facts.embeds) or any(route.recall.embedding_route == target.name for route in settings.routes)


def _cost(target: Target, settings: Settings, providers: Providers) -> str:
    calls = list(_calls(target, settings, providers))
    tokens = f"{sum(read for _, read, _ in calls):,} tokens in and {sum(written for _, _, written in calls):,} out"
    dollars = [to.prices.input * read + to.prices.output * written for to, read, written in calls if to.prices]
    if len(dollars) < len(calls):
        return f"{tokens}, at a price that is not known"
    return f"{tokens}, or {tables.dollars(sum(dollars))}"


def _calls(target: Target, settings: Settings, providers: Providers) -> Iterator[tuple[Target, int, int]]:
    """Each model that the checks reach, with the tokens that it reads and writes."""
    if _embeds(target, settings):
        yield target, bundled.count("Hello."), 0
        return
    route = target.route
    yield target, _CHAT_INPUT_TOKENS, _CHAT_REQUESTS * reply_limit(target.window.tokens if target.window else None)
    others = (
        (has_summariser(route) and (route.summary.route or target.name), _READING_TOKENS, _WRITING_TOKENS),
        (route.recall.notes_route, _READING_TOKENS, _WRITING_TOKENS),
        (route.recall.embedding_route, _READING_TOKENS, 0),
        (route.recall.query_route, _SMALL_CALL_TOKENS, _SMALL_CALL_TOKENS),
    )
    yield from ((providers.resolve(name), read, written) for name, read, written in others if name)


async def _check(settings: Settings, target: Target) -> AsyncIterator[Line]:
    key = usual_key(target.route, target.traits, os.environ) if target.route.forward_key else None
    if target.route.forward_key and not key:
        source = f"Set {target.traits.key_variable} to one" if target.traits.key_variable else "Give it an api_key"
        if not may_use_variable(target.route, target.traits, os.environ):
            source += f" and {target.traits.base_variables[0]} to its address"
        yield Line("key", Verdict.FAILS, f"The route passes on its callers' keys. {source}, to check it.")
        return

    routes = tuple(_as_checked(route) if route.name == target.route.name else route for route in settings.routes)
    settings = settings.model_copy(update={"routes": routes})
    providers = Providers(routes, os.environ)
    caller = Caller(ANONYMOUS, provider_key=key)
    async with open_session(settings, providers, caller) as session:
        target = providers.resolve(target.name)
        window = await providers.window(target, caller=caller)
        checks = RouteChecks(session, target, window.tokens if window else None)
        if _embeds(target, settings):
            async for line in checks.of_embeddings():
                yield line
            return
        async for line in checks.of_chat():
            yield line
        # A local server knows its window only once it has loaded the model.
        yield Line("window", Verdict.NOTE, await providers.describe_window(target, caller))


def _as_checked(route: Route) -> Route:
    """A short chat must be enough to fold, and a fallback must not answer in the route's place."""
    compression = route.compression.model_copy(update={"max_tokens": samples.FOLD_TOKENS, "compress_to": 0.5})
    return route.model_copy(update={"compression": compression, "fallbacks": ()})
