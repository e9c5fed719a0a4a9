"""Look-ups: offering the recall tool, answering a turn's calls of the hidden tools, and replaying those later.

The client resends a reply without the look-ups that led to it. Forwarded like that, the prompt would part from the one
that the provider has cached, and the model would lose what it fetched. So the stored exchange goes in the reply's
place, until the next compression. An exchange that does not match the history, or cannot be read, is left out.
So is one that quotes another conversation which has since been deleted or edited.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise, takewhile
from operator import attrgetter

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import RequestRecord
from context_proxy.history.exchange import (
    LOADER_NAME,
    TOOL_NAME,
    Exchange,
    Lookup,
    Round,
    decode_exchange,
    ref_of,
    reply_key,
)
from context_proxy.history.message import RESULT_ROLES, Kind, MessageReader, Part, Path, Role, starts_with
from context_proxy.history.tree import UNDECODABLE
from context_proxy.immutable import replace
from context_proxy.memory.references import JoinedHistory, with_quotations, without_lost_results
from context_proxy.planning.budget import SMALLEST_TOOL_RESULT, tool_result_share
from context_proxy.planning.checkpoint import (
    TOOLS,
    Cause,
    Checkpoint,
    Excerpt,
    RecallTool,
    Replay,
    added_messages,
    find_joins,
)
from context_proxy.planning.compression import safe_cuts
from context_proxy.prompt.draft import Answered, Draft, ReplayItems, ResolvedTurn, Rounds
from context_proxy.prompt.fold import hold
from context_proxy.prompt.tools import load
from context_proxy.protocols.base import Reply, asks_for_one_value
from context_proxy.protocols.hidden_tool import Hidden, HiddenTools, Result
from context_proxy.providers.refusals import Quirk
from context_proxy.recall.quotes import CLOSING
from context_proxy.recall_tool.definition import recall_tool
from context_proxy.recall_tool.markers import Copiers, Markers, copied_marker
from context_proxy.recall_tool.results import Answerer, Outcome
from context_proxy.store.cache import PerConversation
from context_proxy.store.conversations import read_exchanges
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import store_optional
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_Exchanges = Mapping[str, Exchange]  # by the ID of the request that holds each

_BYTES_PER_TOKEN = 8  # of memory

NONE_LEFT = "No look-ups are left for this reply. Go on with what you have."
_NO_ROOM = "There is no room for this result."
_RESULT_OVERHEAD = 48  # tokens: the message around a result, its call's ID, and the sentence above

_MOST_LOADING_ROUNDS = 12  # in which a tool is loaded. They are allowed beside `recall.tool_rounds`
_MOST_CORRECTIONS = 2
_WITHDRAWN = "[A reply with a tool call is left out here.]"
_CORRECTION = (
    "Nothing in your last reply was run or shown. One of its calls held {marker}, which is not part of the real text: "
    "it marks where something was left out of this prompt. {remedy} Then reply again, with no such mark in any call."
)
_BY_REF = 'Read the whole text with {tool}(ref="{ref}").'
_BY_QUERY = f"Fetch the real text with {TOOL_NAME}, or read it again from its source."
_BY_SOURCE = "Read the real text again from its source, or write it out in full."
_BY_QUOTE = "The whole text is below."


@dataclass(slots=True)
class _InUse:
    exchanges: _Exchanges = field(default_factory=dict)

    @property
    def memory_bytes(self) -> int:
        return _BYTES_PER_TOKEN * sum(exchange.tokens for exchange in self.exchanges.values())


_in_use = PerConversation(_InUse)


async def offer_tool(draft: Draft) -> None:
    """It is offered once the prompt lacks something, or at once to a turn that has a memory."""
    turn, setting, start = draft.turn, draft.target.route.recall.tool, draft.checkpoint
    if not turn.asked.answers_tool or setting == "never":
        return
    if setting != "always" and not (start.of(Excerpt) or turn.adapter.has_client_tools(turn.request.body)):
        return
    is_in_use = draft.rounds and draft.rounds.after.checkpoint.offers_tool
    if not (is_in_use or draft.memory or start.can_recall or draft.saves_by_folding or not hold(draft, start)):
        return
    if Quirk.NO_TOOLS in draft.profile.quirks:
        draft.causes += (Cause.TOOLS_REFUSED,)
    elif not turn.adapter.hidden_tools().can_offer(TOOL_NAME, turn.request.body):
        draft.causes += (Cause.TOOL_CLASHES,)
    else:
        draft.offered[RecallTool], tokens = recall_tool(turn.adapter.name, turn.reader.count, bool(draft.memory))
        draft.insert(RecallTool(tokens=tokens), TOOLS)


async def replay_lookups(draft: Draft) -> None:
    """Keep the replays that hold for this history, and add that of the previous request's own reply."""
    turn, start, memory = draft.turn, draft.checkpoint, draft.memory
    candidates = _answered_with_lookups(turn, start)
    if not (candidates or start.replays or draft.rounds):
        return
    tool = turn.adapter.hidden_tools()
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


async def drop_orphans(draft: Draft) -> None:
    """Leave out the reasoning items whose look-ups are not known, as after an edit before them.

    They are told by their place. A model may also reason twice in a row, so a reply that is known to have had no
    look-up is left alone, and so is a conversation in which the tool cannot have been offered.
    """
    turn, checkpoint = draft.turn, draft.checkpoint
    if turn.adapter.name != "responses":
        return
    recent = _recent(turn)
    if not (
        checkpoint.can_recall or checkpoint.has_hidden_tools or any(one.exchange or one.compression for one in recent)
    ):
        return
    known = {*checkpoint.replays}
    known |= {one.length for one in recent if not one.exchange and starts_with(turn.path, one.length, one.last_message)}
    new = turn.path[draft.previous.length :]

    def find() -> list[int]:
        replies = (list(run) for role, run in groupby(new, attrgetter("role")) if role is Role.ASSISTANT)
        unknown = (reply for reply in replies if reply[0].index not in known and reply[-1] is not new[-1])
        return [index for reply in unknown for index in _leading_nowhere(reply, turn.reader)]

    if orphans := await run_sized(find, parses=new):
        draft.checkpoint = replace(checkpoint, orphans=checkpoint.orphans.union(orphans))


class Lookups:
    """The rounds of one turn: each reply after which the model is asked again, and what it is told.

    Such a reply has only hidden calls, or has copied one of the proxy's markers into a call: see markers.py.
    The methods raise ValueError for a reply that holds something other than messages.
    """

    def __init__(self, turn: ResolvedTurn, answerer: Answerer, copiers: Copiers) -> None:
        self.answered: list[Answered] = []  # the rounds before the last
        self.pending: Rounds | None = None
        self.is_withdrawn = False  # the client is to get nothing of the latest of those
        self.markers = Markers(turn, copiers)
        self._shown: list[Reply] = []  # the rounds that the client's reply is joined from
        self._corrections = 0
        self._turn = turn
        self._answerer = answerer
        self._tool = turn.adapter.hidden_tools()
        self._of_draft: tuple[Draft, HiddenTools | None] | None = None

    def tools_of(self, draft: Draft) -> HiddenTools | None:
        """None unless the reply may hold hidden calls, or have to be joined to earlier ones that did.

        Otherwise a tool of such a name is the client's own, and the reply is not looked into.
        """
        if self._of_draft is None or self._of_draft[0] is not draft:
            has_any = any(one.checkpoint.has_hidden_tools for one in (draft, *(each.draft for each in self.answered)))
            self._of_draft = draft, self._turn.adapter.hidden_tools(self._hidden(draft)) if has_any else None
        return self._of_draft[1]

    def _hidden(self, draft: Draft) -> Hidden:
        """A tool that is not offered may stand in a replay, which the model then imitates."""
        body, unloaded = self._turn.request.body, draft.unloaded_schemas
        forwarded = body if draft.loaded_tools is None else {**body, "tools": draft.loaded_tools}
        names = (name for name in (TOOL_NAME, LOADER_NAME) if name not in unloaded)
        free = frozenset(name for name in names if self._tool.can_offer(name, forwarded))
        return Hidden(free, unloaded, client_tools=None if forwarded is body else body["tools"])

    def may_withdraw(self, draft: Draft) -> bool:
        """Whether the client should get nothing of the reply to this draft until that is whole."""
        if draft.checkpoint.is_compressed and self.markers.were_copied():
            return True
        return draft.checkpoint.has_hidden_tools and asks_for_one_value(self._turn.request.body)

    async def is_answer(self, draft: Draft, reply: Reply) -> bool:
        """Whether the reply ends the turn. Otherwise it is for `add_round`."""
        if await self.markers.copied_into(reply, draft):
            return False
        if not draft.checkpoint.has_hidden_tools or reply.cut_off or (self.pending and self.pending.must_answer):
            return True
        own, others = await self._calls_in(reply, draft)
        return not own or bool(others)

    async def add_round(self, draft: Draft, reply: Reply) -> None:
        """Raises UpstreamError if the model goes on copying markers."""
        marker = await self.markers.copied_into(reply, draft)
        if marker:
            await self._correct(draft, reply, marker)
            return
        own, _ = await self._calls_in(reply, draft)
        words = self._words_of(reply, draft)
        # The reply has to be one JSON value, and the last round will give another.
        self.is_withdrawn = asks_for_one_value(self._turn.request.body) and any(
            self._turn.adapter.read(item).text().strip() for item in words
        )
        rounds_left = self._rounds_left(draft)
        unanswered = await self._round(reply)
        refusals = [Lookup(call.id, call.text, NONE_LEFT, Outcome.ERROR.value, tool=call.name) for call in own]
        refused = await self._with_results(unanswered, refusals)
        tokens = self._room(draft) - unanswered.tokens
        if not self._has_room_for(refused, draft):
            # The calls go, so that this round does not push out what the earlier ones fetched.
            said = await self._with_note(unanswered, words, NONE_LEFT)
            if not words or not self._has_room_for(said, draft):
                said = unanswered._replace(items=[], tokens=0)
            self._keep(draft, reply, said, must_answer=True)
        elif rounds_left <= 0 or tokens < SMALLEST_TOOL_RESULT + _RESULT_OVERHEAD:
            self._keep(draft, reply, refused, must_answer=True)
        else:
            lookups = await self._look_up(own, draft, tokens)
            if rounds_left == 1 and not any(lookup.loads for lookup in lookups):
                lookups[-1] = lookups[-1]._replace(result=f"{lookups[-1].result.rstrip()}\n\n{NONE_LEFT}")
            self._keep(draft, reply, await self._with_results(unanswered, lookups), must_answer=False)

    async def _correct(self, draft: Draft, reply: Reply, marker: str) -> None:
        """The reply is not put into the prompt, where it would be one more example to follow."""
        self.is_withdrawn = True
        self._corrections += 1
        must_answer = bool(self.pending and self.pending.must_answer)
        can_look_up = draft.checkpoint.offers_tool and not must_answer and self._rounds_left(draft) >= 0
        source = await self.markers.source_of(marker, draft)
        unanswered, stand_in = await self._round(reply), [{"role": "assistant", "content": _WITHDRAWN}]

        async def correction(remedy: str, quote: str = "") -> Round:
            note = _CORRECTION.format(marker=jsonio.dumps(marker).decode(), remedy=remedy)
            return await self._with_note(unanswered, stand_in, f"{note}\n\n{quote}".rstrip())

        if can_look_up:
            one = await correction(_BY_QUERY if source is None else _BY_REF.format(tool=TOOL_NAME, ref=ref_of(source)))
        else:
            one = await correction(_BY_SOURCE)
            if source is not None and (quote := await self._whole_text(source, draft, self._room(draft) - one.tokens)):
                one = await correction(_BY_QUOTE, quote)
        if self._corrections > _MOST_CORRECTIONS or not self._has_room_for(one, draft):
            raise copied_marker()
        self._keep(draft, reply, one, must_answer=must_answer)

    async def _whole_text(self, index: int, draft: Draft, tokens: int) -> str:
        """A message as the recall tool quotes it. It is empty if that would take a second page."""
        if tokens < max(SMALLEST_TOOL_RESULT, draft.path[index].tokens):
            return ""
        answer = await self._answerer.answer(
            f'{{"ref": "{ref_of(index)}"}}', draft.recall_query(draft.checkpoint), tokens
        )
        return answer.text if answer.text.endswith(CLOSING.strip()) else ""

    def _rounds_left(self, draft: Draft) -> int:
        sets = [*(one.draft.checkpoint.tool_set for one in self.answered), draft.checkpoint.tool_set]
        loading = sum(before != after for before, after in pairwise(sets))
        free = self._corrections + min(loading, _MOST_LOADING_ROUNDS)
        return draft.target.route.recall.tool_rounds - len(self.answered) + free

    def _words_of(self, reply: Reply, draft: Draft) -> list[Object]:
        """Its items without the hidden calls, and without the thinking that led to them."""
        adapter, tools = self._turn.adapter, self.tools_of(draft) or self._tool
        items = filter(None, map(adapter.without_thinking, tools.joined_reply([reply]).items))
        return [item for item in items if adapter.read(item).significant_parts()]

    def _keep(self, draft: Draft, reply: Reply, latest: Round, *, must_answer: bool) -> None:
        rounds = [*self._rounds(), latest]
        items = [round_items(one, self._tool) for one in rounds]
        self.answered.append(Answered(draft, reply))
        if not self.is_withdrawn:
            self._shown.append(reply)
        self.pending = Rounds(after=draft, rounds=tuple(rounds), items=items, must_answer=must_answer)

    async def close(self, draft: Draft, reply: Reply) -> tuple[Reply, Exchange | None]:
        """From the last round: the reply as the client gets it, and the exchange to store with it."""
        self.markers.forget()
        joined = reply
        own: list[Part] = []
        others: list[Part] = []
        if tools := self.tools_of(draft):
            joined = tools.joined_reply([*self._shown, reply])
            own, others = await self._calls_in(reply, draft)
        if not own and not self.pending:
            return joined, None

        lookups: list[Lookup] = []
        if own and others:
            # The client's results need room in the next request too.
            lookups = await self._look_up(own, draft, self._room(draft) // 2)
        elif own and tools:
            reply = reply._replace(items=tools.joined_reply([reply]).items)  # a call with no result is refused
        rounds = (*self._rounds(), await self._with_results(await self._round(reply), lookups))
        key = reply_key(map(self._turn.adapter.read, joined.items))
        return joined, Exchange(rounds, key, is_rebound=draft.bare_rounds > 0)

    def _rounds(self) -> list[Round]:
        return list(self.pending.rounds) if self.pending else []

    async def _calls_in(self, reply: Reply, draft: Draft) -> tuple[list[Part], list[Part]]:
        """The hidden ones, and the others. A reply that can have no hidden one is not read."""
        spelt, hidden = jsonio.dumps(reply.items), (self.tools_of(draft) or self._tool).hidden
        if not hidden.unloaded and not any(name.encode() in spelt for name in hidden.names):
            return [], []

        def read() -> tuple[list[Part], list[Part]]:
            parts = (part for item in reply.items for part in self._turn.adapter.read(item).parts)
            calls = [part for part in parts if part.kind is Kind.CALL]
            own = [call for call in calls if hidden.has(call.name, call.text)]
            return own, [call for call in calls if call not in own]

        return await run_sized(read, parses=spelt)

    def _room(self, draft: Draft) -> int:
        """The tokens that further rounds may take."""
        taken = self.pending.tokens if self.pending else 0
        return _tokens_for_rounds(draft) - taken

    def _has_room_for(self, one: Round, draft: Draft) -> bool:
        if one.tokens > self._room(draft):
            return False
        added = len(one.items) + len(_result_items(one, self._tool)) + (self.pending.messages if self.pending else 0)
        return added <= _messages_for_rounds(draft)

    async def _look_up(self, calls: Sequence[Part], draft: Draft, tokens: int) -> list[Lookup]:
        """The calls share so many tokens, and what one leaves goes to the later ones."""
        turn, scope = self._turn, draft.recall_query(draft.checkpoint)
        most = scope.settings.tool_tokens or tool_result_share(draft.budget)
        tokens -= _RESULT_OVERHEAD * len(calls)
        lookups: list[Lookup] = []
        for place, call in enumerate(calls):
            share = min(most, max(tokens // (len(calls) - place), SMALLEST_TOOL_RESULT))
            if share > tokens:
                lookups.append(Lookup(call.id, call.text, _NO_ROOM, Outcome.ERROR.value, tool=call.name))
                continue
            name = TOOL_NAME if call.name == TOOL_NAME else LOADER_NAME
            with tracing.span(f"execute_tool {name}") as span:
                span.set({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name})
                if name == TOOL_NAME:
                    text, outcome, stretches, quoted = await self._answerer.answer(
                        call.text, scope, share, draft.memory
                    )
                    lookups.append(Lookup(call.id, call.text, text, outcome.value, stretches, quoted))
                else:
                    lookups.append(await load(call, draft, lookups))
                span.set({"context_proxy.outcome": lookups[-1].outcome})
            tokens -= turn.reader.count(lookups[-1].result)
        return lookups

    async def _round(self, reply: Reply) -> Round:
        """With no results yet. The ledger fills in its figures."""
        tokens = await self._tokens_of(reply.items)
        return Round(
            items=reply.items, lookups=(), tokens=tokens, input_tokens=0, cached_tokens=0, output_tokens=tokens
        )

    async def _with_results(self, unanswered: Round, lookups: list[Lookup]) -> Round:
        one = unanswered._replace(lookups=tuple(lookups))
        return one._replace(tokens=one.tokens + await self._tokens_of(_result_items(one, self._tool)))

    async def _with_note(self, unanswered: Round, items: list[Object], note: str) -> Round:
        one = unanswered._replace(items=items, note=note)
        return one._replace(tokens=await self._tokens_of(round_items(one, self._tool)))

    async def _tokens_of(self, items: list[Object]) -> int:
        turn = self._turn
        return await run_sized(
            lambda: sum(turn.adapter.read(item).tokens(turn.reader.count) for item in items),
            analyses=jsonio.dumps(items),
        )


def _tokens_for_rounds(draft: Draft) -> int:
    """What the prompt leaves, or what a compression could free without losing a pin: two thirds of the room at most."""
    history, checkpoint, limits, focus = draft.path, draft.checkpoint, draft.limits, draft.focus
    room = limits.tokens
    needed = {*checkpoint.pins, *(index for index in focus.essentials() if index >= checkpoint.cut)}
    last_step = {*range(next(safe_cuts(history, checkpoint.cut)), len(history))} - needed
    beside_pins = room - limits.summary_tokens - sum(checkpoint.tokens_of(history[index]) for index in needed)
    beside_step = beside_pins - sum(checkpoint.tokens_of(history[index]) for index in last_step) - room // 16
    # The model is about to act on the last step. It is clipped only to give look-ups a fifth, and keeps an eighth.
    could_be_freed = min(room * 2 // 3, max(beside_step, room // 5), beside_pins - room // 8)
    return max(room - checkpoint.occupied_tokens(history), could_be_freed)


def _messages_for_rounds(draft: Draft) -> int:
    """What `max_messages` leaves beside the summary, the pins and the last step."""
    history, checkpoint, limits, focus = draft.path, draft.checkpoint, draft.limits, draft.focus
    last_step = next(safe_cuts(history, checkpoint.cut))
    pins = sorted(index for index in {*checkpoint.pins, *focus.essentials()} if index < last_step)
    joins = find_joins(history, [*pins, last_step], checkpoint.start)
    fewest = len(pins) + added_messages(joins) + len(history) - last_step
    return limits.messages - limits.message_count(fewest, folds=True)


async def _load(draft: Draft, request_ids: list[str]) -> _Exchanges:
    turn, conversation, in_use = draft.turn, draft.turn.conversation, _in_use[draft.turn.conversation]
    known = {request_id: in_use.exchanges[request_id] for request_id in request_ids if request_id in in_use.exchanges}
    unknown = set(request_ids) - known.keys()
    stored = {request.id: request.exchange for request in _recent(turn) if request.id in unknown}
    uid, older = turn.snapshot.state.uid, list(unknown - stored.keys())
    if older and uid is not None:
        with store_optional(draft.services.observer, "Earlier look-ups are left out."):
            stored |= await read_exchanges(draft.services.store, uid, older)
    known |= await run_sized(lambda: _decoded(stored), analyses=stored.values())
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


async def _whole(stored: _Exchanges, memory: JoinedHistory | None) -> _Exchanges:
    whole = {request_id: exchange for request_id, exchange in stored.items() if not exchange.sources}
    for request_id, exchange in stored.items():
        if exchange.sources and memory and memory.holds(exchange.sources):
            quoted = [memory.messages[source.address] for source in exchange.sources]
            whole[request_id] = await run_sized(partial(with_quotations, exchange, memory), parses=quoted)
    return whole


def _result_items(one: Round, tool: HiddenTools) -> list[Object]:
    if one.note:
        return [{"role": "user", "content": one.note}]
    return tool.result_items([Result(lookup.call_id, lookup.result) for lookup in one.lookups]) if one.lookups else []


def round_items(one: Round, tool: HiddenTools) -> list[Object]:
    return [*one.items, *_result_items(one, tool)]


def replayed_items(exchange: Exchange, tool: HiddenTools) -> ReplayItems:
    *earlier, last = exchange.rounds
    items = [item for one in earlier for item in round_items(one, tool)]
    return ReplayItems(items + last.items, _result_items(last, tool))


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
    items, results = replayed_items(exchange, turn.adapter.hidden_tools())
    return Replay(request.id, len(reply), exchange.tokens, len(items) + len(results), exchange.is_rebound, orphans)


def _leading_nowhere(reply: Path, reader: MessageReader) -> tuple[int, ...]:
    """The reasoning items that no other kind of item follows."""
    reasons = [*(b'"reasoning"' in one.payload and reader.content(one).is_reasoning for one in reply), True]
    return tuple(message.index for place, message in enumerate(reply) if reasons[place] and reasons[place + 1])


def _goes_on(exchange: Exchange, path: Path, reply_end: int) -> bool:
    """Results that wait for the client's can be sent only if those have come."""
    return not exchange.rounds[-1].lookups or (reply_end < len(path) and path[reply_end].role in RESULT_ROLES)
