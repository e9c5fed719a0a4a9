"""Which route serves a model name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from context_proxy.settings.schema import Route


def match(routes: Sequence[Route], name: str) -> Route | None:
    """An exact name wins, then the first glob."""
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
