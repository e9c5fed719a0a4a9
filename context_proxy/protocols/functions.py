"""The functions among a request's `tools`, in any protocol: reading them, leaving some out, and checking a call.

A *function* is a tool that the client runs, with a name and a JSON schema. Responses may group them in namespaces. Any
other tool, such as one of the provider's own, is passed over here, and so is never left out.
"""

from collections.abc import Container, Iterator
from itertools import count
from typing import Any, NamedTuple

from context_proxy.protocols.parts import parse_arguments
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_MOST_REFERENCES = 1000  # followed in one check, since a few that nest can stand for billions


class Function(NamedTuple):
    name: str
    description: str
    schema: Any
    definition: Object  # as it stands in the request
    namespace: str = ""


def functions_in(tools: Any, namespace: str = "") -> Iterator[Function]:
    for tool in as_objects(tools):
        if tool.get("type") == "namespace":
            yield from functions_in(tool.get("tools"), as_text(tool.get("name")))
        elif name := _function_name(tool):
            fields = as_object(tool.get("function")) or tool
            schema = fields.get("parameters", fields.get("input_schema"))
            yield Function(name, as_text(fields.get("description")), schema, tool, namespace)


def with_only(names: Container[str], tools: Any) -> list[Object]:
    """The tools without the functions of any other name."""
    kept = []
    for tool in as_objects(tools):
        if tool.get("type") != "namespace":
            kept += [tool] if (name := _function_name(tool)) in names or not name else []
        elif inner := with_only(names, tool.get("tools")):
            kept.append({**tool, "tools": inner})
    return kept


def _function_name(tool: Object) -> str:
    """Anthropic calls a function `custom`, which at OpenAI is a tool that takes free text."""
    if tool.get("type") == "function" or "input_schema" in tool:
        name = (as_object(tool.get("function")) or tool).get("name")
        return name if isinstance(name, str) else ""
    return ""


def defers_any(tools: Any) -> bool:
    """Whether the client has its tools loaded on demand itself."""
    return any(
        tool.get("defer_loading")
        or as_text(tool.get("type")).startswith("tool_search")
        or defers_any(tool.get("tools"))
        for tool in as_objects(tools)
    )


def named_in(tool_choice: Any) -> list[str]:
    """The function that it forces, or those that it allows."""
    choice = as_object(tool_choice)
    allowed = as_objects(as_object(choice.get("allowed_tools", choice)).get("tools"))
    return [name for one in (choice, *allowed) if (name := as_text(as_object(one.get("function", one)).get("name")))]


def problem_with(arguments: Any, schema: Any) -> str | None:
    """Why a call's arguments, as JSON text or parsed, may not fit a schema. None if they do.

    The schema is the client's, so nothing that it refers to is fetched, and its regular expressions are not run.
    """
    # They take a tenth of a second to import, and most proxies never check a call.
    from jsonschema import Draft7Validator, ValidationError, validators
    from referencing import Registry

    if schema is False:
        return "it was not loaded"
    try:
        parsed = parse_arguments(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except ValueError:
        return "they are not valid JSON"
    followed = count()

    def reference(*given: Any) -> Any:
        if next(followed) > _MOST_REFERENCES:
            raise RecursionError
        return Draft7Validator.VALIDATORS["$ref"](*given)

    def others(validator: Any, allowed: Any, instance: Any, holder: Any) -> Any:
        check = Draft7Validator.VALIDATORS["additionalProperties"]
        return None if "patternProperties" in holder else check(validator, allowed, instance, holder)

    keywords = {"$ref": reference, "additionalProperties": others, "pattern": None, "patternProperties": None}
    checker = validators.extend(Draft7Validator, keywords)  # type: ignore[no-untyped-call]
    try:
        checker(_without_dialect(schema) or {}, registry=Registry()).validate(parsed)
    except ValidationError as error:
        return f"at {error.json_path}, {error.message}"
    except Exception:  # noqa: BLE001 - the library raises errors of any kind for a schema that is not valid
        return "they could not be checked"
    return None


def _without_dialect(schema: Any) -> Any:
    """Wherever the library meets one, it goes back to that dialect's own keywords."""
    if isinstance(schema, dict):
        return {key: _without_dialect(value) for key, value in schema.items() if key != "$schema"}
    return list(map(_without_dialect, schema)) if isinstance(schema, list) else schema
