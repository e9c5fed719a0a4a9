"""Environment variables in a setting: `${NAME}`, `${NAME:-default}`, and `$${NAME}` for the literal text."""

import re
from collections.abc import Mapping

_VARIABLE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
# How a shell and LiteLLM's own settings name a variable. Taken literally, either would be sent to a provider as a key.
_OTHER_SYNTAX = re.compile(r"\$[A-Z][A-Z0-9_]+|os\.environ/\w+")


class VariableError(Exception):
    """The message names the variable and the fix. The caller adds which setting it was."""


def expand(text: str, environment: Mapping[str, str]) -> str:
    if _OTHER_SYNTAX.fullmatch(text):
        name = text.removeprefix("$").removeprefix("os.environ/")
        raise VariableError(f'to read an environment variable, write "${{{name}}}".')
    return _VARIABLE.sub(lambda match: _value_of(match, environment), text)


def _value_of(match: re.Match[str], environment: Mapping[str, str]) -> str:
    if match["escape"]:
        return match.group().removeprefix("$")
    name = match["name"]
    value = environment.get(name) or match["default"]
    if value is None:
        state = "empty" if name in environment else "not set"
        raise VariableError(
            f"the environment variable {name} is {state}. Set it, or give a default: ${{{name}:-value}}."
        )
    return value
