"""Masks the credentials in a text: keys of well-known shapes, private keys, and passwords in URLs.

A mask takes the place of each character, so offsets into the text stay valid. What tells the kind of a credential, such
as `ghp_`, is kept. A call's arguments are JSON inside the text, so an escape counts as the character that it stands
for, and is never changed.

Every search takes linear time, and ordinary text meets only searches for fixed strings.
"""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from context_proxy.text import jsonio

_Span = tuple[int, int]

# A key is looked for only in a long word. With each of a word's characters turned into an x, those are quick to find.
_WORD_CHARACTERS = (string.ascii_letters + string.digits + "_-.").encode()
_WORDS_TO_X = bytes(b"x"[0] if byte in _WORD_CHARACTERS else b" "[0] for byte in range(256))
_LONG_WORD = b"x" * 20
_KEY = re.compile(
    r"""
    (?: (?<![A-Za-z0-9]) | (?<=\\[nrt]) | (?<=\\u00..) | (?<=%[0-9A-F]{2}) | (?<=[0-9\[]m) )  # or a colour code's end
    (?: sk-(?: (?:ant|proj|svcacct|admin|or|lf)- | (?=[\w-]{0,24}(?:[A-Z]|[a-z0-9]{16})) ) ([\w-]{20,}+)
      | (?: gh[pousr]_ | [sr]k_(?:live|test)_ | whsec_ | shp(?:at|ca|pa|ss)_ | do[opr]_v1_ | lin_api_ | sbp_
          | tvly-(?:dev-|prod-)? ) ([A-Za-z0-9]{20,}+)
      | (?: hf_ | gsk_ | npm_ | r8_ | ntn_ | xai- | pplx- | csk- | dapi(?=[0-9a-f]{32}) ) ([A-Za-z0-9]{30,}+)
      | (?: github_pat_ | gl(?:pat|rt|dt|ptt)- | xox[abeprs]- | xapp-(?=\d) | GOCSPX- | nvapi- | dckr_pat_ | lsv2_
          | pypi-(?=AgE) | ya29\. | hvs\.(?=[A-Z]) | AGE-SECRET-KEY- ) ([\w-]{20,}+)
      | AIza ([\w-]{30,}+)
      | A[KS]IA ([A-Z0-9]{16}) (?![A-Za-z0-9])
      | SG\. ([\w-]{22}\.[\w-]{43})
      | (?<![_-]) eyJ ([\w-]{8,512}+\.eyJ[\w-]{8,}+\.[\w-]*+)  # a JSON Web Token
    )
    """,
    re.VERBOSE | re.ASCII,
)
# AWS's secret key has no shape of its own, and is known by the name before it. This is for text in lower case.
_NAMED_KEY = re.compile(rb"secret[_ ]?access[_ ]?key[\\\"' :=]{1,12}+([a-z0-9+/]{40,}+)")
_URL_PASSWORD = re.compile(
    r"""
    :(?:\\*+/){2} [^\s/:"'\\<>\[,?\#]*+ :
    (?! \d{1,5}(?:[?\#,;'`)|]|[^\0-\x7f]) )  # a port
    (?! (?:\$[A-Z_]++|[$\#]?\{[^@/]*\}|\$\(\w++\)|%s|%\(\w++\)s)@ )  # a variable
    ([^\s/"\\<>\0-\x1f]+) @
    """,
    re.VERBOSE,
)

_ARMOUR = re.compile(r"-(BEGIN|END) [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-*+")
_BASE64 = re.compile(r"\\++[nrt]?(?!/|u00)|((?:[A-Za-z0-9+/=]|\\++(?=/|u00))++)")  # an escape, or a word
_LINE_BREAKS = re.compile(r"(?:\s|\\++[nr])*+")
_ORDINARY_WORD = re.compile(r"[A-Z]?[a-z]*+|[A-Z]++")
_LONGEST_PRIVATE_KEY = 20_000  # characters
_FULL_LINE = 40  # characters; a key's lines have 64 or more
_MOST_WORDS_BETWEEN = 16  # as in the headers of an encrypted key, or a file's name before each line

_ESCAPE_OR_CHARACTER = re.compile(r"\\++(?:u....|.)|(.)")
_MASKS = "*·•🞄"  # by their size in UTF-8, on which the bounds of passages depend


def masked(text: str) -> str:
    pieces, done = [], 0
    for start, end in sorted(_credentials(text)):
        if end > done:
            start = max(start, done)
            pieces += [text[done:start], _ESCAPE_OR_CHARACTER.sub(_mask, text[start:end])]
            done = end
    return "".join([*pieces, text[done:]]) if pieces else text


def masked_json(data: bytes) -> bytes:
    """Valid JSON, with each of its strings masked."""
    if not any(_credentials(jsonio.decode_text(data))):
        return data
    return jsonio.dumps(_with_masked_strings(jsonio.loads(data)))


def _with_masked_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {masked(name): _with_masked_strings(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_masked_strings(inner) for inner in value]
    return masked(value) if isinstance(value, str) else value


def _mask(match: re.Match[str]) -> str:
    return _MASKS[len(match[1].encode("utf-8", "replace")) - 1] if match[1] else match[0]


def _credentials(text: str) -> Iterator[_Span]:
    plain = text.encode("ascii", "replace")  # one byte for each character
    words = plain.translate(_WORDS_TO_X) + b" "
    end = 0
    while (start := words.find(_LONG_WORD, end)) >= 0:
        end = words.index(b" ", start)
        yield from (key.span(key.lastindex or 0) for key in _KEY.finditer(text, start, end))
    yield from (key.span(1) for key in _NAMED_KEY.finditer(plain.lower()))
    yield from (password.span(1) for password in _URL_PASSWORD.finditer(text))
    if "PRIVATE KEY" in text:
        yield from _private_keys(text)


def _private_keys(text: str) -> Iterator[_Span]:
    """The lines that follow a BEGIN or lead up to an END. An excerpt may have only one of the two."""
    for before, after in pairwise([None, *_ARMOUR.finditer(text), None]):
        start, end = before.end() if before else 0, after.start() if after else len(text)
        if before and before[1] == "BEGIN":
            words = _base64_words(text, start, min(end, start + _LONGEST_PRIVATE_KEY))
            yield from _key_lines(words)
            if words and _LINE_BREAKS.fullmatch(text, start, words[0].start()) and _may_be_part(words[0]):
                yield words[0].span()  # it may be cut off in its first line
        if after and after[1] == "END":
            yield from _key_lines(_base64_words(text, max(start, end - _LONGEST_PRIVATE_KEY), end)[::-1])


def _base64_words(text: str, start: int, end: int) -> list[re.Match[str]]:
    """Without the numbers of lines, and the signs of a diff or of joined strings."""
    return [word for word in _BASE64.finditer(text, start, end) if word[1] and word[1].strip("0123456789+")]


def _key_lines(words: Sequence[re.Match[str]]) -> Iterator[_Span]:
    """`words` lead away from the armour. A full line counts, and so does a part of one beside it."""
    last = -1
    for index, word in enumerate(words):
        if index - last > _MOST_WORDS_BETWEEN:
            return
        if len(word[0]) >= _FULL_LINE:
            last = index
            yield from (near.span() for near in words[max(index - 1, 0) : index + 2] if _may_be_part(near))


def _may_be_part(word: re.Match[str]) -> bool:
    return len(word[0]) >= _FULL_LINE or not _ORDINARY_WORD.fullmatch(word[0])
