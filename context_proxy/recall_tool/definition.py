"""The recall tool as the model is told of it, and reading the arguments of a call.

Its definition stands near the start of a prompt, so any change to it empties the provider's cache. Of a call's
arguments, whatever has one plain meaning is accepted.
"""

import re
from functools import cache
from typing import Any, NamedTuple

from context_proxy.history.conversation import address, index_of
from context_proxy.history.exchange import TOOL_NAME, Ref
from context_proxy.history.message import CountTokens, tool_tokens
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.hidden_tool import Tool
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

DESCRIPTION = (
    "Fetch, word for word, earlier parts of this conversation that were summarised or shortened: messages, tool calls "
    "and tool results. Give either query or ref."
)
DESCRIPTION_WITH_MEMORY = (
    "Fetch, word for word, what was said in this user's other conversations, and earlier parts of this one that were "
    "summarised or shortened: messages, tool calls and tool results. Give either query or ref."
)
PARAMETERS: Object = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "Words to search for, or exact text such as a line of code."},
        "ref": {"type": "string", "description": "A message to read, as a stub or an earlier result names it."},
        "offset": {"type": "integer", "description": "For the next page, as the last result gives it."},
    },
}

# Characters. Both are round figures, far above any line or block that is worth searching for.
_LONGEST_QUERY = 20_000
_LONGEST_ARGUMENTS = 150_000

_REF = re.compile(r"#?(?:c([1-9][0-9]{0,10})m|m?)([0-9]{1,9})(?:\.([0-9]{1,4}))?", re.IGNORECASE)
_OFFSET = re.compile(r"[0-9]{1,12}")
_USAGE = f'Call {TOOL_NAME} with a JSON object, such as {{"query": "some words"}} or {{"ref": "m12"}}.'


@cache
def recall_tool(protocol: str, count: CountTokens, with_memory: bool) -> tuple[Object, int]:
    """Its definition, and the tokens of that."""
    description = DESCRIPTION_WITH_MEMORY if with_memory else DESCRIPTION
    definition = ADAPTERS[protocol].hidden_tools().definition(Tool(TOOL_NAME, description, PARAMETERS))
    return definition, tool_tokens(definition, count)


class BadArgumentsError(ValueError):
    """Its text is for the model. It never repeats what the model wrote, so it is always short."""


class Arguments(NamedTuple):
    query: str  # empty only if there is a ref
    ref: Ref | None
    offset: int  # hits to pass over if there is a query, and otherwise characters


def read_arguments(text: str, path_length: int) -> Arguments:
    if len(text) > _LONGEST_ARGUMENTS:
        raise BadArgumentsError("The arguments are too long. Search for one distinctive line.")
    try:
        fields = jsonio.loads(jsonio.encode_text(text))
    except ValueError:
        raise BadArgumentsError(f"The arguments are not valid JSON. {_USAGE}") from None
    if not isinstance(fields, dict):
        raise BadArgumentsError(f"The arguments are not an object. {_USAGE}")

    query = _read_query(fields.get("query"))
    ref = _read_ref(fields.get("ref"), path_length)
    if not query and ref is None:
        raise BadArgumentsError(f"A query or a ref is needed. {_USAGE}")
    return Arguments(query, ref, _read_offset(fields.get("offset")))


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _read_query(value: Any) -> str:
    if _is_unset(value):
        return ""
    if type(value) not in (str, int):
        raise BadArgumentsError("The query must be a string: some words, or exact text.")
    query = str(value)
    if len(query) > _LONGEST_QUERY:
        raise BadArgumentsError("The query is too long. Search for one distinctive line.")
    return query


def _read_ref(value: Any, path_length: int) -> Ref | None:
    if _is_unset(value):
        return None
    match = _REF.fullmatch(str(value).strip()) if type(value) in (str, int) else None
    if match is None:
        raise BadArgumentsError('A ref looks like "m12" or "m12.3". Copy one from a stub or a result, or give a query.')
    uid, message, result = match.groups()
    if uid and index_of(int(message) - 1) == int(message) - 1:  # whether there is such a message is seen later
        return Ref(address(int(uid), int(message) - 1), int(result) if result else None)
    if uid or not 1 <= int(message) <= path_length:
        raise BadArgumentsError(f"There is no such message. Give a ref from m1 to m{path_length}, or a query.")
    return Ref(int(message) - 1, int(result) if result else None)


def _read_offset(value: Any) -> int:
    if _is_unset(value):
        return 0
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int) or not _OFFSET.fullmatch(str(value).strip()):
        raise BadArgumentsError("The offset must be a whole number from 0 up. Copy it from a result, or leave it out.")
    return int(str(value).strip())
