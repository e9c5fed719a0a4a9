"""Quoting text that cannot be trusted, without changing a byte of it.

A quotation is safe when the text inside cannot end it. So it is set between lines that start with a fence: a string
that the text does not contain.
"""

from hashlib import blake2b

from context_proxy.text.jsonio import encode_text

SHORT_FENCE = "<<<"
_SUFFIX_BYTES = 4
LONG_FENCE_EXTRA_TOKENS = 2 * _SUFFIX_BYTES  # each hexadecimal digit is at worst a token of its own


def fence_for(text: str) -> str:
    """A fence that is nowhere in the text. The same text always gets the same one, which keeps a prompt cache warm."""
    fence = SHORT_FENCE
    while fence in text:
        fence = SHORT_FENCE + blake2b(encode_text(fence + text), digest_size=_SUFFIX_BYTES).hexdigest()
    return fence
