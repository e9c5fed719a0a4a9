"""context-proxy conversations, usage and copy-store: the commands that work on a store."""

import asyncio
import csv
import json
import re
import sys
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from pydantic import ValidationError

from context_proxy.archive.conversations import NOTHING_ERASED, Archive, Choice
from context_proxy.archive.export_import import Exporter, Importer, Likeness
from context_proxy.archive.usage import describe_conversation, usage_report
from context_proxy.cli import tables
from context_proxy.cli.saved.conversation import Saved
from context_proxy.cli.saved.files import describe_skipped, read_saved
from context_proxy.errors import UsageError
from context_proxy.inspector.views import Inspection
from context_proxy.protocols import READERS
from context_proxy.providers import catalog
from context_proxy.providers.routes import load_settings
from context_proxy.settings.schema import Settings
from context_proxy.size_limits import check_name
from context_proxy.store import check_exists, opened
from context_proxy.store.cache import ConversationCache
from context_proxy.store.copy import Outcome, copy
from context_proxy.store.driver import Store
from context_proxy.telemetry import logs
from context_proxy.text.jsonio import Object, as_text
from context_proxy.web.access import Access

_LATEST_REQUESTS = 20
_PAGE = 1000
_IDS_NAMED = 5
_OUTCOMES = {
    Likeness.NEW: "imported",
    Likeness.CHANGED: "updated",
    Likeness.STORED: "already there",
    Likeness.OTHER: "not imported",
}
_NO_STORE_ADVICE = "Run this where the proxy runs, or pass --config."

# What a spreadsheet would not leave as it is: a formula, or digits that lose something as a number. Where the list
# separator is a semicolon, a cell can also begin after one, or after a line break.
_FORMULA = re.compile(r"(?:\A|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])|\A(?=[\t\r\n])")
_ALTERED_NUMBER = re.compile(r"0\d+|\d{12,}|\d+[eE]\d+|\d+\.\d*0")


def conversations(options: Namespace) -> None:
    settings = load_settings(options.config)
    with logs.to_stderr(settings.server.log_format):
        asyncio.run(_act(settings, options))


async def _act(settings: Settings, options: Namespace) -> None:
    if options.action not in ("import", "list"):
        check_exists(settings.store, advice=_NO_STORE_ADVICE)
    options.default_tenant = Access(settings).operator_tenant
    async with opened(settings.store) as store:
        await _actions(store, settings)[options.action](options)


def _actions(store: Store, settings: Settings) -> dict[str, Callable[[Namespace], Awaitable[None]]]:
    cache = ConversationCache(store, settings.server.cache_bytes, READERS)
    archive, exporter = Archive(store, cache), Exporter(store, cache)
    return {
        "list": partial(_list, archive),
        "show": partial(_show, archive, Inspection(store, cache, catalog.count)),
        "export": partial(_export, archive, exporter),
        "import": partial(_import_file, Importer(store, cache, catalog.count), retention_days=settings.retention_days),
        "delete": partial(_delete, archive),
        "export-user": partial(_export_user, exporter),
        "erase-user": partial(_erase_user, archive),
    }


async def _list(archive: Archive, options: Namespace) -> None:
    rows: list[Object] = []
    after: str | None = ""
    while after is not None:
        page = await archive.page(options.tenant, user=options.user, search=options.search, after=after, limit=_PAGE)
        rows += page["data"]
        after = page["next"]
    if options.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        cells = [
            [
                *(row["id"], row["tenant"], _whose(row), _when(row["updated"])),
                *(row["messages"], tables.dollars(row["saved_usd"])),
            ]
            for row in rows
        ]
        tables.show(["ID", "Tenant", "User", "Last used", "Messages", "Net saving"], cells, left=4)
    else:
        print("No conversations.")


async def _show(archive: Archive, inspection: Inspection, options: Namespace) -> None:
    overview = await archive.find(_choice(options))
    described = describe_conversation(overview)
    start = max(0, overview.requests - _LATEST_REQUESTS)
    ledger = await inspection.ledger(overview, start=start, limit=_LATEST_REQUESTS)
    latest, damage = ledger["data"], await inspection.damage(overview)
    if options.json:
        print(json.dumps({**described, **damage, "latest_requests": latest}, indent=2))
        return
    print(f"{overview.name}, of the tenant {overview.tenant}: {overview.title}")
    print(f"{overview.length:,} messages, {overview.requests:,} requests, {overview.compressions:,} compressions.")
    for loss in damage.get("damage", ()):
        print(f"Damaged. {loss}")
    print(f"Net saving: {described['saved_tokens']:,} tokens, {tables.dollars(overview.saved_dollars)}.\n")
    figures = ("original_tokens", "forwarded_tokens", "cached_tokens")
    cells = [[row["number"], _when(row["time"]), row["action"], *(row[name] for name in figures)] for row in latest]
    tables.show(["Request", "Time", "Action", "Original", "Forwarded", "Cached"], cells, left=3)


async def _export(archive: Archive, exporter: Exporter, options: Namespace) -> None:
    overview = await archive.find(_choice(options))
    damage, chunks = await exporter.export(overview, all_branches=options.branches == "all")
    _audit("export", 1, conversation=overview.name, user=overview.user, tenant=overview.tenant)
    await _write(chunks)
    for loss in damage:
        print(f"Warning: the conversation is damaged. {loss}", file=sys.stderr)


async def _export_user(exporter: Exporter, options: Namespace) -> None:
    conversations, chunks = await exporter.export_user(options.tenant, options.user)
    _audit("export", conversations, user=options.user, tenant=options.tenant)
    await _write(chunks)


async def _write(chunks: AsyncIterator[bytes]) -> None:
    async for chunk in chunks:
        sys.stdout.buffer.write(chunk)
    sys.stdout.buffer.write(b"\n")


async def _delete(archive: Archive, options: Namespace) -> None:
    deleted = await archive.delete(_choice(options))
    _audit("delete", deleted, conversation=options.id, user=options.user, tenant=options.tenant)
    print(f"Deleted {options.id}.")


async def _erase_user(archive: Archive, options: Namespace) -> None:
    erased = await archive.erase_user(options.tenant, options.user)
    _audit("erasure", erased, user=options.user, tenant=options.tenant)
    print(f"Conversations erased: {erased:,}. {'' if erased else NOTHING_ERASED}".rstrip())


def _choice(options: Namespace) -> Choice:
    return Choice(options.id, options.tenant, options.user, options.shared)


def _audit(action: str, conversations: int, **names: str | None) -> None:
    logs.audit(action, logs.named(**names), by=logs.local_user(), conversations=conversations)


def _whose(row: Object) -> str:
    return "(shared)" if row["shared"] else _printable(row["user"] or "")


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


# conversations import


async def _import_file(importer: Importer, options: Namespace, *, retention_days: float | None) -> None:
    conversations, skipped = read_saved(options.file, options.id)
    ids: defaultdict[Likeness, list[str]] = defaultdict(list)
    try:
        for conversation in conversations:
            ids[await _import(importer, conversation, options)].append(conversation.id)
    finally:
        stored = len(ids.get(Likeness.NEW, ())) + len(ids.get(Likeness.CHANGED, ()))
        logs.audit("import", f"file {options.file.name!r}", by=logs.local_user(), conversations=stored)

    if len(conversations) > 1 or Likeness.STORED in ids:
        counts = [f"{len(ids[likeness]):,} {outcome}" for likeness, outcome in _OUTCOMES.items() if likeness in ids]
        print(f"Conversations: {', '.join(counts)}.")
    if skipped:
        print(describe_skipped(skipped))
    if retention_days and ids.keys() & {Likeness.NEW, Likeness.CHANGED}:
        print(f"retention_days is {retention_days:g}: what is not continued is deleted that many days from now.")
    if taken := ids[Likeness.OTHER]:
        named = ", ".join(taken[:_IDS_NAMED]) + (", ..." if len(taken) > _IDS_NAMED else "")
        problem = f"There is already a conversation, with other messages or another user, under: {named}."
        raise UsageError(f"{problem} Delete it, or choose other IDs with --id.")


async def _import(importer: Importer, conversation: Saved, options: Namespace) -> Likeness:
    """A flag wins over what a whole export says of itself."""
    adapter, request = conversation.adapter, conversation.request
    whole = conversation.document if "branches" in conversation.document else {}
    tenant = options.tenant or whole.get("tenant", options.default_tenant)
    users = [options.user] if options.user else _users_of(whole)
    shared = len(users) > 1 or (whole.get("shared") is True and not options.user)
    key = await importer.key_of(tenant, conversation.id, users, shared=shared)

    likeness = await importer.compare(key, adapter, request, users) if conversation.is_foreign else Likeness.NEW
    if likeness is Likeness.CHANGED and not conversation.times:
        return Likeness.OTHER  # a data set, whose IDs and openings recur in other data sets
    if likeness in (Likeness.STORED, Likeness.OTHER):
        return likeness
    others = await importer.add(
        key,
        adapter,
        request,
        users=users,
        branches=whole.get("branches"),
        space=as_text(whole.get("space")),
        withdrawn=whole.get("withdrawn"),
        title=conversation.title,
        times=conversation.times,
        updates=likeness is Likeness.CHANGED,
    )
    more = f" Other branches: {others:,}." if others else ""
    if likeness is Likeness.CHANGED:
        more = " They are the newest branch of its earlier import."
    print(f"Imported {conversation.length:,} messages as {key.name}, of the tenant {key.tenant}.{more}")
    return likeness


def _users_of(document: Object) -> list[str]:
    others = document.get("other_users")
    users = [document.get("user"), *(others if isinstance(others, list) else ())]
    return [user for user in users if user and isinstance(user, str)]


# usage


def usage(options: Namespace) -> None:
    report = asyncio.run(_read_usage(options))
    if options.json:
        print(json.dumps(report, indent=2))
    elif options.csv:
        _print_usage_csv(report)
    else:
        _print_usage(report)


async def _read_usage(options: Namespace) -> Object:
    url = load_settings(options.config).store
    check_exists(url, advice=_NO_STORE_ADVICE)
    tenant = check_name("tenant", options.tenant) if options.tenant else None
    async with opened(url) as store:
        return await usage_report(store, tenant, by=options.by, first=options.first, last=options.last)


def _print_usage_csv(report: Object) -> None:
    names = ["key", *(["tenant"] if report["by"] == "user" else []), *report["total"]]
    names += ["would_save_usd"] if report["by"] == "arm" else []
    writer = csv.writer(sys.stdout)
    writer.writerow(names)
    writer.writerows([_csv_cell(row.get(name)) for name in names] for row in report["data"])


def _csv_cell(value: object) -> object:
    """Clients choose the names of users and routes. An apostrophe keeps a spreadsheet from acting on one."""
    if isinstance(value, float):
        return f"{value:.6f}"
    if not isinstance(value, str):
        return value
    return f"'{value}" if _ALTERED_NUMBER.fullmatch(value) else _FORMULA.sub("'", value)


def _print_usage(report: Object) -> None:
    if not any(report["total"].values()):
        print("No requests.")
        return
    labels = {"key": report["by"].capitalize()} | ({"tenant": "Tenant"} if report["by"] == "user" else {})
    rows = [
        [
            *(_printable(row.get(name, "")) for name in labels),
            *(row[name] for name in ("requests", "original_tokens", "forwarded_tokens")),
            *map(tables.dollars, _adding_up(row)),
        ]
        for row in [*report["data"], {"key": "Total", **report["total"]}]
    ]
    headings = [*labels.values(), "Requests", "Original", "Forwarded", "Without the proxy", "Cost", "Saved"]
    tables.show(headings, rows, left=len(labels))
    total, first = report["total"], report["data"][0]
    if report["by"] == "arm" and first["requests"]:
        print(f"Estimated saving, had the observed requests been compressed: {tables.dollars(first['would_save_usd'])}")
    if total["estimated_requests"]:
        print(f"Estimated, since the provider gave no count: {total['estimated_requests']:,} of the requests.")
    if total["unpriced_requests"]:
        print(f"Left out of the cost, since no price is known: {total['unpriced_requests']:,} of the requests.")


def _adding_up(row: Object) -> tuple[float | None, ...]:
    """The bills without and with the proxy, and their difference as they are shown."""
    without, cost = row["cost_without_proxy_usd"], row["cost_usd"]
    return without, cost, row["saved_usd"] if without is None else round(without, 4) - round(cost, 4)


def _printable(text: str) -> str:
    """A user's ID may hold a terminal's control characters."""
    return text if text.isprintable() else ascii(text)


# copy-store


def copy_store(options: Namespace) -> None:
    try:
        urls = [Settings(store=url).store for url in (options.source, options.target)]
    except ValidationError:
        raise UsageError(
            "Name each store as sqlite:///relative/path, sqlite:////absolute/path or postgresql://..."
        ) from None
    with logs.to_stderr():
        outcomes = asyncio.run(_copy(*urls))
    always = (Outcome.COPIED, Outcome.PRESENT, Outcome.CONFLICT)
    counts = [f"{outcomes[outcome]} {outcome.value}" for outcome in Outcome if outcome in always or outcomes[outcome]]
    print(f"Conversations: {', '.join(counts)}.")
    if outcomes[Outcome.CONFLICT] or outcomes[Outcome.KEPT]:
        raise UsageError(
            "The target has other turns under those IDs, and kept them. Export or delete them, and run this again."
        )


async def _copy(source_url: str, target_url: str) -> Counter[Outcome]:
    check_exists(source_url)
    outcomes: Counter[Outcome] = Counter()
    async with opened(source_url) as source, opened(target_url) as target:
        async for key, outcome in copy(source, target):
            outcomes[outcome] += 1
            if outcome in (Outcome.CONFLICT, Outcome.KEPT):
                whose = f", of the user {key.user!r}" if key.user else ""
                print(f"{outcome.value.capitalize()}: {key.name} of the tenant {key.tenant}{whose}")
    what = f"copy-store, which also removed {outcomes[Outcome.REMOVED]}"
    logs.audit("migration", what, by=logs.local_user(), conversations=outcomes[Outcome.COPIED])
    return outcomes
