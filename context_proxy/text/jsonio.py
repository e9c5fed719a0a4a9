"""JSON at orjson's speed, with the standard library's result wherever orjson would lose or refuse something.

A proxy has to pass on whatever valid JSON it is given, and orjson falls short of that in two ways. It refuses lone
surrogates, which appear when a client cuts a string in the middle of an emoji. And it cannot hold an integer past 64
bits: it refuses to write one, and silently reads one as a float. A refusal is easy to catch and retry with `json`. The
rounding is not, so `loads` looks for long runs of digits before it chooses a parser.

The `as_*` functions read a field that a peer may have got wrong. Each returns an empty value for one of the wrong type.
"""

import json
import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import orjson

Object = dict[str, Any]

# Low enough that code which walks a checked value recursively stays well within Python's recursion limit.
MAX_DEPTH = 128

# With every digit turned into a zero, a plain substring search finds a run of digits.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # the shortest integers that do not fit, those just below -2**63, have 19 digits

# Any 19 bytes in a row include at least three of every sixth byte. So a sample of every sixth byte that has no three
# digits in a row rules a long number out. Small documents are not worth the extra step.
_SAMPLE_STRIDE = 6
_LONG_NUMBER_IN_SAMPLE = b"000"
_SAMPLE_ABOVE_BYTES = 4096
_SLICE_BYTES = 2**18

# orjson reserves 12 times a document's size to read it, and crashes the process when an allocation fails.
_LARGEST_FOR_ORJSON = 16 * 2**20

_COUNT_LIMIT = 2**31  # a count has to fit a database's 32-bit integer


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep")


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


def _may_hold_a_long_number(data: bytes) -> bool:
    """Digits inside a string count too. Such a false alarm only costs the slower parser."""
    if len(data) > _SAMPLE_ABOVE_BYTES:
        sample = data[::_SAMPLE_STRIDE]
        if _LONG_NUMBER_IN_SAMPLE not in sample.translate(_DIGITS_TO_ZERO):
            return False
        # In overlapping slices, between which other threads can run.
        slices = (data[start : start + _SLICE_BYTES + len(_LONG_NUMBER)] for start in range(0, len(data), _SLICE_BYTES))
        return any(_LONG_NUMBER in piece.translate(_DIGITS_TO_ZERO) for piece in slices)
    return _LONG_NUMBER in data.translate(_DIGITS_TO_ZERO)


def _finite_float(text: str) -> float:
    """The standard library accepts NaN, Infinity and 1e999, none of which could be written out as JSON again."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def loads_loosely(data: bytes) -> Any:
    """A quicker `loads` for what is not written out again: an integer past 64 bits may come back as a float."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads(data)


def dumps(value: Any, *, sort: bool = False, default: Callable[[Any], Any] | None = None) -> bytes:
    """Compact UTF-8 JSON. With `sort`, the keys of each object are in order. `default` converts other types."""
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


def check_depth(value: Any) -> None:
    """Raise TooDeepError if the value is nested too deeply. It goes level by level, so it does not recurse itself."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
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


def without_nulls(value: Object) -> Object:
    """A copy of the object without its null fields. Nested objects keep theirs."""
    return {key: child for key, child in value.items() if child is not None}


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


def encode_text(text: str) -> bytes:
    """UTF-8 that lets lone surrogates through, as a string read from JSON may hold them."""
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: bytes) -> str:
    """The inverse of `encode_text`."""
    return data.decode("utf-8", "surrogatepass")
