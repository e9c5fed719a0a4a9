"""JSON at orjson's speed, with the standard library's result wherever orjson would lose or refuse something."""

import json
import math
from typing import Any

import orjson

Object = dict[str, Any]

MAX_DEPTH = 128
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep")


def loads(data: bytes) -> Any:
    """Parse UTF-8 JSON, or raise ValueError. Lone surrogates and integers past 64 bits survive."""
    if not _may_hold_a_long_number(data):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(data.decode("utf-8-sig"), parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise TooDeepError from None


def _may_hold_a_long_number(data: bytes) -> bool:
    """Nineteen digits in a row show as three in every sixth byte, so most of a large body need not be looked at."""
    if len(data) > 4096 and b"000" not in data[::6].translate(_DIGITS_TO_ZERO):
        return False
    return _LONG_NUMBER in data.translate(_DIGITS_TO_ZERO)


def loads_loosely(data: bytes) -> Any:
    """For reading what is not written out again: an integer past 64 bits may come back as a float."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads(data)


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def dumps(value: Any, *, sort: bool = False) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort else None)
    except TypeError:
        try:
            text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort)
        except RecursionError:
            raise TooDeepError from None
        return text.encode("utf-8", "backslashreplace")


def compact(value: Any) -> bytes:
    """For bytes that stay in memory: what orjson returns keeps its whole working buffer."""
    return memoryview(dumps(value)).tobytes()


def fingerprints(values: list[Any]) -> list[int]:
    """A hash of each value's exact JSON. It is keyed per process, so it can be neither stored nor forged."""
    try:
        return list(map(hash, map(orjson.dumps, values)))
    except TypeError:
        return [hash(dumps(value)) for value in values]


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise TooDeepError


def as_object(value: Any) -> Object:
    """The value if it is an object, else an empty one: for reading fields that a peer may get wrong."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Object]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")
