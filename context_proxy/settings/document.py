"""Settings as someone wrote them, before validation: plain data, and a way to point at any value in it."""

import re
from collections.abc import Mapping
from typing import Any

from context_proxy.errors import UsageError
from context_proxy.settings import variables

# The keys and list indexes that lead to a value, like ("routes", 0, "name").
Place = tuple[str | int, ...]

# YAML reads `{api_key:secret}` as one long name. An error shows such a name only as far as the separator.
_VALUE_IN_NAME = re.compile(r"(?<=\w)([:=\s]).+", re.DOTALL)


class Document:
    """A subclass reads one kind of source into `data`, and notes in `_places` every value that it finds."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.data: Any = None
        self._environment = environment
        self._places: set[Place] = set()

    def has(self, place: Place) -> bool:
        """Whether the source mentions this place, even if only as null."""
        return place in self._places

    def problem(self, place: Place, text: str) -> str:
        """One line of an error message, like `routes[0].name: it is required.`"""
        if not place:
            return text
        return f"{_dotted(place)}: {text}"

    def _expand(self, text: str, place: Place) -> str:
        try:
            return variables.expand(text, self._environment)
        except variables.VariableError as error:
            raise UsageError(self.problem(place, str(error))) from None


class MappingDocument(Document):
    """Settings given as Python data. Every container is copied, so the caller's own are never changed."""

    def __init__(self, data: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        try:
            self.data = self._copy(data, place=())
        except RecursionError:
            raise UsageError("The settings are nested too deeply, or contain themselves.") from None

    def _copy(self, value: Any, place: Place) -> Any:
        self._places.add(place)
        if isinstance(value, Mapping):
            return {key: self._copy(child, (*place, str(key))) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return [self._copy(child, (*place, index)) for index, child in enumerate(value)]
        if isinstance(value, str):
            return self._expand(value, place)
        return value


def _dotted(place: Place) -> str:
    path = ""
    for step in place:
        if isinstance(step, int):
            path += f"[{step}]"
        else:
            path += "." + _VALUE_IN_NAME.sub(r"\1...", step)
    return path.lstrip(".")
