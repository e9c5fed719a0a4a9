"""What happened to each message of one stored request, and why."""

import re
from collections import Counter
from dataclasses import dataclass

from context_proxy.engine.ledger import RequestRecord
from context_proxy.history.content import SPEECH, Content, Count
from context_proxy.history.conversation import Conversation
from context_proxy.history.messages import Message
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.recall import passages
from context_proxy.summaries import rendering as summary_message
from context_proxy.text.jsonio import Object

FATES = ("kept", "summarised", "shortened", "recalled")
_LONGEST_TEXT = 20_000
_LEAD = 1000  # characters shown before a match that lies deep in a longer text


@dataclass(frozen=True, slots=True)
class Selection:
    """Which messages to show. A negative `start` counts from the end, and `span` narrows it to a summary's."""

    start: int = 0
    limit: int = 100
    fate: str = ""
    search: str = ""
    span: tuple[int, int] | None = None
    forwarded: bool = False  # only those that the model got as messages of their own


def ledger_row(number: int, entry: RequestRecord) -> Object:
    return {
        "number": number,
        "id": entry.id,
        "time": entry.time,
        "route": entry.route,
        "protocol": entry.protocol,
        "action": entry.action,
        "compression": entry.compression,
        "messages": entry.length,
        "budget": entry.budget,
        "original_tokens": entry.original,
        "forwarded_tokens": entry.forwarded,
        "cached_tokens": entry.cached,
        "summariser_input_tokens": entry.summariser_input,
        "summariser_output_tokens": entry.summariser_output,
        "saved_tokens": entry.original - entry.forwarded - entry.summariser_input - entry.summariser_output,
        "saved_usd": entry.saved,
    }


def _shown(text: str, search: str = "") -> str:
    """A very long text's opening, or the part that matches. The note differs from a shortened message's on purpose."""
    if len(text) <= _LONGEST_TEXT:
        return text
    match = re.search(re.escape(search), text, re.IGNORECASE)
    start = max(0, match.start() - _LEAD) if match and match.end() > _LONGEST_TEXT else 0
    end = start + _LONGEST_TEXT
    note = "[{:,} more characters are not shown here. The export has the whole text.]"
    before = [note.format(start)] if start else []
    after = [note.format(len(text) - end)] if end < len(text) else []
    return "\n".join([*before, text[start:end], *after])


class Explanation:
    """Rebuilds the prompt from the stored checkpoint, with the code that built it the first time."""

    def __init__(
        self, conversation: Conversation, entry: RequestRecord, adapter: ProtocolAdapter, count: Count
    ) -> None:
        self._dialect, self._count = adapter, count
        whole = conversation.path(entry.reply)
        self._path, self._reply = whole[: entry.length], whole[entry.length :]
        self._layout = layout = Checkpoint.decode(entry.checkpoint)
        self._summaries = [found for span in layout.spans if (found := conversation.summaries.get(whole, span))]
        self._recalled_in = {p.message: index for index, recalled in layout.recalled.items() for p in recalled.passages}

    def describe(self, system_messages: list[Object], selection: Selection) -> Object:
        layout, path = self._layout, self._path
        summary = None
        if layout.cut and layout.summary_limit:
            summary = summary_message.render(path, layout, self._summaries, self._read, self._count)
        chosen = [node for node in path[slice(*selection.span or (None,))] if self._is_selected(node, selection)]
        start = max(0, len(chosen) + selection.start) if selection.start < 0 else selection.start
        fates = Counter(map(self._fate, range(len(path))))
        return {
            "system": [_shown(self._dialect.read(item).text()) for item in system_messages],
            "folded": layout.cut,
            "summary_message": summary,
            "summaries": [
                {"start": s.start, "end": s.end, "depth": s.depth, "tokens": s.tokens, "text": s.text}
                for s in self._summaries
            ],
            "recalled_into": sorted(layout.recalled),
            "fates": {fate: fates[fate] for fate in FATES},
            "total": len(chosen),
            "start": start,
            "data": [self._message(node, selection.search) for node in chosen[start : start + selection.limit]],
            "reply": _shown("\n".join(filter(None, (self._read(node).text() for node in self._reply)))),
        }

    def _read(self, node: Message) -> Content:
        return self._dialect.read(node.item())

    def _is_forwarded(self, index: int) -> bool:
        return index >= self._layout.cut or index == self._layout.pinned

    def _is_selected(self, node: Message, selection: Selection) -> bool:
        if selection.fate not in ("", self._fate(node.depth)):
            return False
        if selection.forwarded and not self._is_forwarded(node.depth):
            return False
        return not selection.search or selection.search.casefold() in self._read(node).text().casefold()

    def _fate(self, index: int) -> str:
        if index in self._recalled_in:
            return "recalled"
        if index in self._layout.shortened:
            return "shortened"
        return "summarised" if passages.is_hidden(self._layout, index) else "kept"

    def _message(self, node: Message, search: str) -> Object:
        index, layout, text = node.depth, self._layout, self._read(node).text()
        forwarded = text
        if short := layout.shortened.get(index):
            forwarded = self._dialect.read(self._dialect.shorten(node.item(), short.keep)).text()
        recalled = layout.recalled.get(index)
        return {
            "index": index,
            "role": "user" if node.role in SPEECH else node.role.name.lower(),
            "tokens": node.tokens,
            "fate": self._fate(index),
            "reason": self._reason(index),
            "text": _shown(text, search),
            "forwarded_text": _shown(forwarded, search) if self._is_forwarded(index) else None,
            "recalled_text": passages.render(recalled.passages, self._path, self._read) if recalled else None,
        }

    def _reason(self, index: int) -> str:
        layout = self._layout
        if index in self._recalled_in:
            pieces = [p for r in layout.recalled.values() for p in r.passages if p.message == index]
            what = "Passages of it were" if pieces[0].end else "It was"
            return f"{what} put back word for word, for the question in message {self._recalled_in[index] + 1}."
        if index in layout.shortened:
            sizes = f"from {self._path[index].tokens} to {layout.shortened[index].tokens} tokens"
            return f"It was too bulky to keep whole, so its middle was left out: {sizes}."
        if index == layout.pinned:
            return "It opens the current turn, so it stayed while the turn's first steps were folded."
        if index in layout.carried:
            return "A system message keeps its force, so it is repeated inside the summary message."
        if index >= layout.cut:
            return (
                "It is among the recent messages."
                if layout.altered
                else "The whole conversation was within the limits."
            )
        if not layout.summary_limit:
            return "It was folded, and the latest message left no room for a summary."
        if summary := next((s for s in self._summaries if s.start <= index < s.end), None):
            return f"It was folded into the summary of messages {summary.start + 1} to {summary.end}, and not recalled."
        return "It was folded before its summary was ready, so a short extract stood in for that part."
