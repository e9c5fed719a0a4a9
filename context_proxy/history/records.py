"""What a conversation's log holds besides its messages: summaries, notes, and a record of each answered request."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from context_proxy.text import jsonio


class Span(NamedTuple):
    """Message indexes, from `start` up to but not including `end`."""

    start: int
    end: int


class Summary(NamedTuple):
    start: int
    end: int
    last_message: bytes  # this ID fixes every message that it covers, so no summary outlives an edit
    depth: int  # how many times its oldest fact has been rewritten
    tokens: int
    text: str
    content_key: bytes = b""  # finds it on other branches with the same messages in its span; version 1 stored none

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)


class Note(NamedTuple):
    """A fact, as a model worded it for search. It is never shown to the conversation's own model."""

    text: str
    messages: tuple[int, ...]  # the indexes of those that it cites

    @property
    def key(self) -> str:
        """Tells it from the other notes on the same message. Checkpoints store this."""
        return f"{zlib.crc32(jsonio.encode_text(self.text)) & 0xFFFF:x}"


class NotedSpan(NamedTuple):
    """A span that a model was asked for notes on. It may have found nothing to note."""

    start: int
    end: int
    last_message: bytes
    digests: bytes  # of each message's normal form, end to end: the notes hold on any branch with the same ones
    notes: tuple[Note, ...]
    failed_on: str = ""  # the model, if it refused or talked nonsense; these are counted, so that its attempts end


class Spend(NamedTuple):
    """What the proxy's own calls have cost: those for summaries, index notes and query words."""

    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float = 0.0

    def plus(self, other: "Spend") -> "Spend":
        return Spend(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.dollars + other.dollars,
        )


class Bill(NamedTuple):
    """What a request cost, and how that is known. It is stored as a list, in this order."""

    model: str
    prices: Sequence[float] | None  # for a million tokens: input, output, cache read and cache write
    dollars: float | None  # every round's input and output, and the summariser's since the request before
    output_tokens: int  # of every round
    is_estimate: bool  # the provider reported no count of the prompt
    caches_history: bool  # the provider was seen to, when that could last be seen
    counted_original: int  # in the proxy's own tokens
    counted_forwarded: int


class RequestRecord(Struct, frozen=True):
    """One answered request: a row of the ledger, and all that is needed to build its prompt again."""

    id: str
    time: float
    route: str
    protocol: str
    action: str
    compression: bool  # whether this request folded or shortened anything more
    last_message: bytes  # of its history
    length: int  # of its history, in messages
    reply: bytes  # the ID of the last message of its reply
    system_id: bytes  # the hash of its system messages
    budget: int | None
    original_tokens: int  # these three are in the provider's tokens, as far as those are known
    forwarded_tokens: int
    cached_tokens: int
    saved_dollars: float | None  # None where the model has no known price
    checkpoint: bytes
    summariser_input_tokens: int = 0  # spent since the request before, and taken off the saving
    summariser_output_tokens: int = 0
    exchange: bytes = b""  # its rounds with the recall tool, if it had any: see exchange.py
    bill: Bill | None = None  # version 1 stored none
    has_lost_bill: bool = False  # one was stored, and cannot be read

    @property
    def cost_dollars(self) -> float | None:
        return self.bill.dollars if self.bill else None

    @property
    def is_estimate(self) -> bool:
        return self.bill is None or self.bill.is_estimate

    @property
    def counted_original(self) -> int:
        return self.bill.counted_original if self.bill else self.original_tokens

    @property
    def counted_forwarded(self) -> int:
        return self.bill.counted_forwarded if self.bill else self.forwarded_tokens
