"""Makes a valid sequence of messages from what a reader has picked out of a file.

Skipping rows leaves gaps that a provider would refuse: one role twice, a call with no result, a result with no call.
Readers give their turns with Anthropic's content blocks. Those are mended here, and written as Messages or as Chat.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from context_proxy.cli.saved.conversation import Skipped
from context_proxy.protocols.parts import THINKING_TYPES
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_text

LONE_CALLS = "tool calls with no result"
LONE_RESULTS = "tool results with no call"
EMPTY_MESSAGES = "empty messages"
OTHER_BRANCHES = "messages on branches that an edit, a retry or a rewind left behind"
SUMMARIES = "summaries of a compaction"
THINKING = "thoughts of the model"

_NO_OPENING = "[the start of this conversation was not saved]"
_ID_FIELDS = {"tool_use": "id", "tool_result": "tool_use_id"}
_NOT_IN_A_TOOL_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_TOOL_NAME = 64


class Turn(NamedTuple):
    role: str  # "user", which tool results have too, or "assistant"
    blocks: list[Object]
    time: float | None = None


def text_blocks(text: Any) -> list[Object]:
    """No block for a blank text, which Anthropic refuses."""
    return [{"type": "text", "text": text}] if as_text(text).strip() else []


def call_block(call_id: str, name: Any, arguments: Any) -> Object:
    """Chat apps have tools, such as `web.run`, whose names no API takes, and whose input is plain text."""
    name = _NOT_IN_A_TOOL_NAME.sub("_", as_text(name))[:_LONGEST_TOOL_NAME] or "tool"
    arguments = parsed(arguments) or {}
    if not isinstance(arguments, dict):
        arguments = {"input": arguments}
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result_block(call_id: str, text: str) -> Object:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text}


def left_out(name: Any, skipped: Skipped) -> str:
    """What stands for a picture or a file, so that a message which held nothing else is not lost."""
    skipped["pictures and files, for which a note stands"] += 1
    return f"[{as_text(name) or 'file'} left out]"


def parsed(value: Any) -> Any:
    """The JSON in a string, if it holds any. Otherwise the value itself."""
    try:
        return jsonio.loads(jsonio.encode_text(value)) if isinstance(value, str) else value
    except ValueError:
        return value


def as_messages(turns: Iterable[Turn], skipped: Skipped) -> tuple[Object, list[float | None]]:
    """An export in the Messages protocol, and the time of each message."""
    mended = _mended(turns, skipped)
    if mended and mended[0].role != "user":
        mended.insert(0, Turn("user", text_blocks(_NO_OPENING), mended[0].time))
    messages = [{"role": turn.role, "content": turn.blocks} for turn in mended]
    return {"protocol": "messages", "messages": messages}, [turn.time for turn in mended]


def as_chat(system: list[str], turns: Iterable[Turn], skipped: Skipped) -> tuple[Object, list[float | None]]:
    """An export in the Chat protocol, and the time of each message. The blocks are text, calls and results."""
    instructions = "\n\n".join(dict.fromkeys(filter(str.strip, system)))
    messages: list[Object] = [{"role": "system", "content": instructions}] if instructions else []
    times: list[float | None] = [None] * len(messages)
    for turn in _mended(turns, skipped):
        new = _chat_messages(turn)
        messages += new
        times += [turn.time] * len(new)
    return {"protocol": "chat", "messages": messages}, times


def _chat_messages(turn: Turn) -> list[Object]:
    text = "\n\n".join(block["text"] for block in _of_type(turn, "text"))
    calls = [
        {
            "id": block["id"],
            "type": "function",
            "function": {"name": block["name"], "arguments": jsonio.dumps(block["input"]).decode()},
        }
        for block in _of_type(turn, "tool_use")
    ]
    if calls:
        return [{"role": "assistant", "content": text or None, "tool_calls": calls}]
    messages = [
        {"role": "tool", "tool_call_id": block["tool_use_id"], "content": block["content"]}
        for block in _of_type(turn, "tool_result")
    ]
    if text:
        messages.append({"role": turn.role, "content": text})
    return messages


def _mended(turns: Iterable[Turn], skipped: Skipped) -> list[Turn]:
    joined = _joined(turns)
    nothing = Turn("", [])
    paired = []
    for before, turn, after in zip([nothing, *joined], joined, [*joined[1:], nothing], strict=False):
        awaited = {"tool_use": set(), "tool_result": _ids(before, "tool_use")}
        if turn.role == "assistant":
            awaited = {"tool_use": _ids(after, "tool_result"), "tool_result": set()}
        paired.append(turn._replace(blocks=_paired_blocks(turn, awaited, skipped)))
    return _joined(paired)


def _paired_blocks(turn: Turn, awaited: dict[str, set[str]], skipped: Skipped) -> list[Object]:
    """`awaited` has, by type of block, the IDs whose other half is in the next message or the one before."""
    blocks = []
    for block in turn.blocks:
        kind = block["type"]
        if kind in _ID_FIELDS:
            call_id = as_text(block.get(_ID_FIELDS[kind]))
            if call_id not in awaited[kind]:
                skipped[LONE_CALLS if kind == "tool_use" else LONE_RESULTS] += 1
                continue
            awaited[kind].remove(call_id)
        blocks.append(block)
    while blocks and blocks[-1]["type"] in THINKING_TYPES:  # a reply may not end in them
        blocks.pop()
        skipped[THINKING] += 1
    return sorted(blocks, key=lambda block: block["type"] != "tool_result")


def _joined(turns: Iterable[Turn]) -> list[Turn]:
    """One turn for each run of a role, with the time of the last thing that was said in it."""
    joined = []
    for role, group in groupby((turn for turn in turns if turn.blocks), attrgetter("role")):
        run = list(group)
        said = [turn for turn in run if not _of_type(turn, "tool_result")] or run
        time = max((turn.time for turn in said if turn.time), default=None)
        joined.append(Turn(role, [block for turn in run for block in turn.blocks], time))
    return joined


def _of_type(turn: Turn, kind: str) -> list[Object]:
    return [block for block in turn.blocks if block["type"] == kind]


def _ids(turn: Turn, kind: str) -> set[str]:
    return {as_text(block.get(_ID_FIELDS[kind])) for block in _of_type(turn, kind)} - {""}
