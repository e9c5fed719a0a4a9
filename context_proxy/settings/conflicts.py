"""Finds settings that are each valid alone, but do not work together."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from context_proxy.settings import routing
from context_proxy.settings.document import Place
from context_proxy.settings.explaining import Problem
from context_proxy.settings.schema import Auth, Route, Settings

_MISSPELLING_RATIO = 0.75  # difflib's similarity of "chta" to "chat"


def find_conflicts(settings: Settings) -> Iterator[Problem]:
    for index in range(len(settings.routes)):
        for place, text in _route_conflicts(settings.routes, index):
            yield ("routes", index, *place), text
    if settings.passthrough and not _is_served(settings.routes, settings.passthrough):
        yield ("passthrough",), _no_such_route(settings.routes, settings.passthrough)
    yield from _repeated_keys(settings.auth)


def _route_conflicts(routes: Sequence[Route], index: int) -> Iterator[Problem]:
    route = routes[index]
    names = [other.name for other in routes]
    if route.name in names[:index]:
        yield ("name",), f"another route is already named '{route.name}'."
    if route.transport == "direct" and route.litellm_params:
        yield ("litellm_params",), "the direct transport would ignore these. Remove one of the two."
    if route.forward_key and route.api_key:
        yield ("forward_key",), "the caller's key would replace api_key. Remove one of the two."
    if not routing.has_summariser(route) and route.summary.route in names:
        yield (
            ("summary", "route"),
            f"'{route.summary.route}' means that no model is asked. Rename the route of that name.",
        )
    for place, name in _references(route):
        if not _is_served(routes, name):
            yield place, _no_such_route(routes, name)


def _no_such_route(routes: Sequence[Route], name: str) -> str:
    names = [route.name for route in routes]
    close = get_close_matches(name, names, n=1)
    fix = f"Did you mean '{close[0]}'?" if close else f"The routes are: {', '.join(names)}."
    return f"no route is named '{name}'. {fix}"


def _references(route: Route) -> Iterator[tuple[Place, str]]:
    """Each place where this route names another."""
    for name in route.fallbacks:
        yield ("fallbacks",), name
    if route.summary.route and routing.has_summariser(route):
        yield ("summary", "route"), route.summary.route
    for setting in ("embedding_route", "notes_route", "query_route"):
        if getattr(route.recall, setting):
            yield ("recall", setting), getattr(route.recall, setting)


def _is_served(routes: Sequence[Route], name: str) -> bool:
    found = routing.match(routes, name)
    if found is None:
        return False
    if found.name != "*":
        return True
    # The catch-all route matches anything, so it would hide a misspelling of another route's name.
    exact_names = [route.name for route in routes if not route.is_glob]
    return not get_close_matches(name, exact_names, n=1, cutoff=_MISSPELLING_RATIO)


def _repeated_keys(auth: Auth) -> Iterator[Problem]:
    seen = {auth.admin_key}
    for index, caller in enumerate(auth.keys):
        if caller.key in seen:
            yield ("auth", "keys", index, "key"), "this key is already in use. Each key must be different."
        seen.add(caller.key)
