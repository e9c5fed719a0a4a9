"""Loads the settings from a file or from a Python mapping.

Either source is first read into a `Document`, which expands environment variables. From there the steps are the same:
`defaults` is merged into every route, nulls are dropped so that the built-in defaults apply, the schema validates each
value, and the result is checked for conflicts. The problems found are raised together, in one UsageError.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from context_proxy.errors import UsageError
from context_proxy.settings.conflicts import find_conflicts
from context_proxy.settings.document import Document, MappingDocument, Place
from context_proxy.settings.explaining import Problem, explain
from context_proxy.settings.schema import Route, Settings, setting_paths
from context_proxy.settings.yaml_document import YamlDocument
from context_proxy.text.jsonio import Object, as_object

# Says what keeps a route from reaching a provider, if anything does. The settings package knows no providers itself.
FaultOf = Callable[[Route], str | None]

DEFAULT_FILE = Path("proxy.yaml")
_KNOWN_NAMES = {path[-1] for path in setting_paths()}


def load(path: Path | None, environment: Mapping[str, str], fault_of: FaultOf) -> Settings:
    """With no path, this reads ./proxy.yaml if there is one, and otherwise gives the built-in defaults."""
    if path is None:
        if not DEFAULT_FILE.exists():
            return Settings()
        path = DEFAULT_FILE
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    return _validate(YamlDocument(str(path), raw, environment), fault_of)


def load_mapping(data: Mapping[str, Any], environment: Mapping[str, str], fault_of: FaultOf) -> Settings:
    """`data` has the same shape as the file, and is left unchanged."""
    return _validate(MappingDocument(data, environment), fault_of)


def _validate(document: Document, fault_of: FaultOf) -> Settings:
    data = document.data
    if data is None:  # an empty file
        data = {}
    try:
        settings = Settings.model_validate(_with_defaults(data))
    except ValidationError as error:
        raise _usage_error(document, explain(error)) from None
    problems = list(_remaining_problems(document, settings, fault_of))
    if problems:
        raise _usage_error(document, problems)
    return settings


def _remaining_problems(document: Document, settings: Settings, fault_of: FaultOf) -> Iterator[Problem]:
    """What the schema cannot see, because it looks at one value at a time."""
    yield from find_conflicts(settings)
    for index, route in enumerate(settings.routes):
        fault = fault_of(route)
        if fault:
            yield ("routes", index, "model"), fault
    only_admin_key = document.has(("auth", "admin_key")) and not document.has(("auth", "keys"))
    if only_admin_key and not settings.auth.enabled:
        yield ("auth",), "it holds no key, so the proxy would be open. Give one, or remove the section."


def _usage_error(document: Document, problems: list[Problem]) -> UsageError:
    lines = [document.problem(_origin(document, place), text) for place, text in problems]
    # A mistake in `defaults` is found again in every route. Report it once.
    return UsageError("\n".join(dict.fromkeys(lines)))


def _origin(document: Document, place: Place) -> Place:
    """Where a setting was written: a route may have inherited it from `defaults`."""
    match place:
        case ("routes", _, *setting) if setting and not document.has(place):
            inherited = ("defaults", *setting)
            if document.has(inherited):
                return inherited
    return place


def _with_defaults(data: Any) -> Any:
    """Anything of the wrong shape is passed on as it is, for the schema to report."""
    if not isinstance(data, dict):
        return data
    routes = data.get("routes")
    if routes is None:
        routes = [{"name": "*"}]
    if isinstance(routes, list):
        defaults = as_object(data.get("defaults"))
        routes = [_merge(defaults, route) for route in routes]
    return _without_nulls({**data, "routes": routes})


def _merge(default: Any, override: Any) -> Any:
    """Two sections merge key by key. Any other value replaces the default."""
    if not (isinstance(default, dict) and isinstance(override, dict)):
        return override
    merged = dict(default)
    for key, value in override.items():
        merged[key] = _merge(default.get(key), value)
    return merged


def _without_nulls(data: Any) -> Any:
    """A null setting takes its built-in default. A misspelt one is kept, so that it is reported."""
    if isinstance(data, list):
        return [_without_nulls(entry) for entry in data]
    if not isinstance(data, dict):
        return data
    kept: Object = {}
    for key, value in data.items():
        if value is None and key in _KNOWN_NAMES:
            continue
        if key == "litellm_params":  # a null in there is LiteLLM's to interpret
            kept[key] = value
        else:
            kept[key] = _without_nulls(value)
    return kept
