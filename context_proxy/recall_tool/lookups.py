"""The steps that offer the recall tool, and put earlier look-ups back into a prompt.

The client resends a reply without the look-ups that led to it. Forwarded like that, the prompt would part from the one
that the provider has cached, and the model would lose what it fetched. So the stored exchange goes in the reply's
place, until the next compression. An exchange that does not match the history, or cannot be read, is left out.
So is one that quotes another conversation which has since been deleted or edited.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from operator import attrgetter

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import RequestRecord
from context_proxy.history.exchange import Exchange, Round, decode_exchange, reply_key
from context_proxy.history.message import RESULT_ROLES, MessageReader, Path, Role, starts_with
from context_proxy.history.tree import UNDECODABLE
from context_proxy.immutable import replace
from context_proxy.memory.references import JoinedHistory, with_quotations, without_lost_results
from context_proxy.planning.checkpoint import TOOLS, Checkpoint, RecallTool, Replay
from context_proxy.prompt.draft import Draft, ReplayItems, ResolvedTurn
from context_proxy.prompt.fold import hold
from context_proxy.protocols.hidden_tool import HiddenTool, Result
from context_proxy.providers.refusals import Quirk
from context_proxy.recall_tool.definition import definition_tokens, recall_tool
from context_proxy.store.cache import PerConversation
from context_proxy.store.conversations import read_exchanges
from context_proxy.telemetry.logs import store_optional
from context_proxy.text.jsonio import Object

Exchanges = Mapping[str, Exchange]  # by the ID of the request that holds each

_BYTES_PER_TOKEN = 8  # of memory
_DEFLATED_TO = 4  # a quarter


@dataclass(slots=True)
class _InUse:
    exchanges: Exchanges = field(default_factory=dict)

    @property
    def memory_bytes(self) -> int:
        return _BYTES_PER_TOKEN * sum(exchange.tokens for exchange in self.exchanges.values())


_in_use = PerConversation(_InUse)


async def offer_tool(draft: Draft) -> None:
    """It is offered once the prompt lacks something, or at once to a turn that has a memory."""
    turn, setting, start = draft.turn, draft.target.route.recall.tool, draft.checkpoint
    if not turn.asked.answers_tool or setting == "never" or Quirk.NO_TOOLS in draft.profile.quirks:
        return
    if setting != "always" and not turn.adapter.has_client_tools(turn.request.body):
        return
    tool = recall_tool(turn.adapter.name, bool(draft.memory))
    is_needed = draft.rounds or draft.memory or start.can_recall or not hold(draft, start)
    if is_needed and tool.can_offer(turn.request.body):
        draft.tool = tool
        tokens = definition_tokens(turn.adapter.name, turn.reader.count, bool(draft.memory))
        draft.insert(RecallTool(tokens=tokens), TOOLS)


async def replay_lookups(draft: Draft) -> None:
    """Keep the replays that hold for this history, and add that of the previous request's own reply."""
    turn, start, memory = draft.turn, draft.checkpoint, draft.memory
    candidates = _answered_with_lookups(turn, start)
    if not (candidates or start.replays or draft.rounds):
        return
    tool = recall_tool(turn.adapter.name)
    if draft.rounds:  # a result may quote what has been deleted while the model was thinking
        rounds = tuple(without_lost_results(one, memory) for one in draft.rounds.rounds)
        draft.rounds = replace(draft.rounds, rounds=rounds, items=[round_items(one, tool) for one in rounds])
    wanted = [*(replay.request for replay in start.replays.values()), *(request.id for request in candidates)]
    exchanges = await _whole(await _load(draft, wanted), memory) if wanted else {}

    replays = dict(start.replays)
    for request in candidates:
        replay = _replay_of(request, exchanges[request.id], turn) if request.id in exchanges else None
        if replay:
            replays[request.length] = replay
    draft.replayed = {
        index: replayed_items(exchanges[replay.request], tool)
        for index, replay in replays.items()
        if replay.request in exchanges and _goes_on(exchanges[replay.request], turn.path, index + replay.length)
    }
    draft.checkpoint = replace(start, replays=replays).keeping_replays(draft.replayed)


async def _load(draft: Draft, request_ids: list[str]) -> Exchanges:
    turn, conversation, in_use = draft.turn, draft.turn.conversation, _in_use[draft.turn.conversation]
    known = {request_id: in_use.exchanges[request_id] for request_id in request_ids if request_id in in_use.exchanges}
    unknown = set(request_ids) - known.keys()
    stored = {request.id: request.exchange for request in _recent(turn) if request.id in unknown}
    uid, older = turn.snapshot.state.uid, list(unknown - stored.keys())
    if older and uid is not None:
        with store_optional(draft.services.observer, "Earlier look-ups are left out."):
            stored |= await read_exchanges(draft.services.store, uid, older)
    known |= await run_sized(lambda: _decoded(stored), json_bytes=_DEFLATED_TO * sum(map(len, stored.values())))
    for request_id in stored.keys() - known.keys():
        conversation.report_damage(f"The look-ups of request {request_id} cannot be read, and are left out.")
    in_use.exchanges = known
    _in_use.measure(conversation)
    return known


def _decoded(stored: dict[str, bytes]) -> dict[str, Exchange]:
    exchanges = {}
    for request_id, data in stored.items():
        with suppress(*UNDECODABLE):
            exchanges[request_id] = decode_exchange(data)
    return exchanges


async def _whole(stored: Exchanges, memory: JoinedHistory | None) -> Exchanges:
    whole = {request_id: exchange for request_id, exchange in stored.items() if not exchange.sources}
    for request_id, exchange in stored.items():
        if exchange.sources and memory and memory.holds(exchange.sources):
            quoted_bytes = sum(len(memory.messages[source.address].payload) for source in exchange.sources)
            whole[request_id] = await run_sized(partial(with_quotations, exchange, memory), json_bytes=quoted_bytes)
    return whole


def result_items(one: Round, tool: HiddenTool) -> list[Object]:
    if one.note:
        return [{"role": "user", "content": one.note}]
    return tool.result_items([Result(lookup.call_id, lookup.result) for lookup in one.lookups]) if one.lookups else []


def round_items(one: Round, tool: HiddenTool) -> list[Object]:
    return [*one.items, *result_items(one, tool)]


def replayed_items(exchange: Exchange, tool: HiddenTool) -> ReplayItems:
    *earlier, last = exchange.rounds
    items = [item for one in earlier for item in round_items(one, tool)]
    return ReplayItems(items + last.items, result_items(last, tool))


def _recent(turn: ResolvedTurn) -> list[RequestRecord]:
    head = turn.snapshot.head_request
    return [*([head] if head else []), *turn.snapshot.recent_requests]


def _answered_with_lookups(turn: ResolvedTurn, previous: Checkpoint) -> list[RequestRecord]:
    """Those whose reply this history may be the first to hold. There are several if it was regenerated."""
    return [
        request
        for request in _recent(turn)
        if request.exchange
        and previous.length <= request.length < len(turn.path)
        and starts_with(turn.path, request.length, request.last_message)
    ]


def _replay_of(request: RequestRecord, exchange: Exchange, turn: ResolvedTurn) -> Replay | None:
    reply = list(takewhile(lambda message: message.role is Role.ASSISTANT, turn.path[request.length :]))
    contents = [turn.reader.content(message) for message in reply]
    if not reply or reply_key(contents) != exchange.reply or not exchange.is_whole:
        return None
    orphans = _leading_nowhere(reply, turn.reader)
    items, results = replayed_items(exchange, recall_tool(turn.adapter.name))
    return Replay(request.id, len(reply), exchange.tokens, len(items) + len(results), exchange.is_rebound, orphans)


def _leading_nowhere(reply: Path, reader: MessageReader) -> tuple[int, ...]:
    """The reasoning items that no other kind of item follows."""
    reasons = [*(b'"reasoning"' in one.payload and reader.content(one).is_reasoning for one in reply), True]
    return tuple(message.index for place, message in enumerate(reply) if reasons[place] and reasons[place + 1])


async def drop_orphans(draft: Draft) -> None:
    """Leave out the reasoning items whose look-ups are not known, as after an edit before them.

    They are told by their place. A model may also reason twice in a row, so a reply that is known to have had no
    look-up is left alone, and so is a conversation in which the tool cannot have been offered.
    """
    turn, checkpoint = draft.turn, draft.checkpoint
    if turn.adapter.name != "responses":
        return
    recent = _recent(turn)
    if not (checkpoint.can_recall or checkpoint.offers_tool or any(one.exchange or one.compression for one in recent)):
        return
    known = {*checkpoint.replays}
    known |= {one.length for one in recent if not one.exchange and starts_with(turn.path, one.length, one.last_message)}
    new = turn.path[draft.previous.length :]

    def find() -> list[int]:
        replies = (list(run) for role, run in groupby(new, attrgetter("role")) if role is Role.ASSISTANT)
        unknown = (reply for reply in replies if reply[0].index not in known and reply[-1] is not new[-1])
        return [index for reply in unknown for index in _leading_nowhere(reply, turn.reader)]

    if orphans := await run_sized(find, messages_read=len(new)):
        draft.checkpoint = replace(checkpoint, orphans=checkpoint.orphans.union(orphans))


def _goes_on(exchange: Exchange, path: Path, reply_end: int) -> bool:
    """Results that wait for the client's can be sent only if those have come."""
    return not exchange.rounds[-1].lookups or (reply_end < len(path) and path[reply_end].role in RESULT_ROLES)
