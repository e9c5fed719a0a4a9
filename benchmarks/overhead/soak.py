"""Holds the proxy under a steady mixed load, to show whether its memory levels off."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path
from statistics import linear_regression

import uvloop

from benchmarks.overhead import servers
from benchmarks.overhead.chat import Chat
from benchmarks.overhead.client import FAILURES, BenchmarkError, Client, connect
from benchmarks.overhead.meters import cpu_seconds, hardware, rss_mb

_PER_SECOND = 20
_REGULARS, _VISITORS = 10, 200  # the regulars stay and grow long; each new visitor replaces the oldest
_REGULAR_SHARE, _ARRIVAL_SHARE = 0.3, 0.1
_STREAMED_SHARE, _HANG_UP_SHARE = 0.25, 0.05
_PASTS = (0, 0, 100, 150, 400)  # messages that a visitor arrives with; compression begins at about 170
_LONGEST = 2000
_PAUSE_MS = 5
_FLAT_SHARE = 0.03  # memory is flat if it stays within this over the second half


class Load:
    """A conversation is out of its pool while it takes a turn, so the turns in flight are bounded too."""

    def __init__(self, client: Client) -> None:
        self.outcomes: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.slowest = 0.0
        self._client, self._chance, self._numbers = client, random.Random(0), count()
        self._regulars = [self._new() for _ in range(_REGULARS)]
        self._visitors = [self._new() for _ in range(_VISITORS)]

    async def step(self) -> None:
        regular = self._chance.random() < _REGULAR_SHARE
        if not (pool := self._regulars if regular else self._visitors):
            self.errors["Every conversation was still waiting for a reply."] += 1
            return
        arrives = not regular and self._chance.random() < _ARRIVAL_SHARE
        chat = pool.pop(0 if arrives else self._chance.randrange(len(pool)))
        if arrives or chat.messages > _LONGEST:
            chat = self._new()
        try:
            self.outcomes[await self._turn(chat)] += 1
        except FAILURES as error:
            self.errors[repr(error)] += 1
        pool.append(chat)

    def _new(self) -> Chat:
        number = next(self._numbers)
        return Chat(f"soak-{number}", self._chance.choice(_PASTS), named=number % 4 > 0)

    async def _turn(self, chat: Chat) -> str:
        draw = self._chance.random()
        if draw < _HANG_UP_SHARE:
            await self._client.hang_up(chat, _PAUSE_MS)
            return "hung up"
        streamed = draw < _HANG_UP_SHARE + _STREAMED_SHARE
        timing = await self._client.turn(chat, streamed, _PAUSE_MS if streamed else 0)
        self.slowest = max(self.slowest, timing.first_token)
        if timing.action == "degraded":
            raise BenchmarkError("A request went out degraded.")
        return timing.action


async def soak(folder: Path, seconds: int, cache_mb: float | None) -> bool:
    """Whether it ran with no error."""
    with (
        servers.provider(folder / "provider") as provider,
        servers.proxy(folder / "proxy", provider, cache_mb=cache_mb) as server,
    ):
        async with connect(server, provider) as client, asyncio.TaskGroup() as turns:
            load, memory = Load(client), []
            due, cpu = time.monotonic(), cpu_seconds(server.pid)
            print("| Minute | RSS, MB | Requests | Errors |\n|---|---|---|---|")
            for second in range(1, seconds + 1):
                for _ in range(_PER_SECOND):
                    turns.create_task(load.step())
                    # Time lost to a pause of the machine is not made up in a burst.
                    due = max(due + 1 / _PER_SECOND, time.monotonic())
                    await asyncio.sleep(due - time.monotonic())
                memory.append(rss_mb(server.pid))
                if second % 60 == 0 or second == seconds:
                    counts = f"{second * _PER_SECOND:,} | {load.errors.total()}"
                    print(f"| {second / 60:.3g} | {memory[-1]:.1f} | {counts} |", flush=True)
            share = (cpu_seconds(server.pid) - cpu) / seconds
    half = memory[seconds // 2 - 1 :]
    slope, growth = 60 * linear_regression(range(len(half)), half).slope, half[-1] - half[0]
    print(f"\nSecond half: {growth:+.1f} MB ({growth / half[0]:+.1%}); the fitted trend is {slope:+.2f} MB a minute.")
    spread = max(half) / min(half) - 1
    verdict = "Flat" if spread <= _FLAT_SHARE else "Not flat"
    print(f"{verdict}: RSS was {min(half):.1f} to {max(half):.1f} MB, {spread:.1%} against {_FLAT_SHARE:.0%} allowed.")
    print(f"Errors: {load.errors.total()}. Outcomes: {dict(load.outcomes)}. The proxy used {share:.0%} of a core.")
    print(f"The longest wait for a first token was {load.slowest:.2f} s.\n{hardware()}.")
    for error, times in load.errors.most_common(5):
        print(f"{times} times: {error}", file=sys.stderr)
    return not load.errors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="default: 20")
    parser.add_argument("--cache-mb", type=float, help="server.cache_mb; a small cache fills in a short soak")
    options = parser.parse_args()
    minutes = options.minutes
    if not 0.1 <= minutes <= 24 * 60:
        parser.error("--minutes must be between 0.1 and 1440")
    with tempfile.TemporaryDirectory(prefix="soak-") as place:
        sys.exit(0 if uvloop.run(soak(Path(place), round(minutes * 60), options.cache_mb)) else 1)


if __name__ == "__main__":
    main()
