"""Calls to an embedding route.

A server refuses a whole batch for one input, and seldom says which. So a refused batch is halved until that input is
alone. It is then tried shorter, and at last given up.
"""

import asyncio
from typing import Any

from cachetools import LRUCache

from context_proxy.concurrency.backoff import Backoff
from context_proxy.concurrency.threads import run_sized
from context_proxy.errors import ProxyError
from context_proxy.providers import own_calls
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_count, as_object, as_objects

_LONGEST_TEXT = 1600  # characters; small embedding servers refuse more than 512 tokens
_SHORTEST_TEXT = 200  # characters; if this much is refused, it is not for its length
_REFUSALS = (400, 413, 422, 500)  # llama.cpp and Ollama answer 500 to an input that is too long
_HARMLESS_TEXT = "hello"

# What a call, or the use of its result, may raise.
EMBEDDING_FAILURES = (ProxyError, TimeoutError, ValueError)


class _RefusedError(ValueError):
    """It may be one of the texts that is at fault."""


class Embedder:
    def __init__(self, providers: Providers, observer: Observer) -> None:
        self._providers = providers
        self._observer = observer
        self._backoffs: LRUCache[tuple[str, str], Backoff] = LRUCache(1024)

    def is_resting(self, target: Target, caller: Caller) -> bool:
        return self._backoff(target, caller).waiting

    async def embed(self, target: Target, caller: Caller, texts: list[str], seconds: float) -> list[Any]:
        """One embedding for each text, in order, or None for a text that is refused. `seconds` is for each call."""
        texts = [text[:_LONGEST_TEXT] for text in texts]
        try:
            return await self._call(target, caller, texts, seconds)
        except _RefusedError:
            await self._call(target, caller, [_HARMLESS_TEXT], seconds)  # if this fails too, the route is at fault
        return await self._in_parts(target, caller, texts, seconds)

    async def _in_parts(self, target: Target, caller: Caller, refused: list[str], seconds: float) -> list[Any]:
        if len(refused) > 1:
            parts = [refused[: len(refused) // 2], refused[len(refused) // 2 :]]
        elif len(refused[0]) > _SHORTEST_TEXT:
            parts = [[refused[0][: len(refused[0]) // 2]]]
        else:
            await self._call(target, caller, [_HARMLESS_TEXT], seconds)  # it may have gone down meanwhile
            problem = "it refused a text, which recall will find by its words alone."
            self._observer.degraded(DegradedMode.EMBEDDING, target.route.name, problem)
            return [None]
        embeddings = []
        for part in parts:
            try:
                embeddings += await self._call(target, caller, part, seconds)
            except _RefusedError:
                embeddings += await self._in_parts(target, caller, part, seconds)
        return embeddings

    async def _call(self, target: Target, caller: Caller, texts: list[str], seconds: float) -> list[Any]:
        # Servers refuse an empty input, and one with a lone surrogate.
        inputs = [text.encode("utf-8", "replace").decode().strip() or "-" for text in texts]
        async with asyncio.timeout(seconds):
            response = await own_calls.send(self._providers, target, "embeddings", {"input": inputs}, caller)
        if response.status != 200:
            failure = _RefusedError if response.status in _REFUSALS else ValueError
            raise failure(f"it answered {response.status}")
        body = await run_sized(lambda: jsonio.loads(response.body), json_bytes=len(response.body))
        rows = as_objects(as_object(body).get("data"))
        if len(rows) != len(texts) or not all(isinstance(row.get("embedding"), list) for row in rows):
            raise ValueError("its reply does not hold one embedding for each text")
        if not all(any(row["embedding"]) for row in rows):  # as a model gives for a text with no word that it knows
            raise _RefusedError("an embedding is empty or zero")
        self._backoff(target, caller).succeed()
        rows.sort(key=lambda row: as_count(row.get("index")) or 0)
        return [row["embedding"] for row in rows]

    def report_failure(self, target: Target, caller: Caller, error: Exception) -> None:
        self._backoff(target, caller).fail()
        problem = str(error).rstrip(".") or "no reply in time"
        self._observer.degraded(DegradedMode.EMBEDDING, target.route.name, f"{problem}. Recall is lexical meanwhile.")

    def _backoff(self, target: Target, caller: Caller) -> Backoff:
        return self._backoffs.setdefault(target.account(caller), Backoff())
