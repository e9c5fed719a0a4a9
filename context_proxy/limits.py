"""The limits on what a client may send. docs/promises.md states them."""

from typing import Any

from context_proxy.errors import invalid

MAX_MESSAGES = 200_000
MAX_NAME = 256


def is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable()


def check_name(field: str, value: Any) -> str:
    if value is None:
        raise invalid(field, "is required")
    if not is_name(value):
        raise invalid(field, f"must be a string of 1 to {MAX_NAME} printable characters")
    return str(value)
