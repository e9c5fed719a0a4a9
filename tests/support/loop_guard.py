"""Notices heavy work on the proxy's event loop, by its size and never by the clock.

The libraries that do the heavy work are wrapped: the tokenizer, the JSON codecs and SQLite. Each call adds the size of
what it handled to a tally, which starts at zero with every callback of the watched loop. Work in a thread is not
tallied, and neither is plain Python that calls none of these libraries.
"""

import asyncio
import json
import sqlite3
import sys
import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial, wraps
from typing import NamedTuple

import orjson
import tiktoken


class Work(NamedTuple):
    name: str
    most: int  # bytes or characters in one callback
    per_call: int  # so that many small calls add up as well


# Each bound is at least twice what the proxy means to do on its loop.
COUNTING = Work("counting tokens", most=200_000, per_call=50)
PARSING = Work("parsing JSON", most=5_000_000, per_call=500)
WRITING = Work("writing JSON", most=16_000_000, per_call=100)
SQLITE = Work("SQLite", most=500_000, per_call=50)


class _Callback(threading.local):
    tally = None  # a Counter, in the thread that is running a callback of the watched loop


_callback = _Callback()
_blocks = []


def take_blocks():
    """A description of each block since the last call."""
    taken = _blocks[:]
    del _blocks[: len(taken)]
    return taken


@contextmanager
def excused():
    """For start-up, when no request is waiting."""
    before = len(_blocks)
    yield
    del _blocks[before:]


def watch(loop):
    run = asyncio.Handle._run

    def run_tallied(handle):
        if handle._loop is not loop:
            return run(handle)
        _callback.tally = Counter()
        try:
            return run(handle)
        finally:
            _callback.tally = None

    asyncio.Handle._run = run_tallied
    for name in ("encode", "encode_ordinary"):
        _wrap(tiktoken.Encoding, name, COUNTING, lambda arguments, _: len(arguments[1]))
    for codec in (orjson, json):
        _wrap(codec, "loads", PARSING, lambda arguments, _: len(arguments[0]))
        _wrap(codec, "dumps", WRITING, lambda _, written: len(written))
    sqlite3.connect = partial(sqlite3.connect, factory=_Connection)


def _wrap(owner, name, work, size_of):
    original = getattr(owner, name)

    @wraps(original)
    def tallied(*arguments, **options):
        result = original(*arguments, **options)
        if _callback.tally is not None:
            _add(work, size_of(arguments, result))
        return result

    setattr(owner, name, tallied)
    # A module that was loaded first may have imported the function by name.
    for module in [module for path, module in sys.modules.items() if path.startswith("context_proxy")]:
        for alias in [alias for alias, value in vars(module).items() if value is original]:
            setattr(module, alias, tallied)


def _add(work, size):
    before = _callback.tally[work]
    _callback.tally[work] += size + work.per_call
    if before <= work.most < _callback.tally[work]:
        frames = [frame for frame in traceback.extract_stack() if "/context_proxy/" in frame.filename]
        place = " > ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames[-9:])
        _blocks.append(f"The event loop was blocked by {work.name}, past {work.most:,} in one callback: {place}")


def _tally_row(row):
    if _callback.tally is not None:
        values = row.values() if isinstance(row, dict) else row
        _add(SQLITE, sum(len(value) for value in values if isinstance(value, str | bytes)))
    return row


class _Connection(sqlite3.Connection):
    """Tallies the rows that go in and come out."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.row_factory = lambda _, row: _tally_row(row)

    def execute(self, sql, row=()):
        return super().execute(sql, _tally_row(row))

    def executemany(self, sql, rows):
        return super().executemany(sql, map(_tally_row, rows))
