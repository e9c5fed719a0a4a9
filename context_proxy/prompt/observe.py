"""`observe`: a share of a route's conversations goes to the model whole, for as long as the window holds them.

Each such request has a *shadow*: a second draft, which the usual steps lay out as if the conversation were not
observed. It is never sent and calls no model. Its plan is stored with the request's bill, and the next shadow starts
from it. So the shadows compress when the proxy would have, and engine/bill.py can price the caches that they lose.
"""

import dataclasses
from base64 import b64decode, b64encode
from bisect import bisect_right
from contextlib import suppress
from hashlib import blake2b

from context_proxy.history.conversation import ConversationKey, RequestRecord, Span
from context_proxy.history.message import Path
from context_proxy.history.tree import UNDECODABLE
from context_proxy.immutable import replace
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import OPENING, Record, encode_checkpoint
from context_proxy.planning.planner import UNDO_SHARE
from context_proxy.prompt.auto import helpers_dollars
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.fold import as_requested, foreseen_cut, summarise, summary_job
from context_proxy.prompt.window import placement_for, window_room
from context_proxy.settings.schema import has_summariser
from context_proxy.summaries.jobs import SummaryMessage, size_in_transcript
from context_proxy.summaries.tree import FEWEST_SLOTS, leaves, next_size
from context_proxy.summaries.writer import LARGEST_TRANSCRIPT
from context_proxy.text import jsonio

_INSTRUCTION_TOKENS = 140  # of a call to the summariser


class Assumed(Record, frozen=True):
    """Where a shadow's latest summaries end."""

    kind = "assumed_summaries"
    cuts: tuple[int, ...]


def is_chosen(key: ConversationKey, share: float) -> bool:
    """Every replica chooses alike, and a larger share keeps those of a smaller one."""
    return int.from_bytes(blake2b(jsonio.dumps(list(key)), digest_size=4).digest()) < share * 2**32


def observe(draft: Draft) -> None:
    """Lay the history out whole, if its conversation is chosen and it fits. Only the window limits it then."""
    turn = draft.turn
    if draft.folds_all or draft.rounds or not is_chosen(turn.conversation.key, turn.asked.target.route.observe):
        return
    window = window_room(draft)
    tokens = turn.history.totals.tokens_in(draft.path, draft.checkpoint.start)
    if draft.fixed_tokens + tokens > window.budget * (UNDO_SHARE if draft.previous.has_folded else 1):
        return
    draft.is_observed, draft.budget = True, window.budget
    draft.limits = Limits(tokens=window.budget - draft.fixed_tokens, ceiling=window.ceiling - draft.fixed_tokens)
    whole = replace(draft.checkpoint.unfolded(), length=len(draft.path), original_tokens=tokens)
    draft.checkpoint = as_requested(whole, draft)


def shadow_of(observed: Draft) -> Draft:
    """A new draft of the same turn, for which the earlier requests went as their shadows did."""
    turn, head = observed.turn, observed.turn.snapshot.head_request
    snapshot = replace(
        turn.snapshot,
        recent_requests=tuple(map(_as_planned, turn.snapshot.recent_requests)),
        head_request=head and _as_planned(head),
    )
    turn = dataclasses.replace(turn, asked=replace(turn.asked, dry_run=True), snapshot=snapshot)
    target, profile = observed.target, observed.profile
    return Draft(observed.services, turn, target, profile, turn.path, None, 0, folds_all=False)


def packed(shadow: Draft, *, caches_history: bool) -> tuple[str, int, bool]:
    """For `Bill.shadow`."""
    return b64encode(encode_checkpoint(shadow.checkpoint)).decode(), shadow.forwarded_tokens, caches_history


def _as_planned(request: RequestRecord) -> RequestRecord:
    if request.bill and request.bill.shadow:
        with suppress(*UNDECODABLE):
            plan, tokens, caches_history = request.bill.shadow
            bill = request.bill._replace(counted_forwarded=tokens, caches_history=caches_history)
            return replace(request, checkpoint=b64decode(plan), bill=bill)
    return request


async def carry_summaries(shadow: Draft) -> None:
    """Those that the shadow before it had, as far as this history can use them."""
    for assumed in shadow.previous.of(Assumed).values():
        shadow.assumed_cuts = {cut for cut in assumed.cuts if cut < len(shadow.path)}


async def assume_summaries(shadow: Draft) -> None:
    """This takes the place of `summarise`. Summaries are of the usual size, and have no text."""
    checkpoint = shadow.checkpoint
    if not (checkpoint.has_folded and has_summariser(shadow.target.route)):
        await summarise(shadow)
        return
    _assume_up_to(checkpoint.cut, shadow, shadow.path)
    layout = replace(checkpoint.summary, spans=(checkpoint.folded,), placement=placement_for(shadow))
    shadow.checkpoint = replace(checkpoint, summary=layout)
    count = sum(cut <= checkpoint.cut for cut in shadow.assumed_cuts)
    shadow.summary = SummaryMessage("", min(count * _usual_size(shadow), layout.limit))


async def assume_work_ahead(shadow: Draft, reply: Path) -> None:
    """Summaries that are written early decide the next cut, and are paid for even if the conversation ends here."""
    checkpoint = shadow.checkpoint
    if has_summariser(shadow.target.route) and (cut := await foreseen_cut(shadow, reply)) > checkpoint.cut:
        _assume_up_to(cut, shadow, (*shadow.path, *reply))
    cuts = sorted(shadow.assumed_cuts)
    first_in_use = max(bisect_right(cuts, checkpoint.cut) - FEWEST_SLOTS, 0)
    shadow.checkpoint = checkpoint.with_records(Assumed, {OPENING: Assumed(tuple(cuts[first_in_use:]))})


def _assume_up_to(cut: int, shadow: Draft, path: Path) -> None:
    earlier = [other for other in shadow.assumed_cuts if other <= cut]
    gap = Span(max([shadow.checkpoint.start, *earlier]), cut)
    if gap.start >= cut:
        return
    size, size_of = _usual_size(shadow), size_in_transcript(shadow.target.route)
    tokens = sum(map(size_of, path[gap.start : cut]))
    spans = leaves(path, gap, tokens=min(shadow.budget, LARGEST_TRANSCRIPT), by_turn=False, size_of=size_of)
    calls, merges = len(spans), len(earlier) >= FEWEST_SLOTS
    shadow.assumed_cuts.update(span.end for span in spans)
    shadow.assumed_dollars += helpers_dollars(
        shadow,
        folded=tokens,
        more_read=(calls + merges) * _INSTRUCTION_TOKENS + merges * 2 * size,
        written=min(min(calls, FEWEST_SLOTS) * size, tokens // 2) + merges * size,  # more leaves share the limit
    )


def _usual_size(shadow: Draft) -> int:
    return next_size((), summary_job(shadow, shadow.checkpoint).limit)
