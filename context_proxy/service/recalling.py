"""Puts folded passages back beside the question that they bear on."""

from collections.abc import Sequence
from dataclasses import replace

from context_proxy.concurrency.background import compute
from context_proxy.history.content import Role
from context_proxy.history.messages import Message
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.providers.upstream import Target
from context_proxy.recall import passages
from context_proxy.recall.search import TextIndex
from context_proxy.service.embedding import Embedder
from context_proxy.service.means import Means
from context_proxy.service.shelf import Shelf
from context_proxy.service.turn import Turn
from context_proxy.text.clipping import clip

_QUESTION_CHARACTERS = 4000
_HEAVY_TOKENS = 4000


class Recaller:
    def __init__(self, means: Means, embedder: Embedder) -> None:
        self._means, self._embedder = means, embedder

    async def recall(self, turn: Turn, target: Target, layout: Checkpoint, latest: int, tokens: int) -> Checkpoint:
        path, live = turn.path, turn.live
        question = clip(turn.read(path[latest]).text(), _QUESTION_CHARACTERS)
        async with live.searching:
            shelf = live.words = live.words or Shelf(self._means.engines.text())
            if nodes := shelf.missing(path, max(layout.cut, max(layout.shortened, default=-1) + 1)):
                await self._catch_up(turn, shelf, nodes)
            hits = shelf.hidden(shelf.index.search(question, lambda: _turn_before(turn, latest)), path, layout)
        if (route := target.route.recall.embedding_route) and not turn.call.dry:
            hits = passages.fuse(hits, await self._embedder.search(turn, route, question, layout))
        recalled = passages.select(hits, path, layout, tokens, turn.read, self._means.count)
        return replace(layout, recalled={**layout.recalled, latest: recalled}) if recalled else layout

    async def _catch_up(self, turn: Turn, shelf: Shelf[TextIndex], nodes: Sequence[Message]) -> None:
        try:
            await compute(sum(node.tokens for node in nodes) > _HEAVY_TOKENS, lambda: _shelve(turn, shelf, nodes))
        except BaseException:
            turn.live.words = None  # the client left, and a thread may still be writing to this index
            raise


def _shelve(turn: Turn, shelf: Shelf[TextIndex], nodes: Sequence[Message]) -> None:
    found = passages.searchable(nodes, turn.read)
    shelf.index.add([text for *_, text in found])
    shelf.note(nodes, [(node, passage) for node, passage, _ in found])


def _turn_before(turn: Turn, latest: int) -> str:
    """The question before this one, and the reply that came last."""
    recent = turn.path[max(0, latest - 200) : latest][::-1]
    nodes = [next((node for node in recent if node.role is role), None) for role in (Role.USER, Role.ASSISTANT)]
    return "\n".join(clip(turn.read(node).text(), 600) for node in nodes if node)
