"""How one request's history was laid out for the model.

A checkpoint says which messages were folded, shortened and recalled, by index and with no text. Each request stores
its own. The next request starts from it, so the forwarded prefix stays the same and the provider's cache stays warm.
The inspector builds the prompt again from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from context_proxy.history.content import USER_ROLES
from context_proxy.history.messages import Message, Path, total_tokens
from context_proxy.history.records import Span

# The wording that a checkpoint is rendered in. Old ones keep theirs, so that the inspector shows what was really sent.
# 1: recalled passages are `USER: ...` lines inside an <earlier> tag.
# 2: each recalled passage stands under a fence line.
LAYOUT_VERSION = 2

CARRIED_OVERHEAD = 12  # the tokens of the line that introduces a carried system message


class Shortened(NamedTuple):
    keep: int  # characters kept of each long text
    tokens: int


class Passage(NamedTuple):
    """A stretch of a message's plain text."""

    message: int
    start: int = 0
    end: int = 0  # 0: the whole message

    @property
    def is_whole(self) -> bool:
        return self.end == 0


class Recalled(NamedTuple):
    passages: tuple[Passage, ...]
    tokens: int


@dataclass(frozen=True, slots=True)
class Checkpoint:
    length: int = 0  # messages in the history that it was made for
    original_tokens: int = 0  # and their tokens
    cut: int = 0  # messages before this index are folded
    pinned: int | None = None  # the user message that opens a turn whose first steps are folded
    shortened: Mapping[int, Shortened] = field(default_factory=dict)
    carried: tuple[int, ...] = ()  # folded system messages, repeated inside the summary message
    spans: tuple[Span, ...] = ()  # the summaries in use; an extract stands in for any gap before the cut
    summary_limit: int = 0  # tokens
    recalled: Mapping[int, Recalled] = field(default_factory=dict)  # by the user message that they are put in front of
    scale: float | None = None  # the provider's count over ours, once it is known
    version: int = LAYOUT_VERSION

    @property
    def is_compressed(self) -> bool:
        return bool(self.cut or self.shortened)

    @property
    def summarised(self) -> int:
        """How many of the folded messages have a summary."""
        return sum(span.end - span.start for span in self.spans)

    @property
    def is_degraded(self) -> bool:
        return self.summarised < self.cut

    @property
    def hidden_end(self) -> int:
        """No message from this index on is hidden."""
        return max(self.cut, max(self.shortened, default=-1) + 1)

    def folds_as(self, other: "Checkpoint") -> bool:
        """Whether both fold and shorten the same messages, and use the same summaries."""
        return (self.cut, self.shortened, self.spans) == (other.cut, other.shortened, other.spans)

    def is_hidden(self, index: int) -> bool:
        """Whether the model lacks this message's full text."""
        if index in self.shortened:
            return True
        return index < self.cut and index != self.pinned and index not in self.carried

    def kept(self, length: int) -> list[int]:
        """The indexes of the messages that are forwarded, of a history of this length."""
        recent = list(range(self.cut, length))
        return recent if self.pinned is None else [self.pinned, *recent]

    def tokens_of(self, message: Message) -> int:
        """What a kept message costs as it is forwarded."""
        tokens = message.tokens
        if message.index in self.shortened:
            tokens = self.shortened[message.index].tokens
        if message.index in self.recalled:
            tokens += self.recalled[message.index].tokens
        return tokens

    def kept_tokens(self, history: Path) -> int:
        """The sum of `tokens_of` over the kept messages, without a Python call for each."""
        total = total_tokens(history[self.cut :])
        if self.pinned is not None:
            total += history[self.pinned].tokens
        total -= sum(history[index].tokens - short.tokens for index, short in self.shortened.items())
        return total + sum(recalled.tokens for recalled in self.recalled.values())

    def occupied_tokens(self, history: Path) -> int:
        """The most tokens that it can take, however long its summary turns out."""
        return self.kept_tokens(history) + self.summary_limit + carried_tokens(history, self.carried)

    def latest_user_message(self, history: Path) -> int | None:
        for index in reversed(range(self.cut, len(history))):
            if history[index].role in USER_ROLES:
                return index
        return self.pinned


def carried_tokens(history: Path, carried: tuple[int, ...]) -> int:
    return sum(history[index].tokens + CARRIED_OVERHEAD for index in carried)
