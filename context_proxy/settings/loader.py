"""Loads the settings from a file or from a Python mapping.

Either source is first read into a `Document`, which expands environment variables. From there the steps are the same:
`defaults` is merged into every route, nulls are dropped so that the built-in defaults apply, the schema validates each
value, and the result is checked for conflicts. The problems found are raised together, in one UsageError.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from yaml.reader import ReaderError

from context_proxy.errors import UsageError
from context_proxy.settings import schema
from context_proxy.settings.schema import Auth, Route, Settings, setting_paths
from context_proxy.text.jsonio import Object, as_object

DEFAULT_FILE = Path("proxy.yaml")
_KNOWN_NAMES = {path[-1] for path in setting_paths()}
_MAX_VALUES = 100_000  # a few lines of nested aliases can expand to billions
_MISSPELLING_RATIO = 0.75  # difflib's similarity of "chta" to "chat"

_VARIABLE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
# How a shell and LiteLLM's own settings name a variable. Taken literally, either would be sent to a provider as a key.
_OTHER_SYNTAX = re.compile(r"\$[A-Z][A-Z0-9_]+|os\.environ/\w+")

# YAML reads `{api_key:secret}` as one long name. An error shows such a name only as far as the separator.
_VALUE_IN_NAME = re.compile(r"(?<=\w)([:=\s]).+", re.DOTALL)
# PyYAML names an unknown alias or tag handle, which may be an unquoted key that starts with * or !.
_QUOTED_WORD = re.compile(r" '[\w!-]{2,}'")
# YAML takes these for part of the value, so without a check a route would quietly be named “chat”.
_IN_CURLY_QUOTES = re.compile(r"[“‘„].*[”’“]", re.DOTALL)

# What other tools call a setting, and what it is called here.
_OTHER_NAMES = {
    "base_url": "api_base",
    "model_list": "routes",
    "model_name": "name",
    "window": "context_window",
    "context_length": "context_window",
    "database": "store",
}
# By pydantic's error type, where its own message speaks of Python classes.
_MESSAGES = {
    "model_type": "it must be a mapping of `key: value` lines",
    "dict_type": "it must be a mapping of `key: value` lines",
    "tuple_type": "it must be a list, with `- ` before each entry",
    "missing": "it is required",
}

# The keys and list indexes that lead to a value, like ("routes", 0, "name").
_Place = tuple[str | int, ...]
_Problem = tuple[_Place, str]
# Says what keeps a route from reaching a provider, if anything does. The settings package knows no providers itself.
_FaultOf = Callable[[Route], str | None]


# The settings as they were written


class Document:
    """Settings as someone wrote them, before validation: plain data, and a way to point at any value in it.

    A subclass reads one kind of source into `data`, and notes in `_places` every value that it finds.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.data: Any = None
        self._environment = environment
        self._places: set[_Place] = set()

    def has(self, place: _Place) -> bool:
        """Whether the source mentions this place, even if only as null."""
        return place in self._places

    def problem(self, place: _Place, text: str) -> str:
        """One line of an error message, like `routes[0].name: it is required.`"""
        if not place:
            return text
        return f"{_dotted(place)}: {text}"

    def _expand(self, text: str, place: _Place) -> str:
        """Reads `${NAME}` and `${NAME:-default}` from the environment. `$${NAME}` is the literal text."""
        if _OTHER_SYNTAX.fullmatch(text):
            name = text.removeprefix("$").removeprefix("os.environ/")
            raise UsageError(self.problem(place, f'to read an environment variable, write "${{{name}}}".'))
        return _VARIABLE.sub(lambda match: self._variable(match, place), text)

    def _variable(self, match: re.Match[str], place: _Place) -> str:
        if match["escape"]:
            return match.group().removeprefix("$")
        name = match["name"]
        value = self._environment.get(name) or match["default"]
        if value is None:
            state = "empty" if name in self._environment else "not set"
            fix = f"Set it, or give a default: ${{{name}:-value}}."
            raise UsageError(self.problem(place, f"the environment variable {name} is {state}. {fix}"))
        return value


class _MappingDocument(Document):
    """Settings given as Python data. Every container is copied, so the caller's own are never changed."""

    def __init__(self, data: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        try:
            self.data = self._copy(data, place=())
        except RecursionError:
            raise UsageError("The settings are nested too deeply, or contain themselves.") from None

    def _copy(self, value: Any, place: _Place) -> Any:
        self._places.add(place)
        if isinstance(value, Mapping):
            return {key: self._copy(child, (*place, str(key))) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return [self._copy(child, (*place, index)) for index, child in enumerate(value)]
        if isinstance(value, str):
            return self._expand(value, place)
        return value


class YamlDocument(Document):
    """A settings file, with the line of every value. No error quotes a line, because the line may hold a key.

    PyYAML decodes the bytes and parses them into a tree of nodes. This class walks that tree itself, where `safe_load`
    would be shorter, for three reasons. A node knows its line. A duplicate key can be refused, where `safe_load` keeps
    the last one. And scalars can stay text, so that the schema decides what `no`, `4.10` or `0123` mean, and YAML 1.1
    does not.
    """

    def __init__(self, name: str, raw: bytes, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._name = name
        self._lines: dict[_Place, int] = {}
        self._flattened: set[yaml.MappingNode] = set()
        try:
            self._loader = yaml.SafeLoader(raw)
            root = self._loader.get_single_node()
            if root is not None:
                self.data = self._value(root, place=())
        except ReaderError as error:
            raise UsageError(self._encoding_problem(error, raw)) from None
        except yaml.MarkedYAMLError as error:
            raise UsageError(self._syntax_problem(error)) from None
        except RecursionError:
            raise UsageError(f"{name}: it is nested too deeply, or an alias refers to itself.") from None

    def problem(self, place: _Place, text: str) -> str:
        return f"{self._name}:{self._line_of(place)}: {super().problem(place, text)}"

    def _line_of(self, place: _Place) -> int:
        """A setting that is missing has no line, so it gets that of the section around it."""
        while place:
            if place in self._lines:
                return self._lines[place]
            place = place[:-1]
        return 1

    def _value(self, node: yaml.Node, place: _Place) -> Any:
        self._places.add(place)
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._places) > _MAX_VALUES:
            raise UsageError(f"{self._name}: its aliases expand to over {_MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, (*place, index)) for index, child in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        return self._scalar(node, place)

    def _mapping(self, node: yaml.MappingNode, place: _Place) -> dict[str, Any]:
        # Flattening a `<<` merge changes the node, and may rightly repeat keys. An alias can bring the same node here
        # again, so look for duplicates only the first time.
        if node not in self._flattened:
            self._flattened.add(node)
            self._check_keys(node, place)
            self._loader.flatten_mapping(node)
        return {str(key.value): self._value(child, (*place, str(key.value))) for key, child in node.value}

    def _check_keys(self, node: yaml.MappingNode, place: _Place) -> None:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            self._lines[*place, name] = line
            if name in seen:
                raise UsageError(self.problem((*place, name), f"duplicate key: it is also on line {seen[name]}."))
            seen[name] = line

    def _scalar(self, node: yaml.Node, place: _Place) -> Any:
        if not node.tag.startswith("tag:yaml.org"):
            problem = "YAML tags are not supported. Write a variable as ${NAME}, and quote text that starts with !."
            raise UsageError(self.problem(place, problem))
        if node.tag.endswith(":null"):
            return None
        if "litellm_params" in place and node.tag.endswith((":int", ":float", ":bool")):
            # These go to LiteLLM as they are, with no schema to give them a type.
            return self._loader.construct_object(node)
        if _IN_CURLY_QUOTES.fullmatch(node.value):
            raise UsageError(self.problem(place, "it is in curly quotes. Use straight ones."))
        return self._expand(node.value, place)

    def _encoding_problem(self, error: ReaderError, raw: bytes) -> str:
        if error.encoding == "unicode":  # PyYAML's sign that the bytes were decoded, and one character is forbidden
            return (
                f"{self._name}: character {error.position + 1} is U+{error.character:04X}, which YAML does not allow. "
                "Save the file as plain text in UTF-8."
            )
        line = raw[: error.position].decode(error.encoding).count("\n") + 1
        return f"{self._name}:{line}: the file's encoding is not {error.encoding.upper()}. Save it as UTF-8."

    def _syntax_problem(self, error: yaml.MarkedYAMLError) -> str:
        where = self._name
        if error.problem_mark:
            where += f":{error.problem_mark.line + 1}"
        cause = str(error.problem)
        if error.context and error.context_mark:
            cause = f"{error.context} on line {error.context_mark.line + 1}, {cause}"
        return f"{where}: not valid YAML ({_QUOTED_WORD.sub('', cause)})."


def _dotted(place: _Place) -> str:
    path = ""
    for step in place:
        if isinstance(step, int):
            path += f"[{step}]"
        else:
            path += "." + _VALUE_IN_NAME.sub(r"\1...", step)
    return path.lstrip(".")


# Loading


def load(path: Path | None, environment: Mapping[str, str], fault_of: _FaultOf) -> Settings:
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


def load_mapping(data: Mapping[str, Any], environment: Mapping[str, str], fault_of: _FaultOf) -> Settings:
    """`data` has the same shape as the file, and is left unchanged."""
    return _validate(_MappingDocument(data, environment), fault_of)


def _validate(document: Document, fault_of: _FaultOf) -> Settings:
    data = document.data
    if data is None:  # an empty file
        data = {}
    try:
        settings = Settings.model_validate(_with_defaults(data))
    except ValidationError as error:
        raise _usage_error(document, _explain(error)) from None
    problems = list(_conflicts(document, settings, fault_of))
    if problems:
        raise _usage_error(document, problems)
    return settings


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


# Errors, in words for the person who wrote the settings


def _usage_error(document: Document, problems: list[_Problem]) -> UsageError:
    lines = [document.problem(_origin(document, place), text) for place, text in problems]
    # A mistake in `defaults` is found again in every route. Report it once.
    return UsageError("\n".join(dict.fromkeys(lines)))


def _origin(document: Document, place: _Place) -> _Place:
    """Where a setting was written: a route may have inherited it from `defaults`."""
    match place:
        case ("routes", _, *setting) if setting and not document.has(place):
            inherited = ("defaults", *setting)
            if document.has(inherited):
                return inherited
    return place


def _explain(error: ValidationError) -> list[_Problem]:
    problems = []
    for detail in error.errors():
        if detail["type"] == "too_short" and detail["input"]:
            continue  # pydantic also calls a list too short when all of its entries are wrong
        if detail["type"] == "extra_forbidden":
            problems.append((detail["loc"], _unknown_setting(detail["loc"])))
        else:
            problems.append((detail["loc"], _wrong_value(detail)))
    return problems


def _wrong_value(detail: ErrorDetails) -> str:
    text = _MESSAGES.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
    return text.replace("Input should", "it must").replace("String should", "it must") + "."


def _unknown_setting(place: _Place) -> str:
    """The name may belong in another section, or be a misspelling. Failing both, list the names that would do."""
    *section, name = (step for step in place if isinstance(step, str))
    if section[:1] == ["defaults"]:
        section[0] = "routes"

    elsewhere = [".".join(path) for path in setting_paths() if path[-1] == name and path[0] != "defaults"]
    if elsewhere:
        return f"unknown setting here. It belongs at {' or '.join(elsewhere)}: check the indentation."

    siblings = [path[-1] for path in setting_paths() if list(path[:-1]) == section]
    close = get_close_matches(_OTHER_NAMES.get(name, name).lower(), siblings, n=1)
    if close:
        return f"unknown setting. Did you mean '{close[0]}'?"
    return f"unknown setting. The settings here are: {', '.join(siblings)}."


# Settings that are each valid alone, but do not work together


def _conflicts(document: Document, settings: Settings, fault_of: _FaultOf) -> Iterator[_Problem]:
    """What the schema cannot see, because it looks at one value at a time."""
    for index in range(len(settings.routes)):
        for place, text in _route_conflicts(settings.routes, index):
            yield ("routes", index, *place), text
    if settings.passthrough and not _is_served(settings.routes, settings.passthrough):
        yield ("passthrough",), _no_such_route(settings.routes, settings.passthrough)
    yield from _repeated_keys(settings.auth)
    for index, route in enumerate(settings.routes):
        fault = fault_of(route)
        if fault:
            yield ("routes", index, "model"), fault
    only_admin_key = document.has(("auth", "admin_key")) and not document.has(("auth", "keys"))
    if only_admin_key and not settings.auth.enabled:
        yield ("auth",), "it holds no key, so the proxy would be open. Give one, or remove the section."


def _route_conflicts(routes: Sequence[Route], index: int) -> Iterator[_Problem]:
    route = routes[index]
    names = [other.name for other in routes]
    if route.name in names[:index]:
        yield ("name",), f"another route is already named '{route.name}'."
    if route.transport == "direct" and route.litellm_params:
        yield ("litellm_params",), "the direct transport would ignore these. Remove one of the two."
    if route.forward_key and route.api_key:
        yield ("forward_key",), "the caller's key would replace api_key. Remove one of the two."
    if not schema.has_summariser(route) and route.summary.route in names:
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


def _references(route: Route) -> Iterator[tuple[_Place, str]]:
    """Each place where this route names another."""
    for name in route.fallbacks:
        yield ("fallbacks",), name
    if route.summary.route and schema.has_summariser(route):
        yield ("summary", "route"), route.summary.route
    for setting in ("embedding_route", "notes_route", "query_route"):
        if getattr(route.recall, setting):
            yield ("recall", setting), getattr(route.recall, setting)


def _is_served(routes: Sequence[Route], name: str) -> bool:
    found = schema.match(routes, name)
    if found is None:
        return False
    if found.name != "*":
        return True
    # The catch-all route matches anything, so it would hide a misspelling of another route's name.
    exact_names = [route.name for route in routes if not route.is_glob]
    return not get_close_matches(name, exact_names, n=1, cutoff=_MISSPELLING_RATIO)


def _repeated_keys(auth: Auth) -> Iterator[_Problem]:
    seen = {auth.admin_key}
    for index, caller in enumerate(auth.keys):
        if caller.key in seen:
            yield ("auth", "keys", index, "key"), "this key is already in use. Each key must be different."
        seen.add(caller.key)
