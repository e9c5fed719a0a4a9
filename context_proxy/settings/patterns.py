"""An operator's regular expressions, which run on users' text. Rust's engine, in pydantic, never backtracks."""

import re
from collections.abc import Callable
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
# Python reads these as the end of the text and as plain characters. Rust has \z, and reads the others as word edges.
_RESPELT = {"Z": r"\z", "<": "<", ">": ">"}


@lru_cache(maxsize=256)
def searcher(pattern: str) -> Callable[[str], bool]:
    """Says whether a text holds a match, in time that is proportional to its length. Raises ValueError."""
    respelt = _ESCAPE.sub(lambda escape: _RESPELT.get(escape[1], escape[0]), pattern)
    try:
        validator = SchemaValidator(core_schema.str_schema(pattern=respelt, regex_engine="rust-regex"))
    except SchemaError as error:
        raise ValueError(str(error).rpartition("error: ")[2]) from None
    return lambda text: validator.isinstance_python(text.encode(errors="replace"))
