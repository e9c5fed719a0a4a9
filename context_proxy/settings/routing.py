"""Which route serves a model name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from context_proxy.settings.schema import Route


def match(routes: Sequence[Route], name: str) -> Route | None:
    """An exact name wins, then the first glob."""
    exact = next((route for route in routes if route.name == name), None)
    return exact or next((route for route in routes if route.is_glob and fnmatchcase(name, route.name)), None)


def model_for(route: Route, name: str) -> str:
    """The LiteLLM model string. A `*` in the route's model stands for what the `*` in its name matched."""
    if not route.model:
        return name
    before, star, after = route.name.partition("*")
    return route.model.replace("*", name.removeprefix(before).removesuffix(after) if star else name)
