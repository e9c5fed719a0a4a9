"""What a provider may refuse a request for.

A check looks for one kind of fault and yields a description of each that it finds, such as a field's name. A `Rule`
joins a check to the words in which one provider reports it.
"""

import base64
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from testbed.profiles.formats import either, thought_signature
from testbed.prompts import Line, Object
from testbed.seen import Seen

Check = Callable[[Seen], Iterable[object]]
# Google documents these for calls that another model made.
_SIGNATURE_WAIVERS = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")


class Refusal(NamedTuple):
    message: str
    code: str | None = None
    status: int = 400


@dataclass(frozen=True)
class Rule:
    check: Check
    message: str  # {} stands for what the check found
    code: str | None = None
    status: int = 400
    protocol: str | None = None  # the only one that it holds for

    def broken_by(self, seen: Seen) -> Refusal | None:
        if self.protocol in (None, seen.protocol):
            for found in self.check(seen):
                return Refusal(self.message.replace("{}", str(found)), self.code, self.status)
        return None


def at(value: Any, path: str) -> Iterator[Any]:
    """The values at a dotted path, through any lists on the way."""
    if isinstance(value, list) and path:
        for each in value:
            yield from at(each, path)
    elif not path:
        yield value
    elif isinstance(value, dict):
        name, _, rest = path.partition(".")
        if value.get(name) is not None:
            yield from at(value[name], rest)


def objects_at(value: Any, path: str) -> Iterator[Object]:
    for found in at(value, path):
        yield from (each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict))


# Fields


def unknown_fields(known: str, path: str = "", **having: str) -> Check:
    """`having` narrows the objects at `path`, as in type="tool_use"."""
    names = set(known.split())
    return lambda seen: (
        name
        for fields in objects_at(seen.body, path)
        if all(fields.get(name) == value for name, value in having.items())
        for name in fields
        if name not in names
    )


def value_at(path: str, is_wrong: Callable[[Any], object] = lambda _: True) -> Check:
    return lambda seen: (value for value in at(seen.body, path) if is_wrong(value))


def missing(name: str) -> Check:
    return lambda seen: [name] if seen.body.get(name) is None else []


def other_than(name: str, value: object) -> Check:
    return lambda seen: [] if seen.body.get(name) is value else [name]


def without(path: str, needed: str) -> Check:
    return lambda seen: [] if any(at(seen.body, needed)) else at(seen.body, path)


def together(first: str, second: str) -> Check:
    return lambda seen: at(seen.body, first) if second in seen.body else []


def missing_header(name: str, *, if_body_has: str = "") -> Check:
    return lambda seen: [name] if name not in seen.headers and any(at(seen.body, if_body_has)) else []


def reply_limit_above(most: int) -> Check:
    return lambda seen: [seen.max_tokens] if seen.max_tokens > most else []


def schema_keywords(*unknown: str) -> Check:
    """Gemini's `parameters` takes a subset of JSON Schema."""

    def within(schema: Object) -> Iterator[str]:
        yield from (name for name in unknown if name in schema)
        children = (*schema.get("properties", {}).values(), *objects_at(schema, "items"), *schema.get("anyOf", []))
        for child in children:
            yield from within(child)

    paths = ("tools.function_declarations.parameters", "tools.functionDeclarations.parameters")
    return lambda seen: (name for path in paths for schema in at(seen.body, path) for name in within(schema))


def blank_text(path: str) -> Check:
    return value_at(path, lambda text: isinstance(text, str) and not text.strip())


def empty_message(seen: Seen) -> Iterator[int]:
    messages = seen.body["messages"]
    for index, message in enumerate(messages):
        if not message["content"] and (message["role"] == "user" or index < len(messages) - 1):
            yield index


def empty_assistant_message(seen: Seen) -> Iterator[int]:
    return (
        index for index, line in enumerate(seen.lines) if line.role == "assistant" and not (line.text or line.calls)
    )


def too_many_cache_marks(seen: Seen) -> list[int]:
    marks = len(re.findall(r'"(?:cache_control|cachePoint)": \{', json.dumps(seen.body)))
    return [marks] if marks > 4 else []


def thinking_fills_the_reply(seen: Seen) -> Iterator[int]:
    for path in ("thinking.budget_tokens", "additionalModelRequestFields.thinking.budget_tokens"):
        yield from (budget for budget in at(seen.body, path) if 0 < seen.max_tokens <= budget)


# Order


def _turns(seen: Seen) -> list[Line]:
    return [line for line in seen.lines if line.role != "system"]


def role_after(role: str, earlier: str) -> Check:
    return lambda seen: (role for a, b in pairwise(seen.lines) if (a.role, b.role) == (earlier, role))


def assistant_first(seen: Seen) -> list[str]:
    return [line.role for line in _turns(seen)[:1] if line.role == "assistant"]


def last_not_user_or_tool(seen: Seen) -> list[str]:
    last = seen.body["messages"][-1]
    return [] if last["role"] in ("user", "tool") or last.get("prefix") else [last["role"]]


def same_role_twice(seen: Seen) -> Iterator[str]:
    return (a["role"] for a, b in pairwise(seen.body["messages"]) if a["role"] == b["role"])


def late_system_message(seen: Seen) -> Iterator[int]:
    return (index for index, line in enumerate(seen.lines) if index and line.role == "system")


def no_instructions(seen: Seen) -> list[str]:
    return [] if seen.lines[0].role == "system" else ["instructions"]


def system_prompt_without(opening: str) -> Check:
    """One of its first two blocks must match the pattern whole."""

    def check(seen: Seen) -> list[str]:
        system = seen.body.get("system", "")
        texts = [system] if isinstance(system, str) else [block["text"] for block in system[:2]]
        return [] if any(re.fullmatch(opening, text) for text in texts) else ["system"]

    return check


def misplaced_system_message(seen: Seen) -> Iterator[int]:
    """Claude takes them only between a user's message and the reply to it."""
    roles = ["assistant", *(message["role"] for message in seen.body["messages"])]
    return (i for i, pair in enumerate(pairwise(roles)) if pair in (("assistant", "system"), ("system", "user")))


def no_user_message(seen: Seen) -> list[str]:
    return [] if any(line.role == "user" for line in seen.lines) else ["user"]


def reasoning_without_its_output(seen: Seen) -> Iterator[str]:
    for item, following in pairwise([*objects_at(seen.body, "input"), {"role": "user"}]):
        is_from_model = following.get("role", "assistant") == "assistant"
        if item.get("type") == "reasoning" and item.get("id") and not is_from_model:
            yield item["id"]


# Tool calls


def _pair_up(seen: Seen) -> tuple[list[str], list[str]]:
    """The calls that no result follows at once, and the results that follow no such call."""
    unanswered: list[str] = []
    uncalled: list[str] = []
    waiting: Counter[str] = Counter()
    for line in seen.lines:
        uncalled += Counter(line.results) - waiting
        waiting -= Counter(line.results)
        if not line.results:
            unanswered += waiting
            waiting = Counter(line.calls)
    return [*unanswered, *waiting], uncalled


def call_without_result(seen: Seen) -> list[str]:
    return _pair_up(seen)[0]


def result_without_call(seen: Seen) -> list[str]:
    return _pair_up(seen)[1]


def text_before_result(seen: Seen) -> Iterator[str]:
    for message in seen.body["messages"]:
        for block, following in pairwise(objects_at(message, "content")):
            if following["type"] == "tool_result" and block["type"] != "tool_result":
                yield following["tool_use_id"]


def call_id_unlike(pattern: str) -> Check:
    return lambda seen: (id_ for line in seen.lines for id_ in line.calls if not re.fullmatch(pattern, id_))


def reference_to_no_tool(seen: Seen) -> Iterator[str]:
    names = set(at(seen.body, "tools.name"))
    return (name for name in at(seen.body, "messages.content.content.tool_name") if name not in names)


def repeated_call_id(seen: Seen) -> Iterator[str]:
    return (id_ for id_, times in Counter(id_ for line in seen.lines for id_ in line.calls).items() if times > 1)


def call_not_after_user_or_result(seen: Seen) -> Iterator[str]:
    for earlier, line in pairwise([Line("assistant"), *_turns(seen)]):
        if line.calls and earlier.role == "assistant":
            yield line.calls[0]


def calls_without_tool_config(seen: Seen) -> list[str]:
    return [] if seen.body.get("toolConfig") else [id_ for line in seen.lines for id_ in line.calls]


# Reasoning


def forged_thinking(seen: Seen) -> Iterator[str]:
    blocks = [block for block in objects_at(seen.body, "messages.content") if block.get("type") == "thinking"]
    blocks += objects_at(seen.body, "messages.content.reasoningContent.reasoningText")
    blocks += objects_at(seen.body, "messages.reasoning_details")
    for block in blocks:
        text = block.get("thinking", block.get("text"))
        if block.get("signature") != f"signed:{text}":
            yield str(text)


def call_without_reasoning(seen: Seen) -> Iterator[int]:
    if "disabled" not in at(seen.body, "thinking.type"):
        for index, message in enumerate(seen.body["messages"]):
            blocks = set(at(message, "content.type"))
            has_reasoning = message.get("reasoning_content") is not None or "thinking" in blocks
            if (message.get("tool_calls") or "tool_use" in blocks) and not has_reasoning:
                yield index


def signatures_of_this_turn(seen: Seen) -> Iterator[tuple[Object, str | None]]:
    """The first call of each step since the user last spoke, with its signature. Gemini looks at no others."""
    turns = seen.body["contents"]
    spoken = [i for i, turn in enumerate(turns) if turn.get("role") != "model" and any(at(turn, "parts.text"))]
    for turn in turns[max(spoken, default=0) :]:
        calls = [part for part in turn["parts"] if either(part, "functionCall", "function_call")]
        for part in calls[:1]:
            signature = part.get("thoughtSignature") or part.get("thought_signature")
            yield either(part, "functionCall", "function_call"), signature


def unsigned_call(seen: Seen) -> Iterator[str]:
    return (call["name"] for call, signature in signatures_of_this_turn(seen) if not signature)


def forged_signature(seen: Seen) -> Iterator[str]:
    waivers = [form.decode() for waiver in _SIGNATURE_WAIVERS for form in (waiver, base64.b64encode(waiver))]
    for call, signature in signatures_of_this_turn(seen):
        if signature and signature not in (thought_signature(call.get("args", {})), *waivers):
            yield call["name"]
