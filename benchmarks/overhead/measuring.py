"""Puts the contenders through a schedule, and refuses figures for work that was not done."""

import asyncio
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field
from itertools import count, islice
from statistics import median

from benchmarks.overhead.chat import Chat, Habit
from benchmarks.overhead.client import BenchmarkError, Client, Timing, connect
from benchmarks.overhead.meters import cpu_seconds, rss_mb, settled_cpu_seconds
from benchmarks.overhead.servers import Server
from benchmarks.overhead.workloads import FRESH, Schedule, Workload

_LEAST_RECALLED = 0.9
_TURNS_PER_COMPRESSION = 33  # at most; fewer compressions than this would leave their cost out
_RESIDENTS_AT_ONCE = 8
_ROUNDS = 5


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[], AbstractContextManager[Server]]
    compresses: bool = False


@dataclass(frozen=True)
class Cost:
    requests: int
    cpu_ms: float
    p50_ms: float
    p99_ms: float
    first_token_ms: float
    seen: dict[str, int]


@dataclass(frozen=True)
class Rate:
    per_second: float
    slowest_seconds: float


@dataclass
class Result:
    start_seconds: float = 0
    idle_mb: float = 0
    loaded_mb: float = 0
    final_mb: float = 0
    costs: dict[str, Cost] = field(default_factory=dict)
    rates: dict[str, Rate] = field(default_factory=dict)


async def measure(contenders: Sequence[Contender], provider: Server, schedule: Schedule) -> dict[str, Result]:
    """All are kept running and take short turns, since a machine's speed drifts from one minute to the next."""
    results = {contender.name: Result() for contender in contenders}
    async with AsyncExitStack() as stack:
        entrants = []
        for contender in contenders:
            print(f"Starting: {contender.name}", file=sys.stderr)
            result, first, started = results[contender.name], Chat("first"), time.perf_counter()
            client = await stack.enter_async_context(connect(stack.enter_context(contender.start()), provider))
            await client.turn(first)
            result.start_seconds, result.idle_mb = time.perf_counter() - started, rss_mb(client.pid)
            await _move_in(client, schedule.residents, contender.compresses)
            result.loaded_mb = rss_mb(client.pid)
            entrants.append((client, contender.compresses, result))
        # The workloads alternate as well, since some are compared with each other.
        tallies = [
            (_Tally(client, workload), compresses, result)
            for workload in schedule.workloads
            for client, compresses, result in entrants
        ]
        for tally, _, _ in tallies:
            await tally.play(tally.workload.warm_up, counted=False)
        for number in range(_ROUNDS):
            print(f"Turns: round {number + 1} of {_ROUNDS}", file=sys.stderr)
            for tally, _, _ in tallies:
                await tally.play(len(range(number, tally.workload.turns, _ROUNDS)), counted=True)
        for tally, compresses, result in tallies:
            result.costs[tally.workload.name] = tally.cost(compresses)
        for crowd in schedule.crowds:
            print(f"Crowd: {crowd.name}", file=sys.stderr)
            for client, compresses, result in entrants:
                result.rates[crowd.name] = await _rate(client, crowd, schedule.crowd_seconds, compresses)
                result.final_mb = rss_mb(client.pid)
    return results


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


async def _move_in(client: Client, residents: Workload, compresses: bool) -> None:
    chats = [Chat(f"resident-{lane}", residents.messages) for lane in range(residents.lanes)]
    await client.seen()
    timings = await _one_turn_each(client, chats)
    await settled_cpu_seconds(client.pid)
    check(residents, timings, await client.seen(), compresses)


async def _one_turn_each(client: Client, chats: Sequence[Chat]) -> list[Timing]:
    slots = asyncio.Semaphore(_RESIDENTS_AT_ONCE)

    async def turn(chat: Chat) -> Timing:
        async with slots:
            return await client.turn(chat)

    return await asyncio.gather(*map(turn, chats))


class _Tally:
    """One contender's part in one workload."""

    def __init__(self, client: Client, workload: Workload) -> None:
        self._client, self.workload = client, workload
        self._turns = zip(*(workload.chats(lane) for lane in range(workload.lanes)), strict=True)
        self._timings: list[Timing] = []
        self._seen: Counter[str] = Counter()
        self._cpu = 0.0

    async def play(self, turns: int, counted: bool) -> None:
        if not turns:
            return
        client, workload, timings = self._client, self.workload, []
        await client.seen()
        before = cpu_seconds(client.pid)
        for chats in islice(self._turns, turns):
            asked = (client.turn(chat, workload.streamed, workload.pause_ms) for chat in chats)
            timings += await asyncio.gather(*asked) if workload.pause_ms else [await turn for turn in asked]
        cpu, seen = await settled_cpu_seconds(client.pid) - before, await client.seen()
        if counted:
            self._cpu, self._timings, self._seen = self._cpu + cpu, self._timings + timings, self._seen + seen

    def cost(self, compresses: bool) -> Cost:
        timings = self._timings
        check(self.workload, timings, self._seen, compresses)
        latencies = [1000 * timing.seconds for timing in timings]
        first_token = 1000 * median(timing.first_token for timing in timings)
        p50, p99 = median(latencies), percentile(latencies, 0.99)
        return Cost(len(timings), 1000 * self._cpu / len(timings), p50, p99, first_token, dict(self._seen))


async def _rate(client: Client, crowd: Workload, seconds: float, compresses: bool) -> Rate:
    """Each connection holds one conversation, and asks again as soon as it is answered."""
    timings: list[Timing] = []
    chats = [Chat(f"crowd-{crowd.messages}-{lane}", crowd.messages) for lane in range(crowd.lanes)]

    async def keep_asking(lane: int) -> None:
        for turn in count():
            if time.perf_counter() > started + seconds:
                return
            chat = Chat(f"crowd-fresh-{lane}-{turn}") if crowd.messages == FRESH else chats[lane]
            timings.append(await client.turn(chat))

    await _one_turn_each(client, chats)
    await settled_cpu_seconds(client.pid)
    await client.seen()
    started = time.perf_counter()
    await asyncio.gather(*map(keep_asking, range(crowd.lanes)))
    elapsed = time.perf_counter() - started
    check(crowd, timings, await client.seen(), compresses)
    return Rate(len(timings) / elapsed, max(timing.seconds for timing in timings))


def check(workload: Workload, timings: Sequence[Timing], seen: Counter[str], compresses: bool) -> None:
    requests, actions = len(timings), Counter(timing.action for timing in timings)
    rules = {"each request reaches the provider once": seen["chats"] == requests}
    if compresses and workload.overflows:
        growing_turns = workload.turns // (2 if workload.habit in (Habit.REGENERATES, Habit.AGENT) else 1)
        due = growing_turns // _TURNS_PER_COMPRESSION * workload.lanes
        rules["each request is compressed"] = actions["compressed"] == seen["compressed"] == requests
        rules["recall finds passages"] = seen["recalled"] >= _LEAST_RECALLED * requests
        rules["new summaries are made"] = min(seen["compressions"], seen["summariser_calls"]) >= due
    else:
        rules["no request is compressed"] = not seen["compressed"]
    if broken := [rule for rule, holds in rules.items() if not holds]:
        evidence = f"The replies said {dict(actions)} and the provider saw {dict(seen)}."
        raise BenchmarkError(f"In the workload '{workload.name}' it is not true that {broken[0]}. {evidence}")
