"""The rounds of one turn: each reply in which the model called the recall tool, and the results that it gets."""

from collections.abc import Sequence

from context_proxy.concurrency.threads import run_sized
from context_proxy.engine.offering import recall_tool
from context_proxy.engine.replaying import result_items, round_items
from context_proxy.engine.turn import Answered, Pending, Plan, ResolvedTurn
from context_proxy.history.content import Kind, Part
from context_proxy.history.exchange import Exchange, Lookup, Round, reply_key
from context_proxy.planning.budget import SMALLEST_TOOL_RESULT, tool_result_share
from context_proxy.planning.rounds import messages_for_rounds, tokens_for_rounds
from context_proxy.protocols.adapter import Reply
from context_proxy.recall.answers import Answer, Answerer, Outcome
from context_proxy.recall.query import Scope
from context_proxy.recall.tool import NAME
from context_proxy.store.cached import CachedConversation
from context_proxy.telemetry import tracing
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

NONE_LEFT = "No look-ups are left for this reply. Go on with what you have."
_NO_ROOM = "There is no room for this result."
_RESULT_OVERHEAD = 48  # tokens: the message around a result, its call's ID, and the sentence above


class Lookups:
    """Its methods raise ValueError for a reply that holds something other than messages."""

    def __init__(self, turn: ResolvedTurn, conversation: CachedConversation, answerer: Answerer) -> None:
        self.answered: list[Answered] = []  # the rounds that called only the recall tool
        self.pending: Pending | None = None
        self._turn = turn
        self._conversation = conversation
        self._answerer = answerer
        self._tool = recall_tool(turn.adapter.name)

    def are_possible(self, plan: Plan) -> bool:
        """Otherwise a tool of that name is the client's own, and the reply is not looked into."""
        return plan.checkpoint.offers_tool or self.pending is not None

    async def is_answer(self, plan: Plan, reply: Reply) -> bool:
        """Whether the reply ends the turn. Otherwise it calls the recall tool and no other, and may have results."""
        if not plan.checkpoint.offers_tool or reply.cut_off or (self.pending and self.pending.must_answer):
            return True
        own, others = await self._calls_in(reply)
        return not own or bool(others)

    async def add_round(self, plan: Plan, reply: Reply) -> None:
        own, _ = await self._calls_in(reply)
        rounds_left = plan.target.route.recall.tool_rounds - len(self.answered)
        room = self._room(plan)
        unanswered = await self._round(reply)
        refusals = [Lookup(call.id, call.text, NONE_LEFT, Outcome.ERROR.value) for call in own]
        refused = await self._with_results(unanswered, refusals)
        tokens = room - unanswered.tokens
        if refused.tokens > room or not self._has_messages_for(refused, plan):
            # The prompt is sent again as it was, so that this round does not push out what the earlier ones fetched.
            self._keep(plan, reply, unanswered._replace(items=[], tokens=0), must_answer=True)
        elif rounds_left <= 0 or tokens < SMALLEST_TOOL_RESULT + _RESULT_OVERHEAD:
            self._keep(plan, reply, refused, must_answer=True)
        else:
            lookups = await self._look_up(own, plan, tokens)
            if rounds_left == 1:
                lookups[-1] = lookups[-1]._replace(result=f"{lookups[-1].result.rstrip()}\n\n{NONE_LEFT}")
            self._keep(plan, reply, await self._with_results(unanswered, lookups), must_answer=False)

    def _keep(self, plan: Plan, reply: Reply, latest: Round, *, must_answer: bool) -> None:
        rounds = [*self._rounds(), latest]
        items = [round_items(one, self._tool) for one in rounds]
        self.answered.append(Answered(plan, reply))
        self.pending = Pending(after=plan, rounds=tuple(rounds), items=items, must_answer=must_answer)

    async def close(self, plan: Plan, reply: Reply) -> tuple[Reply, Exchange | None]:
        """From the last round: the reply as the client gets it, and the exchange to store with it."""
        if not self.are_possible(plan):
            return reply, None
        joined = self._tool.joined_reply([*(one.reply for one in self.answered), reply])
        own, others = await self._calls_in(reply)
        if not own and not self.pending:
            return joined, None

        lookups: list[Lookup] = []
        if own and others:
            # The client's results need room in the next request too.
            lookups = await self._look_up(own, plan, self._room(plan) // 2)
        elif own:
            reply = reply._replace(items=self._tool.joined_reply([reply]).items)  # a call with no result is refused
        rounds = (*self._rounds(), await self._with_results(await self._round(reply), lookups))
        key = reply_key(map(self._turn.adapter.read, joined.items))
        return joined, Exchange(rounds, key, is_rebound=plan.bare_rounds > 0)

    def _rounds(self) -> list[Round]:
        return list(self.pending.rounds) if self.pending else []

    async def _calls_in(self, reply: Reply) -> tuple[list[Part], list[Part]]:
        """Those of the recall tool, and the others. A reply without its name is not read."""
        spelt = jsonio.dumps(reply.items)
        if NAME.encode() not in spelt:
            return [], []
        contents = await run_sized(lambda: list(map(self._turn.adapter.read, reply.items)), json_bytes=len(spelt))
        calls = [part for content in contents for part in content.parts if part.kind is Kind.CALL]
        return [call for call in calls if call.name == NAME], [call for call in calls if call.name != NAME]

    def _room(self, plan: Plan) -> int:
        """The tokens that further rounds may take."""
        taken = self.pending.tokens if self.pending else 0
        return tokens_for_rounds(self._turn.path, plan.checkpoint, plan.limits, plan.focus) - taken

    def _has_messages_for(self, one: Round, plan: Plan) -> bool:
        added = len(one.items) + len(result_items(one, self._tool)) + (self.pending.messages if self.pending else 0)
        return added <= messages_for_rounds(self._turn.path, plan.checkpoint, plan.limits, plan.focus)

    async def _look_up(self, calls: Sequence[Part], plan: Plan, tokens: int) -> list[Lookup]:
        """The calls share so many tokens, and what one leaves goes to the later ones."""
        turn, settings = self._turn, plan.target.route.recall
        scope = Scope(
            conversation=self._conversation,
            path=turn.history.unpruned_path,
            reader=turn.reader,
            checkpoint=plan.checkpoint,
            settings=settings,
            caller=turn.asked.caller,
            route=plan.target.name,
        )
        most = settings.tool_tokens or tool_result_share(plan.budget)
        tokens -= _RESULT_OVERHEAD * len(calls)
        lookups = []
        for place, call in enumerate(calls):
            share = min(most, max(tokens // (len(calls) - place), SMALLEST_TOOL_RESULT))
            answer = Answer(_NO_ROOM, Outcome.ERROR)
            if share <= tokens:
                with tracing.span(f"execute_tool {NAME}") as span:
                    span.set({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": NAME})
                    answer = await self._answerer.answer(call.text, scope, share, plan.memory)
                    span.set({"context_proxy.outcome": answer.outcome.value})
                tokens -= turn.reader.count(answer.text)
            lookups.append(
                Lookup(call.id, call.text, answer.text, answer.outcome.value, answer.stretches, answer.quotations)
            )
        return lookups

    async def _round(self, reply: Reply) -> Round:
        """With no results yet. The ledger fills in its figures."""
        tokens = await self._tokens_of(reply.items)
        return Round(
            items=reply.items, lookups=(), tokens=tokens, input_tokens=0, cached_tokens=0, output_tokens=tokens
        )

    async def _with_results(self, unanswered: Round, lookups: list[Lookup]) -> Round:
        one = unanswered._replace(lookups=tuple(lookups))
        return one._replace(tokens=one.tokens + await self._tokens_of(result_items(one, self._tool)))

    async def _tokens_of(self, items: list[Object]) -> int:
        turn = self._turn
        return await run_sized(
            lambda: sum(turn.adapter.read(item).tokens(turn.reader.count) for item in items),
            text_bytes=len(jsonio.dumps(items)),
        )
