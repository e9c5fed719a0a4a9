"""What every reader gives back, and how it makes a valid conversation of what it has picked out of a file.

Skipping rows leaves gaps that a provider would refuse: one role twice, a call with no result, a result with no call.
Readers give their turns with Anthropic's content blocks. Those are mended here, and written as Messages or as Chat.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from context_proxy.history import client_wordings, message
from context_proxy.history.message import Content, Role
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import ProtocolAdapter, Request
from context_proxy.protocols.parts import THINKING_TYPES
from context_proxy.size_limits import is_name
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_text

Skipped = Counter[str]  # by a description in the plural, as the user is shown it

LONE_CALLS = "tool calls with no result"
LONE_RESULTS = "tool results with no call"
EMPTY_MESSAGES = "empty messages"
OTHER_BRANCHES = "messages on branches that an edit, a retry or a rewind left behind"
SUMMARIES = "summaries of a compaction"
THINKING = "thoughts of the model"

_TITLE_CHARACTERS = 120
_LABEL_CHARACTERS = 40
_JOINERS = "\u200c\u200d"  # not printable, but Persian words and many emoji need them
_LARGEST_SECONDS = 1e11  # the year 5138; a larger number counts milliseconds

_NO_OPENING = "[the start of this conversation was not saved]"
_ID_FIELDS = {"tool_use": "id", "tool_result": "tool_use_id"}
_NOT_IN_A_TOOL_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_TOOL_NAME = 64


class Billing(NamedTuple):
    """What an agent's log says of its first request to the model."""

    model: str = ""
    prompt_tokens: int = 0  # with the instructions and tools, which the log may lack
    caches_for_an_hour: bool = False
    preamble: Any = None  # those instructions and tools, where it has them apart from its messages


class Saved(NamedTuple):
    adapter: ProtocolAdapter
    request: Request
    document: Object  # in the form of an export, with any fields of a whole one
    id: str = ""
    title: str = ""
    times: Sequence[float] = ()  # one for each of the request's items, or none
    is_foreign: bool = False  # it is from another program's log or export
    billing: Billing = Billing()

    @property
    def length(self) -> int:
        return len(self.request.system_messages) + len(self.request.items)


def foreign(
    document: Object, times: Sequence[float | None], *, own_id: Any, title: Any = None, began: float | None = None
) -> Saved | None:
    """None if nothing was said in it. `times` has an entry for each of the document's messages."""
    adapter = ADAPTERS[document["protocol"]]
    if not document["messages"]:
        return None
    request = adapter.from_export(document)
    if not request.items:
        return None
    own_id = str(own_id) if isinstance(own_id, int) else own_id
    spoken = (text for item in request.items for text in persons_texts(adapter.read(item)))
    return Saved(
        adapter,
        request,
        document,
        id=own_id if is_name(own_id) else "",
        title=one_line(as_text(title).strip() or next(spoken, ""), _TITLE_CHARACTERS),
        times=_without_gaps(times[request.offset :], began),
        is_foreign=True,
    )


def _without_gaps(times: Sequence[float | None], began: float | None) -> list[float]:
    """A message with no time gets that of the one before it."""
    latest = began or next(filter(None, times), None)
    if latest is None:
        return []
    filled = []
    for time in times:
        latest = time or latest
        filled.append(latest)
    return filled


# Fields that the shapes have in common


def persons_texts(content: Content) -> list[str]:
    """What a person wrote in a message, as opposed to what their agent added."""
    if content.role is not Role.USER:
        return []
    return [text for text in message.spoken_texts(content) if not client_wordings.CODEX_CONTEXT.match(text)]


def is_readable(protocol: str, item: Object) -> bool:
    try:
        jsonio.check_depth(item)
        ADAPTERS[protocol].read(item)
    except ValueError:
        return False
    return True


def read_time(value: Any) -> float | None:
    """Seconds since 1970, from those, from milliseconds, or from ISO 8601, where no zone means UTC."""
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            return None
        value = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if type(value) not in (int, float) or not 0 < value < _LARGEST_SECONDS * 1000:
        return None
    return float(value if value < _LARGEST_SECONDS else value / 1000)


def path_to(leaf: str, parents: Mapping[str, str]) -> list[str]:
    """The IDs from a tree's root to the leaf. A parent that is missing, or that closes a loop, ends the path."""
    path: dict[str, None] = {}
    while leaf in parents and leaf not in path:
        path[leaf] = None
        leaf = parents[leaf]
    return list(reversed(path))


def latest_leaf(parents: Mapping[str, str], times: Iterable[float | None]) -> str:
    """Of leaves with the same time or none, the last in the file."""
    inner = set(parents.values())
    leaves = {node: time or 0 for node, time in zip(parents, times, strict=True) if node not in inner}
    return max(reversed(leaves), key=leaves.__getitem__, default="")


def of_type(things: str, kind: Any) -> str:
    """A key of `Skipped`, such as "rows of type progress"."""
    label = one_line(as_text(kind), _LABEL_CHARACTERS)
    return f"{things} of type {label}" if label else f"{things} with no type"


def one_line(text: str, characters: int) -> str:
    words = " ".join(text[: 4 * characters].split())
    return "".join(character for character in words if character.isprintable() or character in _JOINERS)[:characters]


def parsed(value: Any) -> Any:
    """The JSON in a string, if it holds any. Otherwise the value itself."""
    try:
        return jsonio.loads(jsonio.encode_text(value)) if isinstance(value, str) else value
    except ValueError:
        return value


# Turns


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
