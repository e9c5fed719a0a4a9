"""Following the references that checkpoints and exchanges hold to a user's other conversations."""

from context_proxy.history.exchange import Exchange, Lookup, Round
from context_proxy.immutable import replace
from context_proxy.memory.references import JoinedPath
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.recall.sections import sections_of

_WITHDRAWN = "This text has been deleted."  # shorter than any result that quotes something
_GONE = "[This text was in a conversation that has been deleted since, or is shared.]"


def without_lost_passages(checkpoint: Checkpoint, path: JoinedPath | None, question: int | None) -> Checkpoint:
    """Where a source is gone, all that was remembered for that question is withdrawn.

    The question in hand loses its other passages too, so that it can be searched for anew.
    """
    lost = [
        index
        for index, recalled in checkpoint.recalled.items()
        if recalled.remembered and not (path and path.holds(recalled.remembered.sources))
    ]
    if not lost:
        return checkpoint
    kept = {
        index: _own_part(recalled) if index in lost else recalled for index, recalled in checkpoint.recalled.items()
    }
    ended = {index for index in lost if index == question or not kept[index].passages}
    return replace(checkpoint, recalled={index: recalled for index, recalled in kept.items() if index not in ended})


def without_lost_results(one: Round, path: JoinedPath | None) -> Round:
    """For a round of the turn in hand, whose source was deleted while the model was thinking."""

    def checked(lookup: Lookup) -> Lookup:
        if not lookup.quotations or (path and path.holds(quoted.message for quoted in lookup.quotations)):
            return lookup
        return lookup._replace(result=_WITHDRAWN, stretches=(), quotations=())

    return one._replace(lookups=tuple(map(checked, one.lookups)))


def with_quotations(exchange: Exchange, path: JoinedPath) -> Exchange:
    """A stored exchange, with the text of other conversations put back into its results."""
    rounds = (one._replace(lookups=tuple(_filled(lookup, path) for lookup in one.lookups)) for one in exchange.rounds)
    return exchange._replace(rounds=tuple(rounds))


def _own_part(recalled: Recalled) -> Recalled:
    remembered_tokens = recalled.remembered.quoted.tokens if recalled.remembered else 0
    return recalled._replace(tokens=recalled.tokens - remembered_tokens, remembered=None)


def _filled(lookup: Lookup, path: JoinedPath) -> Lookup:
    pieces, taken, cut_out = [], 0, 0
    for quoted in lookup.quotations:
        text = _GONE  # only the inspector shows this: such an exchange is not forwarded
        if path.holds([quoted.message]):
            message = path[quoted.message.address]
            text = sections_of(path.reader.content(message), message.index)[quoted.section].text
            text = text[quoted.start : quoted.end]
        place = quoted.position - cut_out
        pieces += [lookup.result[taken:place], text]
        taken, cut_out = place, cut_out + quoted.end - quoted.start
    return lookup._replace(result="".join([*pieces, lookup.result[taken:]]))
