"""context-proxy copy-store"""

import asyncio
from argparse import Namespace
from collections import Counter

from pydantic import ValidationError

from context_proxy.errors import UsageError
from context_proxy.settings.schema import Settings
from context_proxy.store import transfer
from context_proxy.store.opening import check_exists, opened


def run(options: Namespace) -> None:
    try:
        urls = [Settings(store=url).store for url in (options.source, options.target)]
    except ValidationError:
        raise UsageError(
            "Name each store as sqlite:///relative/path, sqlite:////absolute/path or postgresql://..."
        ) from None
    outcomes = asyncio.run(_copy(*urls))
    print("Conversations: " + ", ".join(f"{outcomes[outcome]} {outcome.value}" for outcome in transfer.Outcome) + ".")
    if outcomes[transfer.Outcome.CONFLICT]:
        raise UsageError(
            "The target has other turns under those IDs, and kept them. Export or delete them, and run this again."
        )


async def _copy(source_url: str, target_url: str) -> Counter[transfer.Outcome]:
    check_exists(source_url)
    outcomes: Counter[transfer.Outcome] = Counter()
    async with opened(source_url) as source, opened(target_url) as target:
        async for key, outcome in transfer.copy(source, target):
            outcomes[outcome] += 1
            if outcome is transfer.Outcome.CONFLICT:
                print(f"In conflict: {key.name} of the tenant {key.tenant}")
    return outcomes
