"""JSON at orjson's speed, with the standard library's result wherever orjson would lose or refuse something.

A proxy has to pass on whatever valid JSON it is given, and orjson falls short of that in two ways. It refuses lone
surrogates, which appear when a client cuts a string in the middle of an emoji. And it cannot hold an integer past 64
bits: it refuses to write one, and silently reads one as a float. A refusal is easy to catch and retry with `json`. The
rounding is not, so `loads` looks for long runs of digits before it chooses a parser.

The `as_*` functions read a field that a peer may have got wrong. Each returns an empty value for one of the wrong type.
"""

import json
import math
import secrets
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, overload

import orjson

Object = dict[str, Any]

# Low enough that code which walks a checked value recursively stays well within Python's recursion limit.
_MAX_DEPTH = 128

# With every digit turned into a zero, a plain substring search finds a run of digits.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # the shortest integers that do not fit, those just below -2**63, have 19 digits

# Any 19 bytes in a row include at least three of every sixth byte. So a sample of every sixth byte that has no three
# digits in a row rules a long number out. Small documents are not worth the extra step.
_SAMPLE_STRIDE = 6
_LONG_NUMBER_IN_SAMPLE = b"000"
_SAMPLE_ABOVE_BYTES = 4096
_DIGIT_SLICE_BYTES = 2**18

# orjson reserves 12 times a document's size to read it, and crashes the process when an allocation fails.
_LARGEST_FOR_ORJSON = 16 * 2**20

_COUNT_LIMIT = 2**31  # a count has to fit a database's 32-bit integer

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b",[{"))
_COUNT_SLICE_BYTES = 2**16  # bounds the memory that counting takes, and the time for which it holds the GIL

_PLACE = secrets.token_hex(16)  # no client can know it, so it stands in no request


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {_MAX_DEPTH} levels deep")


def loads(data: bytes) -> Any:
    """Parse UTF-8 JSON, or raise ValueError. Lone surrogates and integers past 64 bits survive."""
    if len(data) <= _LARGEST_FOR_ORJSON and not _may_hold_a_long_number(data):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass  # it may still be valid, and the standard library decides
    try:
        return json.loads(data.decode("utf-8-sig"), parse_constant=_finite_float, parse_float=_finite_float)
    except RecursionError:
        raise TooDeepError from None


def loads_loosely(data: bytes) -> Any:
    """A quicker `loads` for what is not written out again: an integer past 64 bits may come back as a float."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads(data)


def dumps(value: Any, *, sort: bool = False, default: Callable[[Any], Any] | None = None) -> bytes:
    """Compact UTF-8 JSON. With `sort`, the keys of each object are in order. `default` converts other types."""
    write: Callable[[Any], bytes] = orjson.dumps
    if sort or default:
        write = partial(orjson.dumps, default=default, option=orjson.OPT_SORT_KEYS if sort else None)
    try:
        # orjson's result keeps its working buffer, which is up to 16 times as large, so it is copied. Through `map`,
        # that is one step in C, and no other thread can reserve such a buffer before this one is freed.
        return next(map(bytes, map(memoryview, map(write, [value]))))  # type: ignore[arg-type]
    except TypeError:
        try:
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort, default=default)
        except RecursionError:
            raise TooDeepError from None
        # Only a lone surrogate cannot be encoded, and Python's escape for one is the same as JSON's.
        return text.encode("utf-8", "backslashreplace")


def fingerprints(values: Sequence[Any]) -> "array[int]":
    """A hash of each value's exact JSON. It is keyed per process, so it can be neither stored nor forged."""
    try:
        return array("q", map(hash, map(orjson.dumps, values)))
    except TypeError:
        return array("q", [hash(dumps(value)) for value in values])


def encode_text(text: str) -> bytes:
    """UTF-8 that lets lone surrogates through, as a string read from JSON may hold them."""
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: bytes) -> str:
    """The inverse of `encode_text`."""
    return data.decode("utf-8", "surrogatepass")


def _may_hold_a_long_number(data: bytes) -> bool:
    """Digits inside a string count too. Such a false alarm only costs the slower parser."""
    if len(data) > _SAMPLE_ABOVE_BYTES:
        sample = data[::_SAMPLE_STRIDE]
        if _LONG_NUMBER_IN_SAMPLE not in sample.translate(_DIGITS_TO_ZERO):
            return False
        # In overlapping slices, between which other threads can run.
        starts = range(0, len(data), _DIGIT_SLICE_BYTES)
        slices = (data[start : start + _DIGIT_SLICE_BYTES + len(_LONG_NUMBER)] for start in starts)
        return any(_LONG_NUMBER in piece.translate(_DIGITS_TO_ZERO) for piece in slices)
    return _LONG_NUMBER in data.translate(_DIGITS_TO_ZERO)


def _finite_float(text: str) -> float:
    """The standard library accepts NaN, Infinity and 1e999, none of which could be written out as JSON again."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


# Parsed values


def as_object(value: Any) -> Object:
    """The value if it is an object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Object]:
    """The entries that are objects, if the value is a list."""
    if not isinstance(value, list):
        return []
    return [entry for entry in value if isinstance(entry, dict)]


def as_text(value: Any) -> str:
    """The value if it is a string, and otherwise an empty one."""
    return value if isinstance(value, str) else ""


def as_count(value: Any) -> int | None:
    """The value if it is a plausible count or index, and otherwise None. A boolean is not one."""
    return value if type(value) is int and 0 <= value < _COUNT_LIMIT else None


def without_nulls(value: Object) -> Object:
    """A copy of the object without its null fields. Nested objects keep theirs."""
    return {key: child for key, child in value.items() if child is not None}


def check_depth(value: Any) -> None:
    """Raise TooDeepError if the value is nested too deeply. It goes level by level, so it does not recurse itself."""
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        children: list[Any] = []
        for parent in level:
            if isinstance(parent, dict):
                children.extend(parent.values())
            elif isinstance(parent, list):
                children.extend(parent)
        if not children:
            return
        level = children
    raise TooDeepError


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each string changed, in the order of `all_strings`. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: map_strings(child, change) for key, child in value.items()}
    if isinstance(value, list):
        return [map_strings(child, change) for child in value]
    return change(value) if isinstance(value, str) else value


def all_strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for child in value for text in all_strings(child)]
    return [value] if isinstance(value, str) else []


# The size of a document


def count_values(data: bytes, most: int) -> int:
    """How many values a document holds, found without parsing it. It stops once it is past `most`.

    A value of two bytes can take a hundred times that once parsed, so a document's length says little of its cost.
    Every value but the outermost follows a comma or an opening bracket, and those marks are what is counted. An empty
    array or object therefore counts twice.
    """
    count = 0
    in_string = False
    open_escape = b""  # a backslash whose character is in the next slice
    for start in range(0, len(data), _COUNT_SLICE_BYTES):
        end = start + _COUNT_SLICE_BYTES
        if in_string and data.find(b'"', start, end) < 0 and not data.endswith(b"\\", start, end):
            open_escape = b""
            continue  # the middle of an image, say
        piece = open_escape + data[start:end]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')  # by turns outside a string and inside one
        count += _marks(b"".join(parts[int(in_string) :: 2]))
        if count > most:
            break
        if len(parts) % 2 == 0:
            in_string = not in_string
    return count


def estimate_values(data: bytes, start: int, stride: int) -> int:
    """As `count_values`, but from a sample, in which marks inside strings count too."""
    return stride * _marks(data[start::stride])


def may_exceed(data: bytes, most: int) -> bool:
    """In valid JSON each value takes two bytes or more, so a short document needs no counting."""
    return len(data) > 2 * most


def _marks(data: bytes) -> int:
    return len(data.translate(None, _ALL_BUT_MARKS))


# JSON that is passed on as its bytes, without being parsed and written again


class Verbatim:
    """In a list, it stands for some valid JSON values with commas between them."""

    def __init__(self, data: memoryview) -> None:
        self.data = data

    def values(self) -> list[Any]:
        values: list[Any] = loads(b"".join((b"[", self.data, b"]")))
        return values


def pieces(value: Any) -> list[bytes | memoryview]:
    """The JSON of a value that may hold one `Verbatim`, whose bytes are not copied."""
    found: list[Verbatim] = []

    def mark(verbatim: Verbatim) -> str:
        found.append(verbatim)
        return _PLACE

    data = dumps(value, default=mark)
    if not found:
        return [data]
    before, _, after = data.partition(dumps(_PLACE))
    return [before, found[0].data, after]


def expanded(values: Any) -> Any:
    """A list with its `Verbatim` parsed."""
    if not isinstance(values, list):
        return values
    return [one for value in values for one in (value.values() if isinstance(value, Verbatim) else [value])]


class Block(NamedTuple):
    """Some whole messages in a row. Its offsets count from the first message's first byte."""

    start: int
    end: int
    messages_end: int  # how many messages it and the blocks before it hold
    digest: int  # of its bytes, and of the comma before them


class ResentItems(Sequence[Object]):
    """A request's messages. The first ones are known from an earlier request, and are parsed only if they are read."""

    def __init__(
        self, data: memoryview, blocks: Sequence[Block], new: list[Object], fingerprints: "array[int]"
    ) -> None:
        """`data` is the bytes of the blocks. `fingerprints` are those of all the messages."""
        self.known = Verbatim(data)
        self.new = new
        self.fingerprints = fingerprints
        self._blocks = blocks
        self._known_length = blocks[-1].messages_end if blocks else 0
        self._parsed: dict[int, Object] = {}

    def __len__(self) -> int:
        return self._known_length + len(self.new)

    @overload
    def __getitem__(self, where: int) -> Object: ...

    @overload
    def __getitem__(self, where: slice) -> list[Object]: ...

    def __getitem__(self, where: int | slice) -> Object | list[Object]:
        if isinstance(where, slice):
            return [self[index] for index in range(len(self))[where]]
        if where >= self._known_length:
            return self.new[where - self._known_length]
        if where < 0:
            return self[range(len(self))[where]]
        if where not in self._parsed:
            block = self._blocks[bisect_right(self._blocks, where, key=lambda block: block.messages_end)]
            items = Verbatim(self.known.data[block.start : block.end]).values()
            self._parsed.update(enumerate(items, block.messages_end - len(items)))
        return self._parsed[where]
