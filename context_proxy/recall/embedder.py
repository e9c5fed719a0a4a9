"""Calls to an embedding route."""

import asyncio
from typing import Any

from cachetools import LRUCache

from context_proxy.concurrency.backoff import Backoff
from context_proxy.concurrency.threads import run_sized
from context_proxy.errors import ProxyError
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_count, as_object, as_objects

_LONGEST_TEXT = 1600  # characters; small embedding servers refuse more than 512 tokens

# What a call, or the use of its result, may raise.
EMBEDDING_FAILURES = (ProxyError, TimeoutError, ValueError)


class Embedder:
    def __init__(self, providers: Providers, observer: Observer) -> None:
        self._providers = providers
        self._observer = observer
        self._backoffs: LRUCache[tuple[str, str], Backoff] = LRUCache(1024)

    def is_resting(self, target: Target, caller: Caller) -> bool:
        return self._backoff(target, caller).waiting

    async def embed(self, target: Target, caller: Caller, texts: list[str], seconds: float) -> list[Any]:
        """One embedding for each text, in order."""
        # Servers refuse an empty input, and one with a lone surrogate.
        inputs = [text[:_LONGEST_TEXT].encode("utf-8", "replace").decode().strip() or "-" for text in texts]
        async with asyncio.timeout(seconds):
            response = await self._providers.send(target, "embeddings", {"input": inputs}, caller)
        if response.status != 200:
            raise ValueError(f"it answered {response.status}")
        body = await run_sized(lambda: jsonio.loads(response.body), json_bytes=len(response.body))
        rows = as_objects(as_object(body).get("data"))
        if len(rows) != len(texts) or not all(isinstance(row.get("embedding"), list) for row in rows):
            raise ValueError("its reply does not hold one embedding for each text")
        self._backoff(target, caller).succeed()
        rows.sort(key=lambda row: as_count(row.get("index")) or 0)
        return [row["embedding"] for row in rows]

    def report_failure(self, target: Target, caller: Caller, error: Exception) -> None:
        self._backoff(target, caller).fail()
        problem = str(error).rstrip(".") or "no reply in time"
        self._observer.degraded(DegradedMode.EMBEDDING, target.route.name, f"{problem}. Recall is lexical meanwhile.")

    def _backoff(self, target: Target, caller: Caller) -> Backoff:
        return self._backoffs.setdefault(target.account(caller), Backoff())
