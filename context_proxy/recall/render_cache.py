"""Keeps the text of recalled passages, which each step of an agent's run would otherwise read and word again."""

import sys
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import MessageReader, Path
from context_proxy.memory.references import JoinedPath
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.recall.quotes import render_recalled
from context_proxy.store.cache import PerConversation
from context_proxy.store.cached import CachedConversation

_PASSAGE_BYTES = 120


class _Key(NamedTuple):
    recalled: Recalled
    last_quoted: bytes  # this ID fixes every message that is quoted, and their calls


class _Latest:
    """Those of a conversation's latest request."""

    def __init__(self) -> None:
        self.texts: dict[_Key, str] = {}

    @property
    def memory_bytes(self) -> int:
        return sum(
            sys.getsizeof(text) + _PASSAGE_BYTES * len(key.recalled.passages) for key, text in self.texts.items()
        )


class RenderCache:
    def __init__(self) -> None:
        self._latest = PerConversation(_Latest)

    async def texts(
        self,
        conversation: CachedConversation,
        path: Path,
        checkpoint: Checkpoint,
        reader: MessageReader,
        memory: JoinedPath | None,
    ) -> dict[int, str]:
        """The text to put in front of each user message that has any.

        That of other conversations is not kept here, where deleting them would not reach it.
        """
        if not checkpoint.recalled:
            return {}
        latest = self._latest[conversation]
        own = {index: one for index, one in checkpoint.recalled.items() if one.passages}
        keys = {index: _Key(one, path[one.passages[-1].message].id) for index, one in own.items()}
        known = latest.texts
        unread = (passage for key in keys.values() if key not in known for passage in key.recalled.passages)
        latest.texts = await run_sized(
            lambda: {key: known.get(key) or render_recalled(key.recalled, path, reader) for key in keys.values()},
            json_bytes=sum(len(path[passage.message].payload) for passage in unread),
        )
        self._latest.measure(conversation)
        texts = {index: latest.texts[key] for index, key in keys.items()}
        for index, one in checkpoint.recalled.items():
            if one.remembered and memory:
                texts[index] = render_recalled(one.remembered.quoted, memory, memory.reader) + texts.get(index, "")
        return texts
