"""Reads the settings file, and explains what is wrong with it."""

from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from context_proxy.errors import UsageError
from context_proxy.settings import routing
from context_proxy.settings.document import Document, Place
from context_proxy.settings.schema import Route, Settings
from context_proxy.text.jsonio import Object, as_object

DEFAULT_FILE = Path("proxy.yaml")
_OTHER_NAMES = {
    "base_url": "api_base",
    "model_list": "routes",
    "model_name": "name",
    "window": "context_window",
    "context_length": "context_window",
    "database": "store",
}
_SHAPES = {
    "model_type": "it must be a mapping of `key: value` lines",
    "dict_type": "it must be a mapping of `key: value` lines",
    "tuple_type": "it must be a list, with `- ` before each entry",
    "missing": "it is required",
}


def load(path: Path | None, environment: Mapping[str, str], fault_of: Callable[[Route], str | None]) -> Settings:
    """`fault_of` says what keeps a route from reaching a provider."""
    if path is None and not DEFAULT_FILE.exists():
        return Settings()
    path = path or DEFAULT_FILE
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    document = Document(str(path), raw, environment)
    try:
        settings = Settings.model_validate(_with_defaults({} if document.data is None else document.data))
        problems = list(_conflicts(settings))
        faults = enumerate(map(fault_of, settings.routes))
        problems += [(("routes", index, "model"), fault) for index, fault in faults if fault]
        if document.has(("auth", "admin_key")) and not document.has(("auth", "keys")) and not settings.auth.enabled:
            problems.append(
                (("auth",), "it holds no key, so the proxy would be open. Give one, or remove the section.")
            )
    except ValidationError as error:
        # pydantic also calls a list too short when all of its entries are wrong.
        details = [detail for detail in error.errors() if not (detail["type"] == "too_short" and detail["input"])]
        problems = [(detail["loc"], _explain(detail)) for detail in details]
    if problems:
        lines = (document.problem(_origin(document, place), text) for place, text in problems)
        raise UsageError("\n".join(dict.fromkeys(lines)))
    return settings


def _with_defaults(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    routes = [{"name": "*"}] if data.get("routes") is None else data["routes"]
    if isinstance(routes, list):
        defaults = as_object(data.get("defaults"))
        routes = [_merge(defaults, route) if isinstance(route, dict) else route for route in routes]
    return _without_nulls({**data, "routes": routes})


def _merge(base: Object, over: Object) -> Object:
    merged = {**base, **over}
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            merged[key] = _merge(base[key], over[key])
    return merged


def _without_nulls(data: Any) -> Any:
    """A null setting takes its built-in default. A misspelt one is kept, to be reported."""
    if isinstance(data, list):
        return [_without_nulls(entry) for entry in data]
    if not isinstance(data, dict):
        return data
    kept = {key: value for key, value in data.items() if value is not None or key not in _KNOWN_NAMES}
    return {key: value if key == "litellm_params" else _without_nulls(value) for key, value in kept.items()}


def setting_paths(model: type[BaseModel] = Settings) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        yield (name,)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from ((name, *rest) for rest in setting_paths(kind))


_KNOWN_NAMES = {path[-1] for path in setting_paths()}


def _origin(document: Document, place: Place) -> Place:
    """A route's wrong setting may have come from `defaults`."""
    inherited = ("defaults", *place[2:])
    from_defaults = place[:1] == ("routes",) and len(place) > 2 and not document.has(place) and document.has(inherited)
    return inherited if from_defaults else place


def _explain(detail: ErrorDetails) -> str:
    if detail["type"] != "extra_forbidden":
        text = _SHAPES.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
        return text.replace("Input should", "it must").replace("String should", "it must") + "."
    *parent, name = (step for step in detail["loc"] if isinstance(step, str))
    section = ["routes", *parent[1:]] if parent[:1] == ["defaults"] else parent
    siblings = [path[-1] for path in setting_paths() if list(path[:-1]) == section]
    elsewhere = [".".join(path) for path in setting_paths() if path[-1] == name and path[0] != "defaults"]
    if elsewhere:
        return f"unknown setting here. It belongs at {' or '.join(elsewhere)}: check the indentation."
    if close := get_close_matches(_OTHER_NAMES.get(name, name).lower(), siblings, 1):
        return f"unknown setting. Did you mean '{close[0]}'?"
    return f"unknown setting. The settings here are: {', '.join(siblings)}."


def _conflicts(settings: Settings) -> Iterator[tuple[Place, str]]:
    names = [route.name for route in settings.routes]
    for index, route in enumerate(settings.routes):
        if route.name in names[:index]:
            yield ("routes", index, "name"), f"another route is already named '{route.name}'."
        if route.transport == "direct" and route.litellm_params:
            yield ("routes", index, "litellm_params"), "the direct transport would ignore these. Remove one of the two."
        if route.forward_key and route.api_key:
            yield ("routes", index, "forward_key"), "the caller's key would replace api_key. Remove one of the two."
        for place, name in _references(route):
            if not _resolves(settings, name):
                close = get_close_matches(name, names, 1)
                fix = f"Did you mean '{close[0]}'?" if close else f"The routes are: {', '.join(names)}."
                yield ("routes", index, *place), f"no route is named '{name}'. {fix}"
    keys = [settings.auth.admin_key]
    for index, caller in enumerate(settings.auth.keys):
        if caller.key in keys:
            yield ("auth", "keys", index, "key"), "this key is already in use. Each key must be different."
        keys.append(caller.key)


def _references(route: Route) -> list[tuple[Place, str]]:
    named: list[tuple[Place, str | None]] = [(("fallbacks",), name) for name in route.fallbacks]
    named += [
        (("summary", "route"), route.summary.route),
        (("recall", "embedding_route"), route.recall.embedding_route),
    ]
    return [(place, name) for place, name in named if name]


def _resolves(settings: Settings, name: str) -> bool:
    """A catch-all route would hide a misspelt name, so one that is close to a route's name does not count."""
    found = routing.match(settings.routes, name)
    exact = [route.name for route in settings.routes if not route.is_glob]
    return found is not None and not (found.name == "*" and get_close_matches(name, exact, 1, 0.75))
