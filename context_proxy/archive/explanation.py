"""What happened to each message of one stored request, and why.

No prompt is stored. It is built again from the request's checkpoint, by the code that rendered it the first time.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from context_proxy.archive.excerpts import excerpt
from context_proxy.archive.lookups import RequestLookups
from context_proxy.archive.matches import Matches
from context_proxy.archive.remembered import describe_sources, remembered_text
from context_proxy.engine.shaping import shaped
from context_proxy.history.content import USER_ROLES, CountTokens
from context_proxy.history.conversation import Conversation
from context_proxy.history.messages import Message, MessageReader
from context_proxy.history.records import RequestRecord, Span
from context_proxy.planning.checkpoint import Checkpoint, Form, Reason, Recalled
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.recall.memory.path import JoinedPath, Pasts
from context_proxy.recall.rendering import render_recalled
from context_proxy.summaries.rendering import render_summary
from context_proxy.summaries.tree import SummaryTree
from context_proxy.text.jsonio import Object

FATES = ("kept", "summarised", "shortened", "recalled")
_WHY_PINNED = {
    Reason.TASK: "it is the task: the user message that opened the current run of tool steps, or came with it",
    Reason.ASIDE: "it arrived inside the current run of tool steps",
    Reason.EXCHANGE: "it is part of the exchange that the latest message follows",
    Reason.RULES: "it holds standing rules",
    Reason.STATE: "its step holds the latest to-do list or a loaded skill",
    Reason.EFFECT: "it changes the tools or a setting, or holds the provider's own compaction",
}
_WHAT_STAYED = {
    Form.WHOLE: "",
    Form.STUBS: " The results of other calls in it were shortened.",
    Form.WORDS: " The tool results in it were left out.",
    Form.TEXTS: " Only the part with the rules stayed.",
    Form.SEALED: " Only that part stayed.",
}


@dataclass(frozen=True, slots=True)
class Selection:
    """Which messages to show: a page of those in `span` that pass the filters."""

    span: Span
    start: int  # a negative one counts from the end
    limit: int
    fate: str = ""
    search: str = ""
    pinned: bool = False  # only the pinned ones
    forwarded: bool = False  # only those that the model got as messages of their own


class Explanation:
    def __init__(
        self,
        conversation: Conversation,
        request: RequestRecord,
        checkpoint: Checkpoint,
        exchanges: Mapping[str, bytes],
        pasts: Pasts,
        count: CountTokens,
    ) -> None:
        """`checkpoint` is the request's own, `exchanges` are those that it replays, and `pasts` those it quotes."""
        self._adapter = ADAPTERS[request.protocol]
        self._reader = MessageReader(self._adapter.name, self._adapter.read, count)
        with_reply = conversation.path_to(request.reply)
        self._path = with_reply[: request.length]
        self._reply = with_reply[request.length :]
        self._checkpoint = checkpoint
        self._memory = JoinedPath(self._path, self._reader, pasts)
        self._lookups = RequestLookups(request, checkpoint, exchanges, self._memory)
        self._summaries = SummaryTree(conversation.summaries).find_all(self._path, self._checkpoint.spans)
        # For each recalled message, the question that it was put in front of.
        self._recalled_for = {
            passage.message: question
            for question, recalled in self._checkpoint.recalled.items()
            for passage in recalled.passages
        }
        notes = conversation.notes
        self._matches = {
            question: Matches(question, checkpoint, self._path, self._reader, notes) for question in checkpoint.recalled
        }

    def describe(self, system_messages: list[Object], selection: Selection) -> Object:
        checkpoint = self._checkpoint
        summary_message = None
        if checkpoint.has_folded and checkpoint.summary_limit:
            summary_message = render_summary(self._path, checkpoint, self._summaries, self._reader)
        in_span = self._path[selection.span.start : selection.span.end]
        chosen = [message for message in in_span if self._is_selected(message, selection)]
        start = max(0, len(chosen) + selection.start) if selection.start < 0 else selection.start
        fates = Counter(self._fate(message.index) for message in self._path)
        return {
            "system": [excerpt(self._adapter.read(item).text()) for item in system_messages],
            "folded": checkpoint.cut,
            "superseded": checkpoint.start,
            "pinned": list(checkpoint.pins),
            "summary_message": summary_message,
            "summaries": [
                {name: getattr(summary, name) for name in ("start", "end", "depth", "tokens", "text")}
                for summary in self._summaries
            ],
            "recalled_into": sorted(checkpoint.recalled),
            "fates": {fate: fates[fate] for fate in FATES},
            "total": len(chosen),
            "start": start,
            "data": [self._row(message, selection.search) for message in chosen[start : start + selection.limit]],
            "reply": excerpt("\n".join(filter(None, map(self._reader.text, self._reply)))),
            **self._lookups.describe(),
        }

    def _is_forwarded(self, index: int) -> bool:
        return index >= self._checkpoint.cut or index in self._checkpoint.pins

    def _is_selected(self, message: Message, selection: Selection) -> bool:
        if selection.fate and selection.fate != self._fate(message.index):
            return False
        if selection.pinned and message.index not in self._checkpoint.pins:
            return False
        if selection.forwarded and not self._is_forwarded(message.index):
            return False
        return not selection.search or selection.search.casefold() in self._reader.text(message).casefold()

    def _fate(self, index: int) -> str:
        if index in self._recalled_for:
            return "recalled"
        if not self._checkpoint.is_hidden(index):
            return "shortened" if index in self._checkpoint.media_left_out else "kept"
        if self._lookups.brought_back(index):
            return "recalled"
        return "shortened" if self._is_forwarded(index) else "summarised"

    def _row(self, message: Message, search: str) -> Object:
        index, checkpoint = message.index, self._checkpoint
        text = self._reader.text(message)
        forwarded_text = None
        if index in checkpoint.pruned:
            forwarded_text = "[The client's own placeholder, which is not stored.]"
        elif self._is_forwarded(index):
            forwarded_text = self._adapter.read(shaped(message.item(), message, checkpoint, self._adapter)).text()
        pin = checkpoint.pins.get(index)
        recalled = checkpoint.recalled.get(index)
        remembered = recalled.remembered if recalled else None
        return {
            "index": index,
            "role": "user" if message.role in USER_ROLES else message.role.name.lower(),
            "tokens": message.tokens,
            "fate": self._fate(index),
            "pinned": pin.reason.name.lower() if pin else None,
            "reason": " ".join([self._reason(index), *self._lookups.reasons(index)]),
            "text": excerpt(text, search),
            "forwarded_text": None if forwarded_text is None else excerpt(forwarded_text, search),
            "recalled_text": self._recalled_text(recalled) if recalled else None,
            "remembered_from": describe_sources(remembered, self._memory) if remembered else [],
        }

    def _recalled_text(self, recalled: Recalled) -> str:
        text = remembered_text(recalled.remembered, self._memory) if recalled.remembered else ""
        if recalled.passages:
            text += render_recalled(recalled, self._path, self._reader, self._checkpoint.version)
        return text

    def _reason(self, index: int) -> str:
        checkpoint = self._checkpoint
        if index in self._recalled_for:
            question = self._recalled_for[index]
            is_whole = any(p.message == index and p.is_whole for p in checkpoint.recalled[question].passages)
            what = "It was" if is_whole else "Passages of it were"
            fate = f"{what} put back word for word, for the question in message {question + 1}."
            return " ".join([fate, *self._matches[question].reasons(index)])
        if index in checkpoint.pruned:
            return "The client replaced it with a placeholder. Its stored text can still be recalled."
        if index in checkpoint.media_left_out:
            return "The provider caps a request's images or bytes, so a note stood in for media in it."
        if index in checkpoint.shortened:
            sizes = f"from {self._path[index].tokens} to {checkpoint.shortened[index].tokens} tokens"
            return f"It was too bulky to keep whole, so its middle was left out: {sizes}."
        if index in checkpoint.pins and checkpoint.version == 1:
            return "It opens the current turn, so it stayed while the turn's first steps were folded."
        if index in checkpoint.pins:
            pin = checkpoint.pins[index]
            return f"It is pinned, since {_WHY_PINNED[pin.reason]}.{_WHAT_STAYED[pin.form]}"
        if index in checkpoint.orphans:
            return "It is reasoning that led only to a look-up. That look-up is not replayed, so it was left out too."
        if index < checkpoint.start and self._lookups.brought_back(index):
            return "The client replaced it with a summary of its own."
        if index < checkpoint.start:
            return "The client replaced it with a summary of its own. It can still be recalled, and was not."
        if index in checkpoint.carried:
            return "A system message keeps its force, so it is repeated inside the summary message."
        if not checkpoint.is_compressed:
            return "The whole conversation was within the limits."
        if index >= checkpoint.cut:
            return "It is among the recent messages."
        return self._reason_for_folding(index)

    def _reason_for_folding(self, index: int) -> str:
        if not self._checkpoint.summary_limit:
            return "It was folded, and the latest message left no room for a summary."
        for summary in self._summaries:
            if summary.start <= index < summary.end:
                covered = f"messages {summary.start + 1} to {summary.end}"
                ending = "" if self._lookups.brought_back(index) else ", and not recalled"
                return f"It was folded into the summary of {covered}{ending}."
        return "It was folded before its summary was ready, so a short extract stood in for that part."
