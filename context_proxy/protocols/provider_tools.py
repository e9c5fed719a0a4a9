"""The calls and results of the tools that a provider defines, such as its web search, as text.

To a message's ID they are opaque parts, which keep only their prose. That leaves out a tool's name, a URL, a result of
one word and a status. So each also gets a *report* for the summariser, recall and people. Every tool has fields of its
own, and new tools appear often, so a report lists whatever it finds:

    [mcp_call]
    name: get_weather
    arguments: {"city":"Oslo"}
    output: 4C
    status: completed

Stored passages are offsets into this text, so a change to it needs a new `LAYOUT_VERSION`.
"""

from collections.abc import Iterator
from typing import Any

from context_proxy.history.message import Kind, Part, read_handle
from context_proxy.protocols.parts import MEDIA_NAMES, is_blob
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_text

# Clients reorder fields, so the order is fixed. Some drop `status`, which is last so that no other text moves.
_FIRST = ("type", "name", "title", "server_label", "server_name", "action", "arguments", "input", "code", "queries")
_RANKS = {**{name: place - len(_FIRST) for place, name in enumerate(_FIRST)}, "status": 1}
_FOR_THE_PROVIDER = ("encrypted_", "cache_control", "caller", "fingerprint")  # the starts of fields' names
_CHARS_PER_TOKEN = 3


def with_report(part: Part) -> Part:
    if part.source is None or part.sealed:
        return part
    # The data of media may have given way to a handle, and the text must be the same either way.
    return part._replace(report=_report(part.source, keeps_json=part.name not in MEDIA_NAMES))


def rest_of_call(call: Object) -> Part:
    """For a call whose arguments are in none of the usual fields. It is blank to the normal form."""
    report = _report({**call, "type": None, "name": None}, keeps_json=True)
    return Part(Kind.TEXT, report=report, estimate=len(report) // _CHARS_PER_TOKEN)


def _report(item: Object, *, keeps_json: bool) -> str:
    lines = [f"[{item['type']}]"] if as_text(item.get("type")) else []
    fields = {name: value for name, value in item.items() if name not in ("type", "id") and not name.endswith("_id")}
    name_before = None
    for name, text in _leaves("", fields):
        is_data = is_blob(text) and not (keeps_json and text.startswith(("{", "[")))
        if not (is_data or read_handle(text)):
            lines.append(text if name == name_before else f"{name}: {text}")
            name_before = name
    return "\n".join(lines)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        kind = as_text(value.get("type"))
        type_says_nothing = kind in value or kind.endswith("_result")  # as in {"type": "logs", "logs": ...}
        for key in sorted(value, key=lambda key: (_RANKS.get(key, 0), key)):
            if not (key.startswith(_FOR_THE_PROVIDER) or (key == "type" and type_says_nothing)):
                yield from _leaves(key, value[key])
    elif isinstance(value, list):
        for child in value:
            yield from _leaves(name, child)
    elif value is not None and value != "":
        yield name, value if isinstance(value, str) else jsonio.dumps(value).decode()
