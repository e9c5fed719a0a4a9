"""Tells old from new: what the person said later of the same thing, and files that were edited after reading."""

import re
from collections.abc import Sequence
from itertools import islice

from context_proxy.history import client_wordings
from context_proxy.history.conversation import conversation_of
from context_proxy.history.message import RESULT_ROLES, Kind, Message, Role
from context_proxy.planning.checkpoint import Passage
from context_proxy.protocols.parts import arguments_of
from context_proxy.recall.passages import Calls, Corpus

_MOST_HITS = 2  # the best, whose sequels are looked for
_LONGEST = 150  # tokens of a hit, or of its sequel
_MOST_NAMES = 8
_MOST_SEQUELS = 2
_FURTHEST = 3000  # messages that are looked through
_NAME_OR_VALUE = re.compile(r"(?<=[\w,] )[^\W\d_a-z][^\W\d_]{2,}|(?<![\w:])\d[\d.,]*\d(?![\w:])")
_PATH_ARGUMENT = re.compile(r"(?:path|file|file_?name)\Z", re.IGNORECASE)


def sequels_of(best_first: Sequence[Passage], corpus: Corpus) -> dict[Passage, list[Passage]]:
    """For the best hits that the person wrote: their latest messages that share two of its names and values."""
    found = {}
    for hit in best_first[:_MOST_HITS]:
        message = corpus.messages[hit.message]
        if message.role is not Role.USER or message.tokens > _LONGEST:
            continue
        names = [name.encode() for name in dict.fromkeys(_NAME_OR_VALUE.findall(corpus.reader.text(message)))][
            :_MOST_NAMES
        ]
        if len(names) < 2:
            continue
        *others, last = names  # of any two, one is among the others
        either = re.compile(b"|".join(map(re.escape, others))).search
        later = (one for one in corpus.later_than(message, _FURTHEST) if one.role is Role.USER and either(one.payload))
        same = (
            one for one in later if one.tokens <= _LONGEST and sum(name in one.payload for name in (*others, last)) >= 2
        )
        hidden = (Passage(one.index) for one in same if corpus.is_hidden(one.index))
        found[hit] = list(islice(hidden, _MOST_SEQUELS))
    return found


def is_edited_since(result: Message, corpus: Corpus, calls: Calls) -> bool:
    """Whether a later call has written to a file that this result's call named."""
    if result.role not in RESULT_ROLES:
        return False
    answered = (calls.answered_by(result, call_id) for call_id in corpus.reader.content(result).ids(Kind.RESULT))
    for path in (path for call in answered if call for path in _paths_in(arguments_of(call.part))):
        name = re.split(r"[/\\]", path)[-1].encode(errors="replace")
        for later in corpus.later_than(result, _FURTHEST):
            is_suspect = later.role is Role.ASSISTANT and name in later.payload
            if (
                is_suspect
                and conversation_of(later.index) == conversation_of(result.index)
                and _writes(later, path, corpus)
            ):
                return True
    return False


def _paths_in(arguments: object) -> list[str]:
    named = arguments.items() if isinstance(arguments, dict) else ()
    return [value for name, value in named if isinstance(value, str) and value and _PATH_ARGUMENT.search(name)]


def _writes(reply: Message, path: str, corpus: Corpus) -> bool:
    calls = (part for part in corpus.reader.content(reply).parts if part.kind is Kind.CALL)
    for call in (call for call in calls if client_wordings.WRITING_TOOL.search(call.name)):
        named = _paths_in(arguments_of(call)) or client_wordings.PATCHED_FILE.findall(call.text.replace("\\n", "\n"))
        if any(f"/{one}".endswith(f"/{path}") or f"/{path}".endswith(f"/{one}") for one in named):
            return True
    return False
