"""How the mock provider reads a request. It shares no code with the proxy but the vocabulary."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from context_proxy.providers import catalog

Object = dict[str, Any]
count = lru_cache(50_000)(catalog.count)


@dataclass
class Line:
    """One message, whatever the protocol."""

    role: str
    text: str = ""
    calls: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    arguments: str = ""
    images: int = 0

    @property
    def tokens(self) -> int:
        return self.tokens_by(count)

    def tokens_by(self, count: Callable[[str], int]) -> int:
        return 4 + count(self.text) + count(self.arguments) + 8 * len(self.calls + self.results) + 765 * self.images


def lines_of(protocol: str, body: Object) -> list[Line]:
    system = body.get("system") or body.get("instructions")
    lines = [_line("system", system)] if system else []
    items = body.get("input", []) if protocol == "responses" else body["messages"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if item.get("type") == "configuration_update":
            continue
        line = _item(item)
        if protocol == "responses" and lines and line.role == lines[-1].role == "assistant":
            lines[-1].text += line.text
            lines[-1].calls += line.calls
            lines[-1].arguments += line.arguments
        else:
            lines.append(line)
    return lines


def tokens_of(lines: list[Line], body: Object, count: Callable[[str], int] = count) -> int:
    tools = count(json.dumps(body["tools"], separators=(",", ":"))) if body.get("tools") else 0
    return 3 + tools + sum(line.tokens_by(count) for line in lines)


def broken_pairs(lines: list[Line]) -> set[str]:
    """The IDs of calls that are not followed by their results, and of results that follow no such call."""
    broken: set[str] = set()
    waiting: set[str] = set()
    for line in lines:
        broken |= set(line.results) - waiting
        waiting -= set(line.results)
        if not line.results:
            broken |= waiting
            waiting = set(line.calls)
    return broken | waiting


def _item(item: Object) -> Line:
    kind = item.get("type", "")
    if kind == "tool_search_call":
        return Line("assistant", calls=[item["call_id"]], arguments=json.dumps(item["arguments"]))
    if kind == "tool_search_output":
        return Line("tool", json.dumps(item["tools"], separators=(",", ":")), results=[item["call_id"]])
    if kind == "additional_tools":
        return Line("system", json.dumps(item["tools"], separators=(",", ":")))
    if kind.endswith("_call") and "call_id" in item:  # a tool that the provider runs has none
        return Line("assistant", calls=[item["call_id"]], arguments=item.get("arguments") or item.get("input", ""))
    if kind.endswith("_call_output"):
        return Line("tool", _line("tool", item["output"]).text, results=[item["call_id"]])
    line = _line(item.get("role", "assistant").replace("developer", "system"), item.get("content"))
    line.results += [item["tool_call_id"]] if "tool_call_id" in item else []
    for call in item.get("tool_calls") or []:
        line.calls.append(call["id"])
        line.arguments += call["function"]["arguments"]
    return line


def _line(role: str, content: Any) -> Line:
    line = Line(role, content if isinstance(content, str) else "")
    for part in content if isinstance(content, list) else []:
        if part["type"] == "tool_use":
            line.calls.append(part["id"])
            line.arguments += json.dumps(part["input"])
        elif part["type"] == "tool_result":
            line.role = "tool"
            line.results.append(part["tool_use_id"])
            line.text += _line(role, part.get("content")).text
        else:
            line.text += part.get("text", "")
            line.images += "image" in part["type"]
    return line
