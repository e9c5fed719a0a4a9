"""Public conversations with questions, read from the files that their authors publish."""

from collections.abc import Sequence
from pathlib import Path

from context_proxy.evaluation.questions import Chat, Question, read_chats

__all__ = ["KINDS", "Chat", "Question", "load"]

KINDS = (
    *("information_extraction", "knowledge_update", "temporal_reasoning"),
    *("contradiction_resolution", "multi_session_reasoning"),
)


def load(path: Path, kinds: Sequence[str] = KINDS) -> list[Chat]:
    """Of a JSON Lines file, only the questions of these kinds that have evidence."""
    chats = read_chats(path)
    if path.suffix != ".jsonl":
        return chats
    return [chat._replace(questions=[q for q in chat.questions if q.kind in kinds and q.evidence]) for chat in chats]
