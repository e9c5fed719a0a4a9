"""Rewrites pydantic's validation errors for the person who wrote the settings."""

from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from context_proxy.settings.document import Place
from context_proxy.settings.schema import setting_paths

Problem = tuple[Place, str]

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


def explain(error: ValidationError) -> list[Problem]:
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


def _unknown_setting(place: Place) -> str:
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
