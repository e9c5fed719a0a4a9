"""`compression.max_tokens: auto`: compress when that lowers the bill, long before a limit demands it.

Keeping a history costs a little at every request, which reads it from the provider's cache. Compressing it costs a lot
once: the summariser reads what is folded, and what is kept is written to the cache anew. Nobody knows how long a
conversation will go on, so the rule is that of renting or buying: compress once the *rent*, which is what the removable
tokens have cost so far, has reached the price of removing them. For a history that grows steadily, that is also the
cheapest rhythm. With a cold cache there is nothing to wait for, since all of the prompt has to be written anyway.

`weigh` decides by the usual size of a compressed history. `fold` then makes the plan, which must really be smaller.
"""

from contextlib import suppress
from enum import IntEnum

from context_proxy.errors import ProxyError
from context_proxy.history.message import Role
from context_proxy.immutable import replace
from context_proxy.planning.budget import LEFT_ALONE
from context_proxy.planning.checkpoint import OPENING, Checkpoint, Record
from context_proxy.prompt.draft import Draft
from context_proxy.protocols.cache_marks import HOUR, asked_lifetime
from context_proxy.providers.model_profile import Prices
from context_proxy.settings.schema import has_summariser
from context_proxy.summaries.jobs import size_in_transcript

_MOST_KEPT = 0.75  # of the history. To remove less, even a cold cache is no reason
_LEAST_WHILE_WARM = 24_000  # tokens of history. Sooner saves little more, and the model lacks more
_MARKED_MESSAGES = 3  # a client that caches its history has a mark among its last few
# What is written, as a share of the summary's room and of the folded text.
_SUMMARY_SHARE = 0.25
_NOTES_SHARE = 0.2


class Cache(IntEnum):
    """What the provider's cache holds of a history. The numbers are stored."""

    WARM = 0
    EXPIRED = 1
    UNKNOWN = 2  # the proxy has not seen the history before
    UNUSED = 3  # the provider has been seen to keep none of it


class Weighing(Record, frozen=True):
    """Why a history was compressed for the sake of the bill, or was not."""

    kind = "auto"
    cache: Cache
    history: int  # tokens, beside the instructions and tools
    kept: int  # what a compression leaves of them
    rent: float  # dollars
    price: float
    is_done: bool = False  # this request was compressed

    @property
    def is_cold(self) -> bool:
        return self.cache in (Cache.EXPIRED, Cache.UNKNOWN)

    @property
    def pays(self) -> bool:
        if self.kept > self.history * _MOST_KEPT or (self.cache is Cache.WARM and self.history < _LEAST_WHILE_WARM):
            return False
        return self.is_cold or self.rent >= self.price

    def reason(self) -> str:
        """As the inspector tells it."""
        change = f"{self.history:,} tokens of history to about {self.kept:,}"
        if self.kept > self.history * _MOST_KEPT:
            return f"Compressing {change} would gain too little."
        if self.is_cold:
            state = "The provider's cache had expired" if self.cache is Cache.EXPIRED else "The history was new"
            return f"{state}, so compressing {change} lost no cache."
        if self.cache is Cache.WARM and self.history < _LEAST_WHILE_WARM:
            return f"The cache is warm, so {self.history:,} tokens of history are kept as the model's working set."
        outcome = "it was done" if self.is_done else "it is due" if self.pays else "it can wait"
        sums = f"costs about ${self.price:.4f}, and keeping the rest has cost ${self.rent:.4f}"
        return f"Compressing {change} {sums}, so {outcome}."


async def weigh(draft: Draft) -> None:
    """While the cache is warm there is no hurry, so the first request for which it pays goes as it is.

    The summary is then written in the background, and the first request after that is compressed.
    """
    if draft.rounds:  # they keep the decision of the turn's first
        draft.checkpoint = draft.checkpoint.with_records(Weighing, draft.before_fold.of(Weighing))
    elif weighing := _weighed(draft):
        is_ready = is_due(draft.previous) and not draft.services.summaries.is_busy(draft.turn.conversation)
        draft.saves_by_folding = weighing.pays and (weighing.is_cold or is_ready)
        draft.checkpoint = draft.checkpoint.with_records(Weighing, {OPENING: weighing})


def is_due(checkpoint: Checkpoint) -> bool:
    """Whether its request has left a compression to the next."""
    weighing = checkpoint.of(Weighing).get(OPENING)
    return weighing is not None and weighing.pays and not weighing.is_done


def cheaper_of(draft: Draft, *, held: Checkpoint, plan: Checkpoint) -> Checkpoint:
    """The plan, unless it has to keep nearly everything."""
    weighing = replace(held.of(Weighing)[OPENING], kept=plan.occupied_tokens(draft.path))
    draft.saves_by_folding = weighing.pays
    return (plan if weighing.pays else held).with_records(Weighing, {OPENING: replace(weighing, is_done=weighing.pays)})


def has_expired(draft: Draft, now: float) -> bool:
    """Whether the provider has dropped what the previous request left in its cache."""
    if draft.previous_request is None:
        return True
    idle = now - draft.previous_request.time
    # A request can only ask for longer, so most need not be read for that.
    return idle > (draft.target.route.cache_seconds or draft.profile.cache_seconds) and idle > _lifetime(draft)


def helper_prices(draft: Draft, route: str | None) -> Prices | None:
    """Those of the route that the settings name for the proxy's own calls, or else the conversation's."""
    if route is None or route == draft.target.name:
        return draft.profile.prices
    with suppress(ProxyError):  # the call itself reports that
        return draft.services.providers.resolve(route).profile.prices
    return None


def helpers_dollars(draft: Draft, *, folded: int, written: float, more_read: int = 0) -> float:
    """What it costs to summarise so many tokens, and to note them. A helper with no price has the conversation's."""
    route, own, dollars = draft.target.route, draft.profile.prices, 0.0
    if has_summariser(route) and (writer := helper_prices(draft, route.summary.route) or own):
        dollars += (folded + more_read) * writer.input + written * writer.output
    if route.recall.notes_route and (writer := helper_prices(draft, route.recall.notes_route) or own):
        dollars += folded * (writer.input + _NOTES_SHARE * writer.output)
    return dollars


def _weighed(draft: Draft) -> Weighing | None:
    """None if the route is not `auto`, or the history is short."""
    held, path, prices, keeps = draft.checkpoint, draft.path, draft.profile.prices, draft.limits.keeps
    if keeps is None or prices is None or draft.folds_all:
        return None
    is_long = draft.turn.history.totals.tokens_in(path, held.start) >= LEFT_ALONE
    if not is_long or (history := held.occupied_tokens(path)) < LEFT_ALONE:
        return None
    essentials = draft.focus.essentials()
    standing = sum(held.tokens_of(path[index]) for index in held.pins.keys() - essentials)
    kept = standing + max(keeps, sum(held.tokens_of(path[index]) for index in essentials))

    cache = _cache_of(draft)
    if cache is Cache.UNUSED:
        prices = prices._replace(cache_read=prices.input, cache_write=prices.input)
    elif prices.cache_write > prices.input and _asked_lifetime(draft) == HOUR:
        prices = prices.for_an_hour()
    rent, folded = _rent(draft, prices, removable=history - kept)
    return Weighing(cache, history, kept, round(rent, 6), round(_price(draft, prices, kept, folded), 6))


def _rent(draft: Draft, prices: Prices, *, removable: int) -> tuple[float, int]:
    """What this request and those before it paid for tokens that could have gone, and how many a summariser would read.

    Going back, each request had fewer of them. The one after the last compression had none, so the walk ends there.
    """
    held, path, size_of = draft.checkpoint, draft.path, size_in_transcript(draft.target.route)
    # A history that is still whole is spared the passages that each question would get.
    passages = 0 if held.can_recall or draft.memory else draft.limits.recall_tokens * prices.cache_write
    rent, folded, role_after = 0.0, 0, Role.ASSISTANT
    for message in reversed(path[held.cut :]):
        if removable <= 0:
            break
        if role_after is Role.ASSISTANT and message.role is not Role.ASSISTANT:  # a request ended here
            rent += max(removable * prices.cache_read - (passages if message.role is Role.USER else 0), 0)
        removable -= held.tokens_of(message)
        folded += size_of(message)
        role_after = message.role
    return rent, folded


def _price(draft: Draft, prices: Prices, kept: int, folded: int) -> float:
    rewritten = kept
    if draft.turn.request.tools and not draft.checkpoint.can_recall:
        # The first compression adds the recall tool. Only Claude's cache can be kept up to there: see render.py.
        rewritten += draft.fixed_tokens - (draft.tool_tokens if draft.profile.family.needs_cache_marks else 0)
    helpers = helpers_dollars(draft, folded=folded, written=draft.limits.summary_tokens * _SUMMARY_SHARE)
    return rewritten * (prices.cache_write - prices.cache_read) + helpers


def _cache_of(draft: Draft) -> Cache:
    before = draft.previous_request
    if before is None:
        return Cache.UNKNOWN
    if has_expired(draft, draft.services.clock()):
        return Cache.EXPIRED
    is_unused = before.bill and not (before.is_estimate or before.cached_tokens or before.bill.caches_history)
    return Cache.UNUSED if is_unused else Cache.WARM


def _lifetime(draft: Draft) -> float:
    return draft.target.route.cache_seconds or _asked_lifetime(draft) or draft.profile.cache_seconds


def _asked_lifetime(draft: Draft) -> int | None:
    turn = draft.turn
    return asked_lifetime(turn.request.body, [turn.item(message.index) for message in turn.path[-_MARKED_MESSAGES:]])
