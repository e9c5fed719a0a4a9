"""What passed between the model and the hidden tools during one request. The client never sees it.

It is stored with the request, outside the chain of message IDs, so exports and summaries do not hold it. Its stored
form, deflated JSON, is part of the store's format. Text that a result quotes from another conversation is cut out of
that form, and has to be put back from its source: see memory/references.py.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from context_proxy.history.conversation import QuotedUpTo, conversation_of, index_of
from context_proxy.history.message import Content, digest
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

TOOL_NAME = "context_recall"
LOADER_NAME = "context_tools"


class Quotation(NamedTuple):
    """A stretch of a result that is text of another conversation."""

    position: int  # in the whole result
    message: QuotedUpTo
    section: int  # its place among the message's sections
    start: int  # in that section
    end: int


class Stretch(NamedTuple):
    """Text of this conversation that a result quotes."""

    message: int
    section: int  # its place among the message's sections
    start: int  # in that section
    end: int


class Lookup(NamedTuple):
    """One hidden call, and its result."""

    call_id: str
    arguments: str
    result: str
    outcome: str  # "found", "miss" or "error"
    stretches: tuple[Stretch, ...] = ()
    quotations: tuple[Quotation, ...] = ()  # in order
    tool: str = TOOL_NAME
    loads: tuple[str, ...] = ()  # the client's functions that were asked for
    suggests: tuple[str, ...] = ()  # and those that are loaded beside them

    @property
    def messages(self) -> list[int]:
        """The indexes of this conversation's messages that the result quotes."""
        return list(dict.fromkeys(stretch.message for stretch in self.stretches))


class Round(NamedTuple):
    """One reply of the model."""

    items: list[Object]  # as the provider gave them
    lookups: tuple[Lookup, ...]
    tokens: int  # that the items and the results take in a prompt
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    # For a reply that cannot be put into the prompt: what the model is told of it, in the user's role. `items` are then
    # its words alone, or what stands for it.
    note: str = ""


class Exchange(NamedTuple):
    """Each round but the last has look-ups or a note. The last has look-ups if it also calls the client's tools."""

    rounds: tuple[Round, ...]
    reply: str  # the `reply_key` of what the client got
    is_rebound: bool = False  # the prompt changed between two rounds, and the earlier ones lost their thinking

    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self.rounds)

    @property
    def is_whole(self) -> bool:
        """Otherwise a round found no room or was empty, and the exchange may lack words that the client has."""
        return all(one.items for one in self.rounds)

    @property
    def sources(self) -> list[QuotedUpTo]:
        """The messages of other conversations that it quotes."""
        return [quoted.message for one in self.rounds for lookup in one.lookups for quoted in lookup.quotations]

    @property
    def lookup_input_tokens(self) -> int:
        """What was forwarded besides the last round's prompt."""
        return sum(one.input_tokens for one in self.rounds[:-1])

    @property
    def lookup_cached_tokens(self) -> int:
        return sum(one.cached_tokens for one in self.rounds[:-1])


def reply_key(contents: Iterable[Content]) -> str:
    """Equal for a reply and for a client's resending of it, with or without its reasoning items."""
    return digest(b"".join(content.normal_form() for content in contents if not content.is_reasoning)).hex()


def encode_exchange(exchange: Exchange) -> bytes:
    rounds = [{**one._asdict(), "lookups": list(map(_stored_lookup, one.lookups))} for one in exchange.rounds]
    return zlib.compress(jsonio.dumps({**exchange._asdict(), "rounds": rounds}))


def decode_exchange(data: bytes) -> Exchange:
    fields = jsonio.loads(zlib.decompress(data))
    rounds = (Round(**one | {"lookups": tuple(map(_lookup, one["lookups"]))}) for one in fields["rounds"])
    return Exchange(tuple(rounds), fields["reply"], fields["is_rebound"])


def _stored_lookup(lookup: Lookup) -> Object:
    result = lookup.result
    for quoted in reversed(lookup.quotations):
        result = result[: quoted.position] + result[quoted.position + quoted.end - quoted.start :]
    quotations = [
        [quoted.position, quoted.message.address, quoted.message.id.hex(), quoted.section, quoted.start, quoted.end]
        for quoted in lookup.quotations
    ]
    return {
        **lookup._asdict(),
        "result": result,
        "stretches": list(map(list, lookup.stretches)),
        "quotations": quotations,
    }


def _lookup(fields: Object) -> Lookup:
    quotations = tuple(
        Quotation(position, QuotedUpTo(address, bytes.fromhex(message_id)), *stretch)
        for position, address, message_id, *stretch in fields["quotations"]
    )
    stretches = tuple(Stretch(*stretch) for stretch in fields["stretches"])
    lookup = Lookup(**fields)._replace(stretches=stretches, quotations=quotations)
    return lookup._replace(loads=tuple(lookup.loads), suggests=tuple(lookup.suggests))


def ref_of(index: int) -> str:
    """A ref is a place on the request's own branch, or on the newest of one of its user's other conversations.

    `m12` is the twelfth message, as the inspector numbers them. `m12.3` is the third tool result in it. `c7m12` is the
    twelfth of another conversation.
    """
    uid = conversation_of(index)
    return f"c{uid}m{index_of(index) + 1}" if uid else f"m{index + 1}"


class Ref(NamedTuple):
    message: int  # an index into the path, or an address in another conversation
    result: int | None = None  # counted from one

    def __str__(self) -> str:
        return ref_of(self.message) if self.result is None else f"{ref_of(self.message)}.{self.result}"
