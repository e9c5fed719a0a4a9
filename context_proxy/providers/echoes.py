"""Tells a provider's own words from those that it quotes.

An error may quote the request, as a validation error does, and anyone can write "maximum context length is 100" in a
message. What is learned from a refusal applies to every tenant, so a wording that also stands in the request counts as
an echo. Such a refusal may still be real: people do ask about these errors. It is worth a retry, but teaches nothing.
"""

import re
import string
from collections.abc import Iterable

_END_LETTERS = 12  # about two words
_NOT_ALPHANUMERIC = bytes(set(range(128)) - set((string.ascii_lowercase + string.digits).encode()))
_ESCAPED_SPACE = re.compile(rb"\\(?:[nrtbf]|u00[01][0-9a-f])")


class Echoes:
    """Tells whether words of an error came from the request. Only letters and digits count, as quoting is lossy."""

    def __init__(self, request: bytes) -> None:
        # An error may quote a line break as its escape, which holds a letter, or as a space.
        spellings = (readable(request), _ESCAPED_SPACE.sub(b"", readable(request)))
        self._letters = b" ".join(spelling.translate(None, _NOT_ALPHANUMERIC) for spelling in spellings)

    def holds(self, match: re.Match[str]) -> bool:
        return match.group().encode().translate(None, _NOT_ALPHANUMERIC) in self._letters

    def holds_an_end_of(self, match: re.Match[str]) -> bool:
        letters = match.group().encode().translate(None, _NOT_ALPHANUMERIC)
        return letters[:_END_LETTERS] in self._letters or letters[-_END_LETTERS:] in self._letters

    def holds_all(self, matches: Iterable[re.Match[str]]) -> bool:
        return all(map(self.holds, matches))

    def best(self, matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
        """The first match that is the provider's own, or else the first."""
        return min(matches, key=self.holds, default=None)


def readable(data: bytes) -> bytes:
    """In lower case, and without the JSON escapes that some servers use for plain characters."""
    return data.lower().replace(b"\\u003e", b">").replace(b"\\u003c", b"<").replace(b"\\u0027", b"'")
