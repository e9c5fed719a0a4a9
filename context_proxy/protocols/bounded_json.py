"""Parses the JSON that the limit on a request's values has not seen: replies, and JSON inside a string.

A value of two bytes can take a hundred once parsed, so a limit on bytes alone does not bound the memory.
"""

from typing import Any

from context_proxy import limits
from context_proxy.errors import UpstreamError
from context_proxy.history.content import Part
from context_proxy.text import json_size, jsonio


class TooManyValuesError(ValueError):
    """The text may be valid JSON, but is not parsed."""


def parse_reply(data: bytes) -> Any:
    """Raises ValueError if it is not JSON, and UpstreamError if it has too many values."""
    most = limits.MAX_REPLY_VALUES
    if _exceeds(data, most):
        raise UpstreamError(502, "upstream_invalid_reply", f"The provider's reply holds over {most:,} JSON values.")
    return jsonio.loads(data)


def parse_arguments(text: str) -> Any:
    """A tool call's arguments. Raises ValueError for those that are to be treated as plain text."""
    data = jsonio.encode_text(text)
    if _exceeds(data, limits.MAX_ARGUMENT_VALUES):
        raise TooManyValuesError
    return jsonio.loads(data)


def arguments_of(call: Part) -> Any:
    """Parsed, or else as text: a tool may take free text, such as a patch, and a call may have been cut off."""
    try:
        arguments = parse_arguments(call.text)
        jsonio.check_depth(arguments)
    except ValueError:
        return call.text
    return arguments


def _exceeds(data: bytes, most: int) -> bool:
    return json_size.may_exceed(data, most) and json_size.count_values(data, most) > most
