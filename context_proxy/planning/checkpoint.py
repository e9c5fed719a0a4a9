"""How one request's history was laid out for the model. The next request starts from it, so the prefix holds."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from context_proxy.history.content import SPEECH
from context_proxy.history.messages import Message
from context_proxy.text import jsonio


class Span(NamedTuple):
    start: int
    end: int


class Shortened(NamedTuple):
    keep: int  # characters kept of each long text
    tokens: int


class Passage(NamedTuple):
    message: int
    start: int = 0
    end: int = 0  # 0: to the end of the text


class Recalled(NamedTuple):
    passages: tuple[Passage, ...]
    tokens: int


@dataclass(frozen=True, slots=True)
class Checkpoint:
    length: int = 0  # messages in the history that it was made for
    original: int = 0  # and their tokens
    cut: int = 0  # messages before this index are folded
    pinned: int | None = None  # the user message that opens a turn whose first steps are folded
    shortened: Mapping[int, Shortened] = field(default_factory=dict)
    carried: tuple[int, ...] = ()  # folded system messages, repeated inside the summary message
    spans: tuple[Span, ...] = ()  # the summaries in use; an extract stands in for any gap before the cut
    summary_limit: int = 0
    recalled: Mapping[int, Recalled] = field(default_factory=dict)  # by the user message that they ride in
    scale: float | None = None  # the provider's count over ours, once it is known

    @property
    def altered(self) -> bool:
        return bool(self.cut or self.shortened)

    @property
    def covered(self) -> int:
        return sum(end - start for start, end in self.spans)

    @property
    def degraded(self) -> bool:
        return self.covered < self.cut

    def kept(self, length: int) -> list[int]:
        """The indexes of the messages that are forwarded."""
        return [*([] if self.pinned is None else [self.pinned]), *range(self.cut, length)]

    def tokens_of(self, node: Message) -> int:
        """What a kept message costs as it is forwarded."""
        short, recalled = self.shortened.get(node.depth), self.recalled.get(node.depth)
        return (short.tokens if short else node.tokens) + (recalled.tokens if recalled else 0)

    def kept_tokens(self, history: Sequence[Message]) -> int:
        total = sum([node.tokens for node in history[self.cut :]])
        if self.pinned is not None:
            total += history[self.pinned].tokens
        total -= sum(history[index].tokens - short.tokens for index, short in self.shortened.items())
        return total + sum(recalled.tokens for recalled in self.recalled.values())

    def latest_user(self, history: Sequence[Message]) -> int | None:
        found = (i for i in range(len(history) - 1, self.cut - 1, -1) if history[i].role in SPEECH)
        return next(found, self.pinned)

    def encode(self) -> bytes:
        """The stored form: a deflated JSON array. One is written per request, so it is kept small."""
        shortened = [[index, *short] for index, short in self.shortened.items()]
        recalled = [[index, tokens, *_pack(passages)] for index, (passages, tokens) in self.recalled.items()]
        spans = [list(span) for span in self.spans]
        layout = [self.cut, self.pinned, shortened, self.carried, spans, self.summary_limit, recalled]
        packer = zlib.compressobj(wbits=-10, memLevel=2)
        return packer.compress(jsonio.dumps([self.length, self.original, *layout, self.scale])) + packer.flush()

    @classmethod
    def decode(cls, data: bytes) -> "Checkpoint":
        fields = jsonio.loads(zlib.decompress(data, wbits=-10))
        length, original, cut, pinned, shortened, carried, spans, summary_limit, recalled, scale = fields
        return cls(
            length,
            original,
            cut,
            pinned,
            {index: Shortened(keep, tokens) for index, keep, tokens in shortened},
            tuple(carried),
            tuple(Span(*span) for span in spans),
            summary_limit,
            {index: Recalled(_unpack(steps, parts), tokens) for index, tokens, steps, parts in recalled},
            scale,
        )


def _pack(passages: Sequence[Passage]) -> tuple[list[int], list[list[int]]]:
    """Message indexes as steps from the one before, and offsets only for the passages that have any."""
    steps = [after - before for before, after in pairwise([0, *(passage.message for passage in passages)])]
    return steps, [[place, start, end] for place, (_, start, end) in enumerate(passages) if start or end]


def _unpack(steps: list[int], parts: list[Any]) -> tuple[Passage, ...]:
    offsets = {place: bounds for place, *bounds in parts}
    return tuple(Passage(message, *offsets.get(place, ())) for place, message in enumerate(accumulate(steps)))
