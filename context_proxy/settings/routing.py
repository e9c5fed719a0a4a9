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
