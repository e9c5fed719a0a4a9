"""Semantic recall: passages embedded in the background, and the question embedded when it is asked."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from context_proxy.concurrency.backoff import Backoff
from context_proxy.errors import ProxyError, StoreError
from context_proxy.history.messages import Message
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.providers.upstream import Caller, Target
from context_proxy.recall.passages import searchable
from context_proxy.recall.search import VectorIndex
from context_proxy.service.conversations import Conversations
from context_proxy.service.means import Means
from context_proxy.service.shelf import Shelf
from context_proxy.service.turn import Turn
from context_proxy.store.rows import Vector
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_count, as_object, as_objects

_BATCH = 32
_QUESTION_SECONDS = 2
_BATCH_SECONDS = 60
_LONGEST_TEXT = 1600  # characters; small embedding servers refuse more than 512 tokens
_FAILURES = (ProxyError, TimeoutError, ValueError)


class Embedder:
    def __init__(self, means: Means, conversations: Conversations) -> None:
        self._means, self._conversations = means, conversations
        self._backoffs: LRUCache[tuple[str, str], Backoff] = LRUCache(1024)
        self._slots = asyncio.Semaphore(4)

    def catch_up(self, turn: Turn, route: str, path: list[Message]) -> None:
        target = self._means.upstreams.resolve(route)
        shelf = turn.live.vectors.get(target.model) or Shelf(self._means.engines.vectors())
        turn.live.vectors[target.model] = shelf
        if not shelf.lock.locked() and not self._backoff(target, turn.call.caller).waiting:
            self._means.background.start(self._index(turn, target, shelf, path))

    async def search(self, turn: Turn, route: str, question: str, layout: Checkpoint) -> dict[Passage, float]:
        """Whatever is embedded so far; nothing while the route is down."""
        target, caller = self._means.upstreams.resolve(route), turn.call.caller
        shelf = turn.live.vectors.get(target.model)
        if not shelf or not shelf.size or not question.strip() or self._backoff(target, caller).waiting:
            return {}
        try:
            (embedding,) = await self._embed(target, caller, [question], _QUESTION_SECONDS)
            return shelf.hidden(shelf.index.search(shelf.index.pack(embedding)), turn.path, layout)
        except _FAILURES as error:
            self._failed(target, caller, error)
            return {}

    async def _index(self, turn: Turn, target: Target, shelf: Shelf[VectorIndex], path: list[Message]) -> None:
        async with shelf.lock:
            nodes = shelf.missing(path, len(path))
            uid, stored = turn.live.conversation.state.uid, {}
            with suppress(StoreError):
                if uid and (not shelf.size or len(nodes) > _BATCH):
                    stored = {vector[:2]: vector.data for vector in await self._means.store.vectors(uid, target.model)}
            try:
                for start in range(0, len(nodes), _BATCH):
                    if not turn.live.deleted:
                        await self._shelve(turn, target, shelf, nodes[start : start + _BATCH], stored)
            except _FAILURES as error:
                self._failed(target, turn.call.caller, error)
            self._conversations.keep(turn.live)

    async def _shelve(
        self, turn: Turn, target: Target, shelf: Shelf[VectorIndex], nodes: Sequence[Message], stored: dict[Any, bytes]
    ) -> None:
        found = await asyncio.to_thread(searchable, nodes, turn.read)
        new = [(node, passage, text) for node, passage, text in found if (node.id, passage.start) not in stored]
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            async with self._slots:
                embeddings = await self._embed(target, turn.call.caller, [text for *_, text in batch], _BATCH_SECONDS)
            vectors = [
                Vector(node.id, passage.start, shelf.index.pack(embedding))
                for (node, passage, _), embedding in zip(batch, embeddings, strict=True)
            ]
            stored.update({vector[:2]: vector.data for vector in vectors})
            if uid := turn.live.conversation.state.uid:
                with suppress(StoreError):
                    await self._means.store.add_vectors(uid, target.model, vectors)
        shelf.index.add([stored[node.id, passage.start] for node, passage, _ in found])
        shelf.note(nodes, [(node, passage) for node, passage, _ in found])

    async def _embed(self, target: Target, caller: Caller, texts: list[str], seconds: float) -> list[Any]:
        inputs = [text[:_LONGEST_TEXT].encode("utf-8", "replace").decode().strip() or "-" for text in texts]
        async with asyncio.timeout(seconds):
            answer = await self._means.upstreams.send(target, "embeddings", {"input": inputs}, caller)
        if answer.status != 200:
            raise ValueError(f"it answered {answer.status}")
        data = as_objects(as_object(jsonio.loads(answer.body)).get("data"))
        if len(data) != len(texts) or not all(isinstance(row.get("embedding"), list) for row in data):
            raise ValueError("its reply does not hold one embedding for each text")
        self._backoff(target, caller).succeed()
        return [row["embedding"] for row in sorted(data, key=lambda row: as_count(row.get("index")) or 0)]

    def _backoff(self, target: Target, caller: Caller) -> Backoff:
        return self._backoffs.setdefault((target.subject, caller.tenant if target.route.forward_key else ""), Backoff())

    def _failed(self, target: Target, caller: Caller, error: Exception) -> None:
        self._backoff(target, caller).fail()
        problem = str(error).rstrip(".") or "no reply in time"
        self._means.observer.degraded(
            DegradedMode.EMBEDDING, target.route.name, f"{problem}. Recall is lexical meanwhile."
        )
