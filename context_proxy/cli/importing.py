"""context-proxy conversations import"""

from argparse import Namespace
from collections import defaultdict

from context_proxy.archive.importing import Importer
from context_proxy.archive.likeness import Likeness
from context_proxy.cli import saved
from context_proxy.cli.saved.conversation import Saved
from context_proxy.errors import UsageError
from context_proxy.telemetry import logs
from context_proxy.text.jsonio import Object

_IDS_NAMED = 5
_OUTCOMES = {
    Likeness.NEW: "imported",
    Likeness.CHANGED: "updated",
    Likeness.STORED: "already there",
    Likeness.OTHER: "not imported",
}


async def import_file(importer: Importer, options: Namespace, *, retention_days: float | None) -> None:
    conversations, skipped = saved.read(options.file, options.id)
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
        print(saved.describe_skipped(skipped))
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
