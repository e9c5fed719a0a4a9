"""context-proxy conversations"""

import asyncio
import json
import sys
import time
from argparse import Namespace

from context_proxy.app import App, load_settings
from context_proxy.cli import saved, tables
from context_proxy.errors import UsageError
from context_proxy.history.conversation import ConversationKey
from context_proxy.service.archive import Archive, describe
from context_proxy.store.sqlite import SqliteStore
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object
from context_proxy.web.access import ADMIN, ANONYMOUS

_LATEST_REQUESTS = 20


def run(options: Namespace) -> None:
    app = App(load_settings(options.config))
    store = app.means.store
    if isinstance(store, SqliteStore) and not store.path.exists() and options.action not in ("import", "list"):
        raise UsageError(f"There is no store at {store.path}. Run this where the proxy runs, or pass --config.")
    asyncio.run(_act(app, options))


async def _act(app: App, options: Namespace) -> None:
    async with app.opened():
        archive = app.archive
        if options.action == "list":
            await _list(archive, options)
        elif options.action == "import":
            await _import(archive, options, ADMIN if app.means.settings.auth.enabled else ANONYMOUS)
        elif options.action == "show":
            await _show(archive, options)
        elif options.action == "export":
            document = await archive.export(await archive.find(options.tenant, options.id))
            sys.stdout.buffer.write(jsonio.dumps(document) + b"\n")
        else:
            await archive.delete(await archive.find(options.tenant, options.id))
            print(f"Deleted {options.id}.")


async def _list(archive: Archive, options: Namespace) -> None:
    rows: list[Object] = []
    after: str | None = ""
    while after is not None:
        page = await archive.page(options.tenant, options.search, after, 1000)
        rows, after = rows + page["data"], page["next"]
    if options.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        cells = [
            [row["id"], row["tenant"], _when(row["updated"]), row["messages"], tables.dollars(row["saved_usd"])]
            for row in rows
        ]
        tables.show(["ID", "Tenant", "Last used", "Messages", "Net saving"], cells, left=3)
    else:
        print("No conversations.")


async def _show(archive: Archive, options: Namespace) -> None:
    overview = await archive.find(options.tenant, options.id)
    latest = (await archive.ledger(overview, max(0, overview.requests - _LATEST_REQUESTS), _LATEST_REQUESTS))["data"]
    if options.json:
        print(json.dumps({**describe(overview), "latest_requests": latest}, indent=2))
        return
    print(f"{overview.name}, of the tenant {overview.tenant}: {overview.title}")
    print(f"{overview.length:,} messages, {overview.requests:,} requests, {overview.compressions:,} compressions.")
    print(f"Net saving: {describe(overview)['saved_tokens']:,} tokens, {tables.dollars(overview.saved)}.\n")
    figures = ("original_tokens", "forwarded_tokens", "cached_tokens")
    cells = [[row["number"], _when(row["time"]), row["action"], *(row[name] for name in figures)] for row in latest]
    tables.show(["Request", "Time", "Action", "Original", "Forwarded", "Cached"], cells, left=3)


async def _import(archive: Archive, options: Namespace, default_tenant: str) -> None:
    conversations = saved.read(options.file)
    for number, (adapter, request) in enumerate(conversations, 1):
        name = (options.id or options.file.stem) + (f"-{number}" if len(conversations) > 1 else "")
        await archive.add(key := ConversationKey(options.tenant or default_tenant, name), adapter, request)
        count = len(request.system_messages) + len(request.items)
        print(f"Imported {count:,} messages as {name}, of the tenant {key.tenant}.")


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
