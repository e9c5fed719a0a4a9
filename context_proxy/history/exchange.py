"""What passed between the model and the recall tool during one request. The client never sees it.

It is stored with the request, outside the chain of message IDs, so exports and summaries do not hold it. Its stored
form, deflated JSON, is part of the store's format.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from context_proxy.history.content import Content
from context_proxy.history.messages import digest
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


class Lookup(NamedTuple):
    """One call of the tool, and its result."""

    call_id: str
    arguments: str
    result: str
    outcome: str  # "found", "miss" or "error"
    messages: tuple[int, ...] = ()  # the indexes of those that the result quotes


class Round(NamedTuple):
    """One reply of the model."""

    items: list[Object]  # as the provider gave them
    lookups: tuple[Lookup, ...]
    tokens: int  # that the items and the results take in a prompt
    input_tokens: int
    cached_tokens: int
    output_tokens: int


class Exchange(NamedTuple):
    """Each round but the last calls only the recall tool. The last has look-ups if it also calls the client's tools."""

    rounds: tuple[Round, ...]
    reply: str  # the `reply_key` of what the client got
    is_rebound: bool = False  # the prompt changed between two rounds, and the earlier ones lost their thinking

    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self.rounds)

    @property
    def lookup_input_tokens(self) -> int:
        """What was forwarded besides the last round's prompt."""
        return sum(one.input_tokens for one in self.rounds[:-1])


def reply_key(contents: Iterable[Content]) -> str:
    """Equal for a reply and for a client's resending of it, with or without its reasoning items."""
    return digest(b"".join(content.normal_form() for content in contents if not content.is_reasoning)).hex()


def encode_exchange(exchange: Exchange) -> bytes:
    rounds = [{**one._asdict(), "lookups": [lookup._asdict() for lookup in one.lookups]} for one in exchange.rounds]
    return zlib.compress(jsonio.dumps({**exchange._asdict(), "rounds": rounds}))


def decode_exchange(data: bytes) -> Exchange:
    fields = jsonio.loads(zlib.decompress(data))
    rounds = (Round(**one | {"lookups": tuple(map(_lookup, one["lookups"]))}) for one in fields["rounds"])
    return Exchange(tuple(rounds), fields["reply"], fields["is_rebound"])


def _lookup(fields: Object) -> Lookup:
    return Lookup(**fields)._replace(messages=tuple(fields["messages"]))
