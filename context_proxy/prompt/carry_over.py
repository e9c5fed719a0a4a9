"""The earlier request that a turn follows, and the checkpoint that it starts from."""

from typing import NamedTuple

from context_proxy.history.conversation import RequestRecord
from context_proxy.history.tree import UNDECODABLE
from context_proxy.planning.checkpoint import Checkpoint, decode_checkpoint
from context_proxy.planning.focus import Focus
from context_proxy.planning.planner import rewind
from context_proxy.prompt.draft import ResolvedTurn
from context_proxy.store.cache import CachedConversation


class Baseline(NamedTuple):
    request: RequestRecord | None
    checkpoint: Checkpoint


def find_baseline(turn: ResolvedTurn, conversation: CachedConversation, route: str, focus: Focus) -> Baseline:
    start = turn.history.superseded
    ancestor = turn.snapshot.previous_request(turn.path, route)
    checkpoint = _checkpoint_of(ancestor, conversation) if ancestor else None
    if checkpoint is None:
        ancestor, checkpoint = None, Checkpoint()
    wants_tool = checkpoint.offers_tool and bool(turn.request.tools)
    for request, shared in turn.snapshot.diverging_requests(
        turn.path, route, beyond=ancestor.length if ancestor else 0
    ):
        diverging = _checkpoint_of(request, conversation)
        rewound = rewind(turn.path, diverging, shared, focus) if diverging else None
        # A side request without tools has ended the replays, which this request's own line still has.
        if rewound and rewound.start == start and (rewound.offers_tool or not wants_tool):
            return Baseline(request, rewound)

    if checkpoint.start != start:
        # The client has compacted its history, so nothing of the last prompt is sent again. Only its scale holds.
        return Baseline(None, Checkpoint(length=start, start=start, cut=start, scale=checkpoint.scale))
    return Baseline(ancestor, checkpoint)


def _checkpoint_of(request: RequestRecord, conversation: CachedConversation) -> Checkpoint | None:
    try:
        return decode_checkpoint(request.checkpoint)
    except UNDECODABLE:
        conversation.report_damage(f"The checkpoint of request {request.id} cannot be read, so it is laid out afresh.")
        return None
