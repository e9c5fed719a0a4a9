"""What every reader gives back, and the reading of the fields that their shapes have in common."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from context_proxy.history import client_wordings, voices
from context_proxy.history.content import Content, Role
from context_proxy.limits import is_name
from context_proxy.protocols.base import ProtocolAdapter, Request
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_text

Skipped = Counter[str]  # by a description in the plural, as the user is shown it

_TITLE_CHARACTERS = 120
_LABEL_CHARACTERS = 40
_JOINERS = "\u200c\u200d"  # not printable, but Persian words and many emoji need them
_LARGEST_SECONDS = 1e11  # the year 5138; a larger number counts milliseconds


class Saved(NamedTuple):
    adapter: ProtocolAdapter
    request: Request
    document: Object  # in the form of an export, with any fields of a whole one
    id: str = ""
    title: str = ""
    times: Sequence[float] = ()  # one for each of the request's items, or none
    is_foreign: bool = False  # it is from another program's log or export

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


def persons_texts(content: Content) -> list[str]:
    """What a person wrote in a message, as opposed to what their agent added."""
    if content.role is not Role.USER:
        return []
    return [text for text in voices.spoken_texts(content) if not client_wordings.CODEX_CONTEXT.match(text)]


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
