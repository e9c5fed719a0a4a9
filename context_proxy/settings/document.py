"""A YAML file as plain data, with the line of every value."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from context_proxy.errors import UsageError
from context_proxy.text.files import decode

Place = tuple[str | int, ...]
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_BARE_VARIABLE = re.compile(r"\$[A-Z][A-Z0-9_]+|os\.environ/\w+")
_ODD_SPACE = re.compile(r"^[ -]*(\w+:)?\xa0", re.MULTILINE)
_MOST_VALUES = 100_000


class Document:
    """Scalars stay text, so that the schema decides what `no`, `4.10` or `0123` mean, and YAML 1.1 does not."""

    def __init__(self, name: str, raw: bytes, environment: Mapping[str, str]) -> None:
        self.name, self._environment = name, environment
        self._lines: dict[Place, int] = {}
        self._checked: set[int] = set()
        text = decode(raw, name)
        if odd := _ODD_SPACE.search(text):
            line = text.count("\n", 0, odd.start()) + 1
            raise UsageError(f"{name}:{line}: the line holds a no-break space. Use plain spaces.")
        try:
            self._loader = yaml.SafeLoader(text)
            root = self._loader.get_single_node()
            self.data = None if root is None else self._value(root, ())
        except yaml.YAMLError as error:
            raise UsageError(self._syntax_problem(error, text)) from None
        except RecursionError:
            raise UsageError(f"{name}: it is nested too deeply, or an alias refers to itself.") from None

    def problem(self, place: Place, text: str) -> str:
        line = next((self._lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self._lines), 1)
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
        return f"{self.name}:{line}: {path + ': ' if path else ''}{text}"

    def has(self, place: Place) -> bool:
        return place in self._lines

    def _value(self, node: yaml.Node, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._lines) > _MOST_VALUES:
            raise UsageError(f"{self.name}: its aliases expand to over {_MOST_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, (*place, index)) for index, child in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if not node.tag.startswith("tag:yaml.org"):
            raise UsageError(
                self.problem(place, f"the tag {node.tag} is not supported. Write a variable as ${{NAME}}.")
            )
        if node.tag.endswith(":null"):
            return None
        if "litellm_params" in place and node.tag.endswith((":int", ":float", ":bool")):
            return self._loader.construct_object(node)
        return self._expand(node.value, place)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        if id(node) not in self._checked:
            self._checked.add(id(node))
            seen: dict[str, int] = {}
            for key, _ in node.value:
                name = str(key.value)
                self._lines[*place, name] = key.start_mark.line + 1
                if name in seen:
                    raise UsageError(self.problem((*place, name), f"duplicate key: it is also on line {seen[name]}."))
                seen[name] = key.start_mark.line + 1
            self._loader.flatten_mapping(node)
        return {str(key.value): self._value(child, (*place, str(key.value))) for key, child in node.value}

    def _expand(self, text: str, place: Place) -> str:
        def lookup(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match.group()[1:]
            if (value := self._environment.get(name) or default) is None:
                state = "empty" if name in self._environment else "not set"
                fix = f"Set it, or give a default: ${{{name}:-value}}"
                raise UsageError(self.problem(place, f"the environment variable {name} is {state}. {fix}."))
            return value

        if _BARE_VARIABLE.fullmatch(text):
            name = text.removeprefix("$").removeprefix("os.environ/")
            raise UsageError(self.problem(place, f'to read an environment variable, write "${{{name}}}".'))
        if text[:1] in ("“", "‘", "„") and text[-1:] in ("”", "’", "“"):
            raise UsageError(self.problem(place, "it is in curly quotes. Use straight ones."))
        return _VARIABLE.sub(lookup, text)

    def _syntax_problem(self, error: yaml.YAMLError, text: str) -> str:
        """The line itself is not quoted, since it may hold a key."""
        if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
            line = text.count("\n", 0, getattr(error, "position", 0)) + 1
            return f"{self.name}:{line}: it holds a control character, which YAML does not allow."
        number = error.problem_mark.line
        line_text = "".join(text.splitlines()[number : number + 1])
        hints = {
            "\t": "YAML does not allow a tab here: use spaces",
            "*": 'put a value that starts with * in quotes, as in name: "*"',
            "${": 'put a variable in quotes, as in "${NAME}"',
        }
        hint = next((hint for sign, hint in hints.items() if sign in line_text), "check the indentation and quotes")
        return f"{self.name}:{number + 1}: not valid YAML ({error.problem}); {hint}."
