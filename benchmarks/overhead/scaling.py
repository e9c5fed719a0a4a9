"""Checks that a turn's time, the store's size and other people's streams do not suffer as a history grows."""

import argparse
import asyncio
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import mean, median

import asyncpg
import uvloop

from benchmarks.overhead import servers
from benchmarks.overhead.chat import Chat
from benchmarks.overhead.client import FAILURES, BenchmarkError, Client, Timing, allow_many_sockets, connect
from benchmarks.overhead.markdown import figure, table, verdict
from benchmarks.overhead.measuring import check
from benchmarks.overhead.meters import hardware, rss_mb, settled_cpu_seconds
from benchmarks.overhead.servers import Server
from benchmarks.overhead.workloads import WARM_UP_TURNS, Workload

Rows = list[list[str]]
_APPEND_SIZES, _APPEND_TURNS = (4000, 40_000), 200
_RESENT_TURNS, _TYPICAL_TURNS = 2000, 20
_COLD_MESSAGES, _COLD_TOKENS, _NEIGHBOUR_PAUSE_MS = 27_000, 1_000_000, 5
_STREAMS, _STREAM_PAUSE_MS = 1000, 100


@asynccontextmanager
async def _new_proxy(folder: Path, provider: Server) -> AsyncIterator[Client]:
    with servers.proxy(folder, provider) as server:
        async with connect(server, provider) as client:
            await client.seen()
            yield client


async def append_turns(folder: Path, provider: Server) -> Rows:
    """The two conversations alternate, so that a noisy moment falls on both."""
    chats = [Chat(f"append-{size}", size) for size in _APPEND_SIZES]
    async with _new_proxy(folder, provider) as client:
        stored = []
        for chat in chats:
            stored.append((await client.turn(chat)).original_tokens)
            chat.append_from_now_on()
            await settled_cpu_seconds(client.pid)
        for chat in chats * WARM_UP_TURNS:
            await client.turn(chat)
        await client.seen()
        timings = [await client.turn(chat) for chat in chats * _APPEND_TURNS]
        check(Workload(_APPEND_SIZES[0], _APPEND_TURNS, len(chats)), timings, await client.seen(), compresses=True)
    if any(timing.original_tokens <= tokens for timing, tokens in zip(timings[-2:], stored, strict=True)):
        raise BenchmarkError("The appended turns did not continue the stored histories.")
    rows = []
    for name, average in (("median", median), ("mean", mean)):
        short, long = (average([1000 * timing.seconds for timing in timings[lane::2]]) for lane in (0, 1))
        label = f"Append-mode turn at {_APPEND_SIZES[1]:,} stored messages against {_APPEND_SIZES[0]:,}, {name}"
        measured = f"{figure(long)} against {figure(short)} ms: {long / short:.2f} times"
        rows.append([label, measured, "at most 2", verdict(long <= 2 * short)])
    return rows


async def store_size(folder: Path, provider: Server) -> Rows:
    def size() -> int:
        """Without the room that is set aside for deletes, which does not grow."""
        files = folder.glob(f"{servers.STORE_FILE}*")
        return sum(file.stat().st_size for file in files if not file.name.endswith("-reserve"))

    chat = Chat("resent")
    async with _new_proxy(folder, provider) as client:
        timings = [await client.turn(chat) for _ in range(_RESENT_TURNS)]
        if timings[-1].action != "compressed":
            raise BenchmarkError(f"The resent conversation ended as '{timings[-1].action}', not 'compressed'.")
        await settled_cpu_seconds(client.pid)
        running = size()
    said = chat.text_bytes
    return [
        [
            f"Store after {_RESENT_TURNS:,} resent turns, {when}",
            f"{stored / 1e6:.2f} MB for {said / 1e6:.2f} MB of text: {stored / said:.2f} times",
            "at most 5; aim 3",
            verdict(stored <= 5 * said),
        ]
        for when, stored in (("after a clean stop", size()), ("while running, with its WAL", running))
    ]


async def postgres_size(folder: Path, provider: Server, url: str) -> Rows:
    chats = [Chat(f"sized-{number}") for number in range(_RESENT_TURNS // _TYPICAL_TURNS)]
    with servers.proxy(folder, provider, url) as server:
        async with connect(server, provider) as client:
            for chat in chats * _TYPICAL_TURNS:
                await client.turn(chat)
    database = await asyncpg.connect(url)
    size = await database.fetchval("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
    await database.close()
    each = (
        f"{size / _RESENT_TURNS:,.0f} bytes a turn, for {sum(c.text_bytes for c in chats) / _RESENT_TURNS:.0f} of text"
    )
    return [[f"PostgreSQL after {len(chats)} conversations of {_TYPICAL_TURNS} turns, with indexes", each, "", ""]]


async def cold_history(folder: Path, provider: Server) -> Rows:
    cold = Chat("cold", _COLD_MESSAGES)
    async with _new_proxy(folder, provider) as client:

        async def neighbour(name: str) -> Timing:
            return await client.turn(Chat(name), streamed=True, pause_ms=_NEIGHBOUR_PAUSE_MS)

        async def arrive() -> Timing:
            await asyncio.sleep(0.2)  # in the middle of a stream
            return await client.turn(cold)

        await neighbour("warm-up")
        arrival = asyncio.create_task(arrive())
        beside: list[Timing] = []
        while not arrival.done():
            beside.append(await neighbour(f"beside-{len(beside)}"))
        timing = arrival.result()
        await settled_cpu_seconds(client.pid)
        alone = [await neighbour(f"alone-{number}") for number in range(len(beside))]
    if timing.original_tokens < _COLD_TOKENS:
        raise BenchmarkError(f"The cold history had only {timing.original_tokens:,} tokens.")
    gaps = [figure(1000 * max(stream.longest_gap for stream in streams)) for streams in (beside, alone)]
    label = f"Longest gap in another client's stream, paced at {_NEIGHBOUR_PAUSE_MS} ms"
    return [
        [f"A cold history of {timing.original_tokens:,} tokens", f"{timing.action} in {timing.seconds:.1f} s", "", ""],
        [label, f"{gaps[0]} ms meanwhile, {gaps[1]} ms with no such request", "", ""],
    ]


async def many_streams(folder: Path, provider: Server) -> Rows:
    errors: Counter[str] = Counter()
    async with _new_proxy(folder, provider) as client:

        async def stream(number: int) -> None:
            try:
                await client.turn(Chat(f"stream-{number}"), streamed=True, pause_ms=_STREAM_PAUSE_MS)
            except FAILURES as error:
                errors[repr(error)] += 1

        await asyncio.gather(*map(stream, range(_STREAMS)))
        most, memory = (await client.seen())["most_streams"], rss_mb(client.pid)
    for error, times in errors.most_common(5):
        print(f"{times} times: {error}", file=sys.stderr)
    label = f"{_STREAMS:,} streams, paced at {_STREAM_PAUSE_MS} ms"
    measured = f"{errors.total()} errors, {most:,} open at once, RSS {memory:.0f} MB afterwards"
    return [[label, measured, "no error", verdict(not errors and most == _STREAMS)]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead.scaling", description=__doc__)
    parser.add_argument(
        "--postgres", metavar="URL", help="an empty database to throw away, for the size of a turn there"
    )
    postgres = parser.parse_args().postgres
    allow_many_sockets()
    rows: Rows = []
    with tempfile.TemporaryDirectory(prefix="scaling-") as place, servers.provider(Path(place, "provider")) as provider:
        for experiment in (append_turns, store_size, cold_history, many_streams):
            print(f"{experiment.__name__}...", file=sys.stderr)
            rows += uvloop.run(experiment(Path(place, experiment.__name__), provider))
        rows += uvloop.run(postgres_size(Path(place, "postgres"), provider, postgres)) if postgres else []
    print(table(["Figure", "Measured", "Target", ""], rows), f"{hardware()}.", sep="\n\n")


if __name__ == "__main__":
    main()
