"""Calls to an embedding route.

A server refuses a whole batch for one input, and seldom says which. So a refused batch is halved until that input is
alone. It is then tried shorter, and at last given up.
"""

from typing import Any

from context_proxy.concurrency.slots import Claim
from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import ProxyError
from context_proxy.providers import own_calls
from context_proxy.providers.call_policy import Lane, RestingError
from context_proxy.providers.helper_model import ModelDownError, failure_of
from context_proxy.providers.routes import Providers
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_count, as_object, as_objects

_LONGEST_TEXT = 1600  # characters; small embedding servers refuse more than 512 tokens
_SHORTEST_TEXT = 200  # characters; if this much is refused, it is not for its length
_QUESTION_SECONDS = 2
_BATCH_SECONDS = 60
_HARMLESS_TEXT = "hello"

# What a call, or the use of its result, may raise.
EMBEDDING_FAILURES = (ModelDownError, ProxyError, ValueError)


class _RefusedError(ValueError):
    """It may be one of the texts that is at fault."""


class Embedder:
    def __init__(self, providers: Providers, observer: Observer) -> None:
        self._providers = providers
        self._observer = observer

    async def embed_question(self, lane: Lane, question: str) -> Any:
        """None if it is refused."""
        async with lane.call(_QUESTION_SECONDS, is_urgent=True):
            (embedding,) = await self._embed(lane, [question])
        return embedding

    async def embed_passages(self, lane: Lane, texts: list[str]) -> list[Any]:
        """One embedding for each text, in order, or None for a text that is refused."""
        async with lane.slots.hold(Claim(lane.caller.tenant)), lane.call(_BATCH_SECONDS):
            return await self._embed(lane, texts)

    async def _embed(self, lane: Lane, texts: list[str]) -> list[Any]:
        texts = [text[:_LONGEST_TEXT] for text in texts]
        try:
            return await self._call(lane, texts)
        except _RefusedError:
            await self._call(lane, [_HARMLESS_TEXT])  # if this fails too, the route is at fault
        return await self._in_parts(lane, texts)

    async def _in_parts(self, lane: Lane, refused: list[str]) -> list[Any]:
        if len(refused) > 1:
            parts = [refused[: len(refused) // 2], refused[len(refused) // 2 :]]
        elif len(refused[0]) > _SHORTEST_TEXT:
            parts = [[refused[0][: len(refused[0]) // 2]]]
        else:
            await self._call(lane, [_HARMLESS_TEXT])  # it may have gone down meanwhile
            problem = "it refused a text, which recall will find by its words alone."
            self._observer.degraded(DegradedMode.EMBEDDING, lane.target.route.name, problem)
            return [None]
        embeddings = []
        for part in parts:
            try:
                embeddings += await self._call(lane, part)
            except _RefusedError:
                embeddings += await self._in_parts(lane, part)
        return embeddings

    async def _call(self, lane: Lane, texts: list[str]) -> list[Any]:
        # Servers refuse an empty input, and one with a lone surrogate.
        inputs = [text.encode("utf-8", "replace").decode().strip() or "-" for text in texts]
        response = await own_calls.send(self._providers, lane.target, "embeddings", {"input": inputs}, lane.caller)
        if response.status != 200:
            failure = failure_of(response)
            # llama.cpp and Ollama answer 500 to an input that is too long.
            if isinstance(failure, ModelDownError) and (failure.status != 500 or failure.retry_after):
                raise failure
            raise _RefusedError(str(failure))
        body = await run_sized(lambda: jsonio.loads(response.body), json_bytes=len(response.body))
        rows = as_objects(as_object(body).get("data"))
        if len(rows) != len(texts) or not all(isinstance(row.get("embedding"), list) for row in rows):
            raise ValueError("its reply does not hold one embedding for each text")
        if not all(any(row["embedding"]) for row in rows):  # as a model gives for a text with no word that it knows
            raise _RefusedError("an embedding is empty or zero")
        lane.health.backoff.succeed()
        rows.sort(key=lambda row: as_count(row.get("index")) or 0)
        return [row["embedding"] for row in rows]

    def report_failure(self, lane: Lane, error: Exception) -> None:
        if not isinstance(error, RestingError):
            lane.health.backoff.fail()
            problem = f"{str(error).rstrip('.')}. Recall is lexical meanwhile."
            self._observer.degraded(DegradedMode.EMBEDDING, lane.target.route.name, problem)
