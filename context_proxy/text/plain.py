"""Plain text: cutting it, fencing it off as a quotation, and finding the answer in a model's reply."""

import re
from collections.abc import Callable
from hashlib import blake2b

from context_proxy.text.jsonio import encode_text

_SENTENCE_END = re.compile(
    r"""
    [.!?…] ["')\]»”]* (?=\s|$)  # a stop and any closing quotes or brackets, but not the point in 3.14
    | [。！？।؟]                 # Chinese, Japanese, Devanagari and Arabic stops, with or without a space after them
    | (?=\n)                    # the end of a line, since headings and list items have no stop
    """,
    re.VERBOSE,
)

# Where `split` may break, best first: after a paragraph, a line, a sentence, a word.
_BREAKS = ("\n\n", "\n", "。", ". ", " ")

# A little more than the length of the note that `clip` inserts, so that clipping never makes a text longer.
_NOTE_LENGTH = 48
NOTE_PATTERN = r"\n\[\.\.\. \d+ characters left out \.\.\.\]\n"

SHORT_FENCE = "<<<"
_SUFFIX_BYTES = 4
LONG_FENCE_EXTRA_TOKENS = 2 * _SUFFIX_BYTES  # each hexadecimal digit is at worst a token of its own

# How reasoning opens and closes, where the server has not taken it out of the reply.
_TAGS = "think|thinking|thought|reasoning|seed:think|mm:think"
_MARKUP = (
    (f"<(?:{_TAGS})>", f"</(?:{_TAGS})>"),
    (r"\[think\]", r"\[/think\]"),  # Magistral
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|start_thinking\|>", r"<\|end_thinking\|>"),  # Command
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (r"<\|channel\|>\s*(?:analysis|commentary)", r"<\|channel\|>\s*final[^<]{0,40}<\|message\|>"),  # Harmony
    (r"\Aanalysis(?-i:(?=[A-Z]))", "assistantfinal"),  # Harmony, decoded without its special tokens
)
_OPENING = re.compile("|".join(opening for opening, _ in _MARKUP), re.IGNORECASE)
_CLOSING = re.compile("|".join(closing for _, closing in _MARKUP), re.IGNORECASE)
_AROUND_THE_ANSWER = re.compile(
    r"<\|start\|>assistant|<\|(?:end|return|(?:start|end)_response|(?:begin|end)_of_solution)\|>"
    r"|\A\s*<(?:answer|final)>|</(?:answer|final)>\s*\Z",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"(?:(?:i['’]m|i am) (?:so |very )?(?:sorry|afraid)|i apologi[sz]e|sorry|unfortunately|as an ai[\w ]*)?"
    r"[,. ]*(?:but )?(?:i|i['’]m|i am) (?:can['’]?t|cannot|can not|won['’]t|will not|unable|not able|must decline)",
    re.IGNORECASE,
)


def clip(text: str, keep: int) -> str:
    """`keep` characters of the text, three fifths from its start and the rest from its end, around a note."""
    if len(text) <= keep + _NOTE_LENGTH:
        return text
    tail_length = keep * 2 // 5
    head = text[: keep - tail_length]
    tail = text[len(text) - tail_length :]
    return f"{head}\n[... {len(text) - keep} characters left out ...]\n{tail}"


def whole_sentences(text: str) -> str:
    """The text up to its last sentence end; empty if it has none."""
    end = 0
    for match in _SENTENCE_END.finditer(text):
        end = match.end()
    return text[:end].rstrip()


def trim(text: str, tokens: int, count: Callable[[str], int]) -> str:
    """A start of the text that fits in `tokens`. It ends on a sentence, unless that would give up most of it."""
    size = count(text)
    if size <= tokens:
        return text

    # Tokens are not spread evenly, so cut in proportion and count again. One token is left for the ellipsis.
    target = tokens - 1
    while text and size > target:
        in_proportion = len(text) * target // max(size, 1)
        length = min(in_proportion, len(text) - 1)
        text = text[: max(length, 0)]
        size = count(text)

    sentences = whole_sentences(text)
    if len(sentences) >= len(text) / 2:
        return sentences
    return text + "…"


def split(text: str, size: int) -> list[tuple[int, int]]:
    """The start and end of each piece, for pieces of at most `size` characters that cover the text."""
    bounds = []
    start = 0
    while len(text) - start > size:
        # Only the second half is searched, so that an early paragraph break does not make a tiny piece.
        end = _best_break(text, earliest=start + size // 2, latest=start + size)
        bounds.append((start, end))
        start = end
    bounds.append((start, len(text)))
    return bounds


def _best_break(text: str, *, earliest: int, latest: int) -> int:
    for separator in _BREAKS:
        position = text.rfind(separator, earliest, latest)
        if position >= 0:
            return position + len(separator)
    return latest


def fence_for(text: str) -> str:
    """A string that is nowhere in the text. The same text always gets the same one, which keeps a prompt cache warm.

    Text that cannot be trusted is quoted, with no byte changed, between lines that start with its fence. So nothing
    inside the quotation can end it.
    """
    fence = SHORT_FENCE
    while fence in text:
        fence = SHORT_FENCE + blake2b(encode_text(fence + text), digest_size=_SUFFIX_BYTES).hexdigest()
    return fence


def without_reasoning(reply: str) -> str:
    """Also when the server sent no opening tag, or the reply was cut off before the closing one."""
    after_reasoning = _CLOSING.split(reply)[-1]
    return _AROUND_THE_ANSWER.sub("", _OPENING.split(after_reasoning, maxsplit=1)[0])


def is_refusal(reply: str) -> bool:
    return _REFUSAL.match(reply) is not None
