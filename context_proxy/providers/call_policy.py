"""When the proxy's own calls are made, how many at once, and how long each may take.

Summaries, index notes, query words and embeddings each have a `Lane` to their model, and the same rules hold in all:

- After a failure the lane rests. What a provider says of a credential, by a `Retry-After` or by refusing it, rests
  every lane to that model with that credential.
- A timeout doubles the time allowed, up to the route's `timeout`, so that a slow model finishes and a hung call ends.
- A server may answer one call at a time and queue the rest. So a call's time starts again when one ahead of it is
  answered. A call that needed this, or timed out, halves the calls at once, and one that is on time adds one.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from context_proxy.providers.helper_model import ModelDownError
from context_proxy.providers.upstream import Caller, Target
from context_proxy.telemetry.logs import DegradedMode

# Shares a bounded number of model calls between tenants.
#
# A slot that comes free goes to a call that a request is waiting for, if there is one. Among equals it goes to the
# tenant that holds the fewest, then to the one that was served longest ago, and then to that tenant's oldest call. A
# call is ranked at that moment and not when it joins the queue, so a job moves up as soon as a request starts to wait
# for it. No slot stands idle while a call is queued, and none is taken away.

# After this long a background call ranks with the awaited ones, or a busy tenant could keep others degraded for ever.
_OVERDUE_SECONDS = 30.0


class Claim(NamedTuple):
    tenant: str
    is_awaited: Callable[[], bool] = lambda: False


class FairSlots:
    def __init__(self, most: int, at_first: int | None = None) -> None:
        self._most = most
        self._size = min(at_first or most, most)
        self._queue: dict[asyncio.Event, tuple[Claim, float]] = {}  # oldest first, each with the time that it came
        self._held: Counter[str] = Counter()
        self._last_served: dict[str, float] = {}  # forgotten whenever the queue is empty

    def narrow(self) -> None:
        """Halve the slots. The calls that hold one go on."""
        self._size = max(self._size // 2, 1)

    def widen(self) -> None:
        self._size = min(self._size + 1, self._most)
        self._hand_out()

    @asynccontextmanager
    async def hold(self, claim: Claim) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._queue[granted] = claim, time.monotonic()
        self._hand_out()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._held -= Counter([claim.tenant])  # this also drops a tenant that holds none
                self._hand_out()
            else:
                del self._queue[granted]

    def _hand_out(self) -> None:
        now = time.monotonic()

        def rank(call: asyncio.Event) -> tuple[bool, int, float]:
            claim, queued = self._queue[call]
            can_wait = not claim.is_awaited() and now - queued < _OVERDUE_SECONDS
            return can_wait, self._held[claim.tenant], self._last_served.get(claim.tenant, 0.0)

        while self._queue and self._held.total() < self._size:
            call = min(self._queue, key=rank)
            claim, _ = self._queue.pop(call)
            self._held[claim.tenant] += 1
            self._last_served[claim.tenant] = now
            call.set()
        if not self._queue:
            self._last_served.clear()


# A pause after a failure, which doubles while the failures go on.

FIRST_SECONDS = 1.0
LONGEST_SECONDS = 30.0
LONGEST_RETRY_AFTER = 3600.0  # a provider that asks for more is tried again after this long


class Backoff:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._until = 0.0

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def fail(self) -> None:
        if self.waiting:
            return  # calls that ran side by side count as one failure
        self._seconds = min(max(self._seconds * 2, FIRST_SECONDS), LONGEST_SECONDS)
        self.wait(self._seconds)

    def wait(self, seconds: float) -> None:
        """Pause for at least so long from now."""
        self._until = max(self._until, time.monotonic() + min(seconds, LONGEST_RETRY_AFTER))

    def succeed(self) -> None:
        self._seconds = 0.0


_SETTINGS = {
    DegradedMode.SUMMARISER: "summary.route to a route with an API key that is accepted, or to none",
    DegradedMode.NOTES: "recall.notes_route to a route with an API key that is accepted",
    DegradedMode.QUERY_WORDS: "recall.query_route to a route with an API key that is accepted",
    DegradedMode.EMBEDDING: "recall.embedding_route to a route with an API key that is accepted",
}
_REMEMBERED = 1024
_FIRST_SLOTS = 2  # at an address that is not a vendor's own, until it has shown that it keeps up
_LITELLM_LOADING_SECONDS = 30
_OVERTAKING_SECONDS = 1.0  # calls that are sent this close together may reach the server in any order


class RestingError(ModelDownError):
    """The call was not made, because of a failure that has been reported."""


@dataclass(slots=True)
class Health:
    """How one model has behaved at one kind of call. One that is too slow for query words may still write notes."""

    backoff: Backoff = field(default_factory=Backoff)
    seconds: float = 0.0  # what its timeouts have raised the time allowed to
    rejections: int = 0  # of its replies, in a row
    scale: float | None = None  # its count over ours, as its last refusal or `usage` showed


class _OpenCall(Struct, frozen=True, eq=False):
    place: str
    sent: float
    seconds: float
    timeout: asyncio.Timeout


class Lane(Struct, frozen=True):
    """One kind of call to one model, on one caller's behalf."""

    failure: DegradedMode
    target: Target
    caller: Caller
    health: Health
    slots: FairSlots  # a background call holds one around `call`
    account: Backoff
    open_calls: set[_OpenCall]  # in every lane

    @property
    def is_resting(self) -> bool:
        return self.health.backoff.waiting or self.account.waiting

    @asynccontextmanager
    async def call(self, seconds: float, *, is_urgent: bool = False) -> AsyncIterator[None]:
        """Around one call. An urgent one holds up a request, so it gets no more than `seconds`, whatever happens.

        Raises ModelDownError. Only the caller can judge a reply, so it tells `health.backoff` of a success.
        """
        if self.is_resting:
            raise RestingError("it is being left alone")
        if not is_urgent:
            seconds = max(seconds, min(self.health.seconds, self.target.route.timeout))
        try:
            async with asyncio.timeout(seconds) if is_urgent else self._in_turn(seconds):
                yield
        except TimeoutError:
            self.health.backoff.fail()
            raise ModelDownError(f"no reply in {seconds:g} seconds") from None
        except ModelDownError as error:
            self.health.backoff.fail()
            if self._refuses_credential(error):
                self.account.wait(LONGEST_RETRY_AFTER)
                advice = f"It is not asked with this credential for an hour. Set {_SETTINGS[self.failure]}"
                raise ModelDownError(f"{error}. {advice}") from None
            self.account.wait(error.retry_after or 0)
            raise

    @asynccontextmanager
    async def _in_turn(self, seconds: float) -> AsyncIterator[None]:
        allowed = seconds if self.target.direct else seconds + _LITELLM_LOADING_SECONDS
        now = asyncio.get_running_loop().time
        own = _OpenCall(self.target.place, now(), allowed, asyncio.timeout(allowed))
        self.open_calls.add(own)
        try:
            async with own.timeout:
                yield
        except TimeoutError:
            self.health.seconds = max(self.health.seconds, seconds * 2)
            self.slots.narrow()
            raise
        finally:
            self.open_calls.remove(own)

        for other in self.open_calls:
            is_behind = other.place == own.place and other.sent > own.sent - _OVERTAKING_SECONDS
            if is_behind and not other.timeout.expired():
                other.timeout.reschedule(now() + other.seconds)
        if now() - own.sent > allowed:
            self.slots.narrow()
        else:
            self.slots.widen()

    def _refuses_credential(self, error: ModelDownError) -> bool:
        """A subscription is for its own program's prompts. Anthropic refuses others with a bare 429."""
        if error.status != 429:
            return error.status in (401, 403)
        key = _credential(self.target, self.caller) or ""
        is_chatgpt = self.target.route.forward_key and "chatgpt-account-id" in self.caller.headers
        return error.retry_after is None and (key.startswith("sk-ant-oat") or is_chatgpt)


class CallPolicy:
    def __init__(self, concurrency: int) -> None:
        """`concurrency` is the most calls for summaries at once on one route. Other kinds get half as many."""
        self._concurrency = concurrency
        self._health: LRUCache[object, Health] = LRUCache(_REMEMBERED)
        self._accounts: LRUCache[object, Backoff] = LRUCache(_REMEMBERED)
        self._slots: dict[tuple[DegradedMode, str], FairSlots] = {}
        self._open_calls: set[_OpenCall] = set()

    def lane(self, failure: DegradedMode, target: Target, caller: Caller) -> Lane:
        """`failure` names the kind of call."""
        account = *target.account(caller), target.place, hash((_credential(target, caller), target.secrets))
        route = failure, target.route.name
        if route not in self._slots:
            most = self._concurrency if failure is DegradedMode.SUMMARISER else max(self._concurrency // 2, 1)
            is_vendors = target.api_base == target.traits.api_base and not target.traits.is_self_hosted
            self._slots[route] = FairSlots(most, at_first=most if is_vendors else _FIRST_SLOTS)
        return Lane(
            failure,
            target,
            caller,
            health=self._health.setdefault((failure, account), Health()),
            slots=self._slots[route],
            account=self._accounts.setdefault(account, Backoff()),
            open_calls=self._open_calls,
        )


def _credential(target: Target, caller: Caller) -> str | None:
    return caller.provider_key if target.route.forward_key else target.api_key
