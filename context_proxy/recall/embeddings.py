"""Search by meaning.

Passages are embedded in the background after a turn, and their vectors are stored. A question is embedded when it is
asked. Before a search, the vectors that are stored but not in memory are read, so a process that has just started, or
another replica, recalls the same as the one that made them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING, Any

from context_proxy.concurrency.tasks import Background, run_sized
from context_proxy.errors import ProxyError
from context_proxy.history.message import Message, MessageReader, Path, starts_with
from context_proxy.planning.checkpoint import Passage
from context_proxy.providers.helper_model import (
    HelperModel,
    HelperModels,
    ModelDownError,
    Purpose,
    RestingError,
    failure_of,
)
from context_proxy.recall.passages import PassageIndex, PassageText, masked_texts, read_passages
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import (
    CAUGHT_UP_AT_ONCE,
    MemoryCorpus,
    PastConversation,
    Pasts,
    RecallQuery,
    Source,
    Texts,
)
from context_proxy.store.cache import PerConversation
from context_proxy.store.driver import Store
from context_proxy.store.recall import Vector, add_vectors, read_vectors
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import as_count, as_object, as_objects

if TYPE_CHECKING:
    from context_proxy.recall.vectors import CosineIndex

_EMBEDDINGS = Purpose(
    DegradedMode.EMBEDDING,
    warning="{problem}. Recall is lexical meanwhile.",
    remedy="recall.embedding_route to a route with an API key that is accepted",
)
_LONGEST_TEXT = 1600  # characters; small embedding servers refuse more than 512 tokens
_SHORTEST_TEXT = 200  # characters; if this much is refused, it is not for its length
_QUESTION_SECONDS = 2
_BATCH_SECONDS = 60
_TEXTS_SECONDS = 10
_HARMLESS_TEXT = "hello"
_BATCH = 32
_MOST_EMBEDDED_MESSAGES = 10_000  # of a memory; docs/memory.md states it
_REFUSED = b""  # stored in the place of a vector, so that the passage is not sent again
_FAILURES = (ModelDownError, ProxyError, ValueError)  # what a call, or the use of its result, may raise

_Packed = Mapping[tuple[bytes, int], bytes]  # by a passage's message and start


def load_numpy() -> None:
    """It takes a tenth of a second and 20 MB, so it is loaded only where a route has embeddings."""
    import_module("context_proxy.recall.vectors")


class SemanticSearch(Source):
    setting = "embedding_route"

    def __init__(self, helpers: HelperModels, store: Store, background: Background, observer: Observer) -> None:
        self._helpers = helpers
        self._store = store
        self._background = background
        self._observer = observer
        self._indexes = PerConversation(_ByModel)

    def applies(self, query: RecallQuery) -> bool:
        return query.may_call_models

    async def search(self, query: RecallQuery) -> list[Ranking]:
        model = self._model_of(query)
        if model is None:
            return []
        if query.memory:
            return await self._rank(query, await self._of_memory(query.memory, query, model.target.model), model)
        vectors = self._vectors_of(query, model)
        missing = vectors.missing(query.path)
        if missing and missing[0].index < query.checkpoint.hidden_end:
            try:
                # Run to its end even if the client leaves, since a thread may be writing to the index.
                await self._background.finish(self._load(query, model))
            except ValueError as error:
                _report(model, error)
                return []
        return await self._rank(query, vectors, model)

    async def search_texts(self, query: RecallQuery, texts: Texts) -> list[Ranking]:
        """Their vectors are made at the first search, which waits a while for them, and are kept in memory alone."""
        model = self._model_of(query)
        if model is None or not query.question.strip():
            return []
        key = SemanticSearch, model.target.model
        if key not in texts.indexes:
            texts.indexes[key] = self._background.start(_index_of(texts.texts, model))
            await asyncio.wait([texts.indexes[key]], timeout=_TEXTS_SECONDS)
        making = texts.indexes.get(key)
        if making is None or not making.done():
            return []
        if making.result() is None:
            del texts.indexes[key]  # a later search tries again
            return []
        cosines, places = making.result()
        try:
            question = await self._embedded_question(query, model)
            rows = await run_sized(lambda: cosines.search(question), scans=cosines.size) if question else {}
        except _FAILURES as error:
            _report(model, error)
            return []
        hits = {Passage(places[row]): score for row, score in rows.items()}
        return [Ranking("meaning", hits, match=cosines.match(max(hits.values(), default=0)))]

    async def _of_memory(self, memory: MemoryCorpus, query: RecallQuery, model_name: str) -> "PassageVectors":
        """Vectors are stored some time after their turn, so the latest conversations that lacked any are read again."""
        vectors = memory.state(_MemoryByModel).vectors[model_name]

        async def update(pasts: Pasts) -> None:
            again = set(islice(reversed(vectors.incomplete), CAUGHT_UP_AT_ONCE))
            for past in reversed(_latest(pasts, _MOST_EMBEDDED_MESSAGES)):
                if vectors.asked_for.get(past.uid) is not past or past.uid in again:
                    await self._read_stored(vectors.index, past.uid, past.messages, past.reader, model_name)
                    vectors.asked_for[past.uid] = past
                    vectors.incomplete.pop(past.uid, None)
                    if not vectors.index.passages.has(past.messages[-1]):
                        vectors.incomplete[past.uid] = None

        await memory.update(update)
        latest = islice(reversed(vectors.incomplete), CAUGHT_UP_AT_ONCE)
        memory.catch_up([vectors.asked_for[uid] for uid in latest], query, self.index_ahead)
        return vectors.index

    def _model_of(self, query: RecallQuery) -> HelperModel | None:
        return self._helpers.available(_EMBEDDINGS, query.settings.embedding_route, query.caller)

    async def _rank(self, query: RecallQuery, vectors: "PassageVectors", model: HelperModel) -> list[Ranking]:
        """Searches whatever is embedded so far."""
        if not vectors.passages or not query.question.strip():
            return []
        try:
            question = await self._embedded_question(query, model)
            if question is None:
                return []
            async with vectors.lock:
                rows = await run_sized(lambda: vectors.cosines.search(question), scans=vectors.cosines.size)
        except _FAILURES as error:
            _report(model, error)
            return []
        hits = vectors.passages.hidden_hits(rows, query.corpus)
        return [Ranking("meaning", hits, match=vectors.cosines.match(max(hits.values(), default=0)))]

    async def _embedded_question(self, query: RecallQuery, model: HelperModel) -> bytes | None:
        own, question = self._vectors_of(query, model), query.masked_question
        if own.question and own.question[0] == question:
            return own.question[1]
        async with model.timed(_QUESTION_SECONDS, is_urgent=True):
            (embedding,) = await _embed(model, [question])
        if embedding is None:
            return None
        own.question = question, own.cosines.pack(embedding)
        return own.question[1]

    def index_ahead(self, query: RecallQuery) -> None:
        """Start embedding the messages of a path that have no vectors yet."""
        if query.memory:
            return  # its search catches up
        model = self._model_of(query)
        if model is None:
            return
        vectors = self._vectors_of(query, model)
        if not vectors.is_embedding:
            vectors.is_embedding = True
            self._background.start(self._catch_up(query, model))

    def _vectors_of(self, query: RecallQuery, model: HelperModel) -> "PassageVectors":
        return self._indexes[query.conversation][model.target.model]

    async def _catch_up(self, query: RecallQuery, model: HelperModel) -> None:
        vectors = self._vectors_of(query, model)
        try:
            await self._load(query, model)
            missing = vectors.missing(query.path)
            for start in range(0, len(missing), _BATCH):
                if query.conversation.deleted:
                    return
                with tracing.span("embed_passages", conversation=query.conversation.key.name):
                    await self._embed_messages(missing[start : start + _BATCH], query, model)
        except _FAILURES as error:
            _report(model, error)
        finally:
            vectors.is_embedding = False

    async def _load(self, query: RecallQuery, model: HelperModel) -> None:
        vectors, uid = self._vectors_of(query, model), query.conversation.snapshot.state.uid
        if uid is not None and await self._read_stored(vectors, uid, query.path, query.reader, model.target.model):
            self._indexes.measure(query.conversation)

    async def _read_stored(
        self, vectors: "PassageVectors", uid: int, path: Path, reader: MessageReader, model_name: str
    ) -> bool:
        """Read the stored vectors of the messages that are not in memory, and say whether there were any."""
        async with vectors.lock:
            missing = vectors.missing(path)
            if not missing:
                return False
            stored: Sequence[Vector] = ()
            with store_optional(self._observer, "Stored embeddings cannot be read."):
                stored = await read_vectors(self._store, uid, model_name, [message.id for message in missing])
            if stored:
                await run_sized(
                    lambda: vectors.add(missing, read_passages(missing, reader), _packed(stored)), analyses=missing
                )
            return bool(stored)

    async def _embed_messages(self, messages: Path, query: RecallQuery, model: HelperModel) -> None:
        conversation, reader, vectors = query.conversation, query.reader, self._vectors_of(query, model)
        passages = await run_sized(lambda: read_passages(messages, reader), analyses=messages)
        texts = await run_sized(lambda: masked_texts(passages, reader), analyses=messages)
        made: list[Vector] = []
        for start in range(0, len(passages), _BATCH):
            batch = slice(start, start + _BATCH)
            async with model.slot(), model.timed(_BATCH_SECONDS):
                embeddings = await _embed(model, texts[batch])
            made += [
                Vector(
                    found.message.id, found.passage.start, vectors.cosines.pack(embedding) if embedding else _REFUSED
                )
                for found, embedding in zip(passages[batch], embeddings, strict=True)
            ]
        uid = conversation.snapshot.state.uid
        if uid is not None and made:
            with store_optional(self._observer, "Embeddings are kept in memory alone."):
                await add_vectors(self._store, uid, model.target.model, made)
        async with vectors.lock:
            vectors.add(messages, passages, _packed(made))
        self._indexes.measure(conversation)


class PassageVectors:
    """The embeddings of one conversation, or of one user's, by one model."""

    def __init__(self) -> None:
        from context_proxy.recall.vectors import CosineIndex

        self.cosines = CosineIndex()
        self.passages = PassageIndex()
        self.lock = asyncio.Lock()  # held to use the two above, and never during a call to the provider
        self.is_embedding = False
        self.question: tuple[str, bytes] | None = None  # the latest, since a user's memory is searched for it too
        # The length and the last ID of a path that has all its vectors, so that a turn need not look at it again.
        self._complete = 0, b""

    @property
    def memory_bytes(self) -> int:
        return self.cosines.size + self.passages.memory_bytes

    def missing(self, path: Path) -> list[Message]:
        """A vector that could not be stored leaves a gap, so these need not be the last ones."""
        length, last = self._complete
        start = length if starts_with(path, length, last) else 0
        while start < len(path) and self.passages.has(path[start]):
            start += 1
        if start:
            self._complete = start, path[start - 1].id
        return self._lacking(path[start:])

    def _lacking(self, messages: Path) -> list[Message]:
        return [message for message in messages if not self.passages.has(message)]

    def add(self, messages: Path, passages: Sequence[PassageText], packed: _Packed) -> None:
        """Add the messages that have a vector for each of their passages, but none twice."""
        ready = set(self._lacking(messages)) - {found.message for found in passages if _key_of(found) not in packed}
        rows = [found for found in passages if found.message in ready and packed[_key_of(found)] != _REFUSED]
        self.cosines.add([packed[_key_of(found)] for found in rows])
        self.passages.add(ready, rows)


class _ByModel(dict[str, PassageVectors]):
    def __missing__(self, model: str) -> PassageVectors:
        self[model] = PassageVectors()
        return self[model]

    @property
    def memory_bytes(self) -> int:
        return sum(vectors.memory_bytes for vectors in self.values())


class _MemoryVectors:
    """By one model."""

    def __init__(self) -> None:
        self.index = PassageVectors()
        self.asked_for: dict[int, PastConversation] = {}  # those whose stored vectors have been read
        self.incomplete: dict[int, None] = {}  # those of them that lacked some, the latest last


class _MemoryByModel:
    def __init__(self) -> None:
        self.vectors: defaultdict[str, _MemoryVectors] = defaultdict(_MemoryVectors)

    @property
    def memory_bytes(self) -> int:
        return sum(of_model.index.memory_bytes for of_model in self.vectors.values())


def _latest(pasts: Pasts, messages: int) -> list[PastConversation]:
    """Latest first, up to the one that reaches so many messages."""
    latest = []
    for past in sorted(pasts.values(), key=lambda past: past.times[-1], reverse=True):
        if messages <= 0:
            break
        latest.append(past)
        messages -= len(past.messages)
    return latest


def _key_of(found: PassageText) -> tuple[bytes, int]:
    return found.message.id, found.passage.start


def _packed(vectors: Sequence[Vector]) -> _Packed:
    return {(vector.message, vector.start): vector.data for vector in vectors}


# Calls to the embedding model.


class _RefusedError(ValueError):
    """It may be one of the texts that is at fault."""


async def _index_of(texts: Sequence[str], model: HelperModel) -> "tuple[CosineIndex, list[int]] | None":
    """With the place of each row's text. None if the model has failed."""
    from context_proxy.recall.vectors import CosineIndex

    cosines, places = CosineIndex(), list[int]()
    try:
        for start in range(0, len(texts), _BATCH):
            batch = [masked(text[: 2 * _LONGEST_TEXT]) for text in texts[start : start + _BATCH]]
            async with model.slot(), model.timed(_BATCH_SECONDS):
                embeddings = await _embed(model, batch)
            cosines.add([cosines.pack(one) for one in embeddings if one])
            places += [place for place, one in enumerate(embeddings, start) if one]
    except _FAILURES as error:
        _report(model, error)
        return None
    return cosines, places


async def _embed(model: HelperModel, texts: list[str]) -> list[Any]:
    """One embedding for each text, in order, or None for a text that is refused.

    A server refuses a whole batch for one input, and seldom says which. So a refused batch is halved until that input
    is alone. It is then tried shorter, and at last given up.
    """
    texts = [text[:_LONGEST_TEXT] for text in texts]
    try:
        return await _call(model, texts)
    except _RefusedError:
        await _call(model, [_HARMLESS_TEXT])  # if this fails too, the route is at fault
    return await _in_parts(model, texts)


async def _in_parts(model: HelperModel, refused: list[str]) -> list[Any]:
    if len(refused) > 1:
        parts = [refused[: len(refused) // 2], refused[len(refused) // 2 :]]
    elif len(refused[0]) > _SHORTEST_TEXT:
        parts = [[refused[0][: len(refused[0]) // 2]]]
    else:
        await _call(model, [_HARMLESS_TEXT])  # it may have gone down meanwhile
        model.warn("it refused a text, which recall will find by its words alone.")
        return [None]
    embeddings = []
    for part in parts:
        try:
            embeddings += await _call(model, part)
        except _RefusedError:
            embeddings += await _in_parts(model, part)
    return embeddings


async def _call(model: HelperModel, texts: list[str]) -> list[Any]:
    # Servers refuse an empty input, and one with a lone surrogate.
    inputs = [text.encode("utf-8", "replace").decode().strip() or "-" for text in texts]
    response = await model.send("embeddings", {"input": inputs})
    if response.status != 200:
        failure = failure_of(response)
        # llama.cpp and Ollama answer 500 to an input that is too long.
        if isinstance(failure, ModelDownError) and (failure.status != 500 or failure.retry_after):
            raise failure
        raise _RefusedError(str(failure))
    body = await run_sized(lambda: jsonio.loads(response.body), parses=response.body)
    rows = as_objects(as_object(body).get("data"))
    if len(rows) != len(texts) or not all(isinstance(row.get("embedding"), list) for row in rows):
        raise ValueError("its reply does not hold one embedding for each text")
    if not all(any(row["embedding"]) for row in rows):  # as a model gives for a text with no word that it knows
        raise _RefusedError("an embedding is empty or zero")
    model.judge(is_good=True)
    rows.sort(key=lambda row: as_count(row.get("index")) or 0)
    return [row["embedding"] for row in rows]


def _report(model: HelperModel, error: Exception) -> None:
    if not isinstance(error, RestingError):
        model.judge(is_good=False)
        model.report(error)
