"""Which folded text is put back beside a question, and how it is worded."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from context_proxy.history.content import SPEAKERS, Content, Count, Role
from context_proxy.history.messages import Message
from context_proxy.planning.checkpoint import Checkpoint, Passage, Recalled
from context_proxy.text.clipping import split

OPENING = "Earlier in this conversation, quoted word for word:\n<earlier>\n"
CLOSING = "\n</earlier>\n\n"
FRAME_TOKENS = 24
PASSAGE_CHARACTERS = {Role.USER: 3000, Role.SYSTEM: 3000, Role.ASSISTANT: 1600, Role.TOOL: 900, Role.MIXED: 900}
_LONG_TOKENS = 150
_LONG_REPLY_WEIGHT = 0.35
_NEIGHBOUR_SHARES = ((1, 0.55), (-1, 0.3), (2, 0.3), (-2, 0.25), (3, 0.12))  # by distance: an answer follows its cue
_MOST_CANDIDATES = 160
_MOST_CENTRES = 32  # hits whose neighbours count
_WEAKEST_SHARE = 0.08


def passages_of(node: Message, text: str) -> list[Passage]:
    # Where a character takes several bytes it also takes more tokens, so passages hold fewer of them.
    size = PASSAGE_CHARACTERS[node.role] * len(text) // max(len(text.encode("utf-8", "replace")), 1)
    if len(text) <= size:
        return [Passage(node.depth)] if text.strip() else []
    return [Passage(node.depth, start, end) for start, end in split(text, size)]


def text_of(passage: Passage, text: str) -> str:
    return text[passage.start : passage.end or None]


def searchable(nodes: Iterable[Message], read: Callable[[Message], Content]) -> list[tuple[Message, Passage, str]]:
    texts = ((node, node.plain_text() or read(node).text()) for node in nodes)
    return [(node, passage, text_of(passage, text)) for node, text in texts for passage in passages_of(node, text)]


def is_hidden(layout: Checkpoint, index: int) -> bool:
    """Whether the model lacks this message's full text."""
    return index in layout.shortened or (index < layout.cut and index != layout.pinned and index not in layout.carried)


def fuse(lexical: Mapping[Passage, float], semantic: Mapping[Passage, float]) -> dict[Passage, float]:
    """Each engine's best passage scores one, and the scores add up."""
    fused: dict[Passage, float] = {}
    for scores in (lexical, semantic):
        best = max(scores.values(), default=1)
        for passage, score in scores.items():
            fused[passage] = fused.get(passage, 0) + score / best
    return fused


def select(
    hits: Mapping[Passage, float],
    path: Sequence[Message],
    layout: Checkpoint,
    tokens: int,
    read: Callable[[Message], Content],
    count: Count,
) -> Recalled | None:
    """The best passages and their neighbours that fit in so many tokens, in the order in which they were said."""
    scores = _with_neighbours(_weighed(hits, path, tokens), path, layout)
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:_MOST_CANDIDATES]
    chosen, left = [], tokens - FRAME_TOKENS
    weakest = scores[ranked[0]] * _WEAKEST_SHARE if ranked else 0
    for passage in ranked:
        if left < 12 or scores[passage] < weakest:
            break
        node = path[passage.message]
        if not passage.end:
            cost = node.tokens - node.estimated + 1  # its own overhead pays for the speaker's label
        elif node.tokens * (passage.end - passage.start) / len(node.payload) > left:
            continue
        else:
            content = read(node)
            cost = count(f"{content.speaker()}: {text_of(passage, content.text())}") + 6
        if cost + 4 * bool(node.estimated) <= left:
            chosen.append(passage)
            left -= cost + 4 * bool(node.estimated)
    return Recalled(tuple(sorted(chosen)), tokens - left) if chosen else None


def _weighed(hits: Mapping[Passage, float], path: Sequence[Message], tokens: int) -> dict[Passage, float]:
    """What people wrote is asked about more than a long reply is, and comes back whole where there is room."""
    scores: dict[Passage, float] = {}
    for passage, score in hits.items():
        node = path[passage.message]
        if node.tokens > _LONG_TOKENS:
            if node.role is not Role.USER:
                score *= _LONG_REPLY_WEIGHT
            elif node.tokens <= tokens // 3:
                passage = Passage(node.depth)
                score = max(score, scores.get(passage, 0))
        scores[passage] = score
    return scores


def _with_neighbours(scores: dict[Passage, float], path: Sequence[Message], layout: Checkpoint) -> dict[Passage, float]:
    """An answer often shares no word with the question, but stands next to a message that does."""
    strongest: dict[int, float] = {}
    for passage, score in scores.items():
        strongest[passage.message] = max(score, strongest.get(passage.message, 0))
    gains: dict[int, float] = {}
    for index in sorted(strongest, key=strongest.__getitem__, reverse=True)[:_MOST_CENTRES]:
        for step, share in _NEIGHBOUR_SHARES:
            gains[index + step] = gains.get(index + step, 0) + strongest[index] * share
    for near, gain in gains.items():
        if (whole := Passage(near)) in scores:
            scores[whole] += gain
        elif 0 <= near < len(path) and near not in strongest and path[near].tokens <= _LONG_TOKENS:
            scores[whole] = gain * is_hidden(layout, near)
    return scores


def render(passages: Iterable[Passage], path: Sequence[Message], read: Callable[[Message], Content]) -> str:
    """The text that goes in front of the user's message. Passages that touch are joined without a seam."""
    lines: list[str] = []
    before = None
    for passage in passages:
        node = path[passage.message]
        if (whole := node.plain_text()) is None:
            speaker, whole = (content := read(node)).speaker(), content.text()
        else:
            speaker = SPEAKERS[node.role]
        text = text_of(passage, whole)
        if before and before.message == passage.message:
            lines[-1] += text if before.end == passage.start else f" [...] {text}"
        else:
            lines.append(f"{speaker}: {'[...] ' if passage.start else ''}{text}")
        before = passage
    return OPENING + "\n".join(lines).replace("</earlier>", "</ earlier>") + CLOSING
