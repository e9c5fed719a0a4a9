"""A YAML settings file as plain data, with the line of every value.

PyYAML decodes the bytes and parses them into a tree of nodes. This module walks that tree itself, where `safe_load`
would be shorter, for three reasons. A node knows its line. A duplicate key can be refused, where `safe_load` keeps the
last one. And scalars can stay text, so that the schema decides what `no`, `4.10` or `0123` mean, and YAML 1.1 does not.

No error quotes a line of the file, because the line may hold a key.
"""

import re
from collections.abc import Mapping
from typing import Any

import yaml
from yaml.reader import ReaderError

from context_proxy.errors import UsageError
from context_proxy.settings.document import Document, Place

_MAX_VALUES = 100_000  # a few lines of nested aliases can expand to billions
# PyYAML names an unknown alias or tag handle, which may be an unquoted key that starts with * or !.
_QUOTED_WORD = re.compile(r" '[\w!-]{2,}'")
# YAML takes these for part of the value, so without a check a route would quietly be named “chat”.
_IN_CURLY_QUOTES = re.compile(r"[“‘„].*[”’“]", re.DOTALL)


class YamlDocument(Document):
    def __init__(self, name: str, raw: bytes, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._name = name
        self._lines: dict[Place, int] = {}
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

    def problem(self, place: Place, text: str) -> str:
        return f"{self._name}:{self._line_of(place)}: {super().problem(place, text)}"

    def _line_of(self, place: Place) -> int:
        """A setting that is missing has no line, so it gets that of the section around it."""
        while place:
            if place in self._lines:
                return self._lines[place]
            place = place[:-1]
        return 1

    def _value(self, node: yaml.Node, place: Place) -> Any:
        self._places.add(place)
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._places) > _MAX_VALUES:
            raise UsageError(f"{self._name}: its aliases expand to over {_MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, (*place, index)) for index, child in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        return self._scalar(node, place)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        # Flattening a `<<` merge changes the node, and may rightly repeat keys. An alias can bring the same node here
        # again, so look for duplicates only the first time.
        if node not in self._flattened:
            self._flattened.add(node)
            self._check_keys(node, place)
            self._loader.flatten_mapping(node)
        return {str(key.value): self._value(child, (*place, str(key.value))) for key, child in node.value}

    def _check_keys(self, node: yaml.MappingNode, place: Place) -> None:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            self._lines[*place, name] = line
            if name in seen:
                raise UsageError(self.problem((*place, name), f"duplicate key: it is also on line {seen[name]}."))
            seen[name] = line

    def _scalar(self, node: yaml.Node, place: Place) -> Any:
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
