"""What `recall.scope: user` costs a user with 1,000 conversations, against one with ten, and what it costs others."""

import argparse
import asyncio
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.overhead import servers
from benchmarks.overhead.chat import Chat
from benchmarks.overhead.client import BenchmarkError, Client, Timing, connect
from benchmarks.overhead.markdown import figure, table, verdict
from benchmarks.overhead.meters import hardware, rss_mb, settled_cpu_seconds
from benchmarks.overhead.servers import Server

_CONVERSATIONS = {"light": 10, "heavy": 1000}  # by user
_MESSAGES = 50
_ROUNDS, _TURNS = 5, 20  # the users alternate, so that a noisy moment falls on both
_NEIGHBOUR_PAUSE_MS = 5
_numbers = count()


class _Remembering(Chat):
    """Each question is a short one about the past, so that every turn pays for a search and for its passages."""

    def __init__(self, user: str) -> None:
        super().__init__(f"{user}-asks-{next(_numbers)}", user=user)

    def question(self) -> str:
        return "Do you remember " + " ".join(super().question().lower().split()[-10:])


async def _cold_turn(client: Client) -> list[list[str]]:
    async def neighbour() -> Timing:
        return await client.turn(Chat(f"neighbour-{next(_numbers)}"), streamed=True, pause_ms=_NEIGHBOUR_PAUSE_MS)

    await neighbour()
    alone = [await neighbour() for _ in range(3)]
    before = rss_mb(client.pid)
    cold = asyncio.create_task(client.turn(_Remembering("heavy")))
    beside = []
    while not cold.done():
        beside.append(await neighbour())
    gaps = [figure(1000 * max(stream.longest_gap for stream in streams)) for streams in (beside, alone)]
    return [
        ["A cold turn with 1,000", f"{cold.result().seconds:.1f} s, {rss_mb(client.pid) - before:.0f} MB", ""],
        ["Longest gap in another client's stream", f"{gaps[0]} ms meanwhile, {gaps[1]} ms otherwise", ""],
    ]


async def _warm_turns(client: Client, label: str, next_chats: Callable[[str], list[Chat]]) -> list[str]:
    milliseconds: dict[str, list[float]] = {user: [] for user in _CONVERSATIONS}
    for user in list(_CONVERSATIONS) * _ROUNDS:
        await client.turn(_Remembering(user))
        before = await settled_cpu_seconds(client.pid)
        timings = [await client.turn(chat) for chat in next_chats(user)]
        milliseconds[user].append(1000 * (await settled_cpu_seconds(client.pid) - before) / len(timings))
        if sum(timing.action == "compressed" for timing in timings) < 0.9 * len(timings):
            raise BenchmarkError(f"Too few turns of the {user} user got passages.")
    light, heavy = (median(milliseconds[user]) for user in _CONVERSATIONS)
    return [
        label,
        f"{figure(heavy)} against {figure(light)} ms: {heavy / light:.2f} times",
        verdict(heavy <= 2 * light),
    ]


async def _measure(folder: Path, provider: Server, store: str) -> list[list[str]]:
    with servers.proxy(folder, provider, store) as server:
        async with connect(server, provider) as client:
            for user, conversations in _CONVERSATIONS.items():
                for number in range(conversations):
                    await client.turn(Chat(f"{user}-{number}", _MESSAGES - 2, user=user))
    with servers.proxy(folder, provider, store, scope="user") as server:
        async with connect(server, provider) as client:
            return [
                *await _cold_turn(client),
                await _warm_turns(client, "CPU of a later turn", lambda user: [_Remembering(user)] * _TURNS),
                await _warm_turns(
                    client, "CPU of a first turn", lambda user: [_Remembering(user) for _ in range(_TURNS)]
                ),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead.memory", description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="a database to throw away, in place of SQLite")
    store = parser.parse_args().postgres or servers.DEFAULT_STORE
    with tempfile.TemporaryDirectory(prefix="memory-") as place, servers.provider(Path(place, "provider")) as provider:
        rows = uvloop.run(_measure(Path(place, "proxy"), provider, store))
    print(table(["Figure", "Measured", "At most twice"], rows), f"{hardware()}.", sep="\n\n")


if __name__ == "__main__":
    main()
