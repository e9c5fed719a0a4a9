"""How long `GET /context/usage` takes over a million requests.

Taking a million turns would need an hour, so they are booked by the store's own code, a conversation at a time, with no
messages or ledger. A report reads neither.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path

from benchmarks import contenders
from benchmarks.overhead.markdown import table, verdict
from context_proxy.store import opened, usage
from context_proxy.store.driver import Access, Query, Script
from context_proxy.store.usage import DAY_SECONDS, GROUPS, Account, Totals

_DAYS, _TENANTS, _ROUTES, _USERS = 365, 20, 5, 10_000
_REQUESTS_EACH = 10  # of a conversation
_CONVERSATIONS_AT_ONCE = 100
_CONVERSATION = Totals(
    requests=_REQUESTS_EACH, priced=_REQUESTS_EACH, costed=_REQUESTS_EACH, forwarded=40_000, cost=0.1
)


def _book(numbers: range, conversations: int, now: float) -> Script[None]:
    for number in numbers:
        chance = random.Random(number)
        user, when = chance.randrange(_USERS), now - (1 - number / conversations) * _DAYS * DAY_SECONDS
        tenant = f"tenant-{user % _TENANTS}"
        [(uid,)] = yield Query(
            """INSERT INTO cp_conversations (tenant, name, created, updated, messages, requests, cost, priced)
            VALUES (?, ?, ?, ?, 1, ?, ?, 3) RETURNING uid""",
            (tenant, str(number), when, when, _REQUESTS_EACH, chance.random()),
        )
        account = Account(uid, tenant, f"user-{user}", f"route-{chance.randrange(_ROUTES)}")
        yield from usage.add(account, when, _CONVERSATION)


async def _fill(url: str, requests: int) -> None:
    conversations, now = requests // _REQUESTS_EACH, time.time()
    async with opened(url) as store:
        for start in range(0, conversations, _CONVERSATIONS_AT_ONCE):
            numbers = range(start, min(start + _CONVERSATIONS_AT_ONCE, conversations))
            await store.run(partial(_book, numbers, conversations, now), Access.WRITE)


def _timed(url: str, requests: int) -> list[str]:
    started = time.perf_counter()
    with urllib.request.urlopen(url) as response:
        body = response.read()
    seconds = time.perf_counter() - started
    report = json.loads(body)
    if "total" in report and report["total"]["requests"] != requests:
        raise RuntimeError(f"{url} counted {report['total']['requests']:,} requests")
    return [url.partition("/context")[2], f"{len(report['data']):,}", f"{seconds:.2f}", verdict(seconds < 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--postgres", metavar="URL", help="an empty database to throw away, in place of SQLite")
    options = parser.parse_args()
    requests = options.requests - options.requests % _REQUESTS_EACH
    with tempfile.TemporaryDirectory() as folder:
        store = options.postgres or f"sqlite:///{Path(folder, 'usage.db')}"
        asyncio.run(_fill(store, requests))
        with contenders.running([{"name": "*"}], store) as url:
            address = url.removesuffix("/v1") + "/context/usage"
            rows = [_timed(address + query, requests) for query in (*(f"?by={by}" for by in GROUPS), "/conversations")]
    print(table(["Report", "Rows", "Seconds, the first time", "Under one"], rows))


if __name__ == "__main__":
    main()
