"""context-proxy copy-store"""

import asyncio
from argparse import Namespace
from collections import Counter

from pydantic import ValidationError

from context_proxy.errors import UsageError
from context_proxy.settings.schema import Settings
from context_proxy.store import check_exists, opened
from context_proxy.store.copy import Outcome, copy
from context_proxy.telemetry import logs


def run(options: Namespace) -> None:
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
