"""What happened to each message of one stored request, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from context_proxy.history.conversation import Conversation, Note, RequestRecord, Summary
from context_proxy.history.message import Content, Kind, Message, MessageReader, Path, Role
from context_proxy.inspector.pages import Pages, Readable, Selection, excerpt
from context_proxy.inspector.prompt import (
    RequestLookups,
    StoredPrompt,
    describe_sources,
    has_thinking,
    lost_its_thinking,
    speaker_of,
)
from context_proxy.memory.references import JoinedHistory
from context_proxy.planning.checkpoint import (
    OPENING,
    Bound,
    Cause,
    Checkpoint,
    Clue,
    Edit,
    Excerpt,
    Form,
    Passage,
    Reason,
    Unpinned,
)
from context_proxy.prompt.render import Origin, shaped
from context_proxy.prompt.statements import Quote, Statements
from context_proxy.protocols import ADAPTERS
from context_proxy.recall.passages import Calls, text_of
from context_proxy.recall.rank import TOPIC_MESSAGES
from context_proxy.recall.search import QUESTION_CHARACTERS, Pasts, unwrapped
from context_proxy.recall.words import matching_words
from context_proxy.summaries.message import quoted_stretches
from context_proxy.summaries.tree import SummaryTree
from context_proxy.text.jsonio import Object
from context_proxy.text.plain import clip

FATES = ("kept", "summarised", "shortened", "recalled")
# A fate calls every folded message summarised. A status says so only if a summary of it was sent.
STATUSES = (*FATES, "excerpted", "omitted")
_WHY_PINNED = {
    Reason.TASK: "it is the task: the user message that opened the current run of tool steps, or came with it",
    Reason.ASIDE: "it arrived inside the current run of tool steps",
    Reason.EXCHANGE: "it is part of the exchange that the latest message follows",
    Reason.RULES: "it holds standing rules",
    Reason.STATE: "it holds state that is in force, such as a to-do list, a skill, a plan, an answer or a mode",
    Reason.EFFECT: "it changes the tools or a setting, or holds the provider's own compaction",
}
_WHAT_STAYED = {
    Form.WHOLE: "",
    Form.STUBS: " The results of other calls in it were shortened.",
    Form.WORDS: " The tool results in it were left out.",
    Form.TEXTS: " Only the part with the rules stayed.",
    Form.SEALED: " Only that part stayed.",
}

_NO_ROOM = {
    Bound.BUDGET: "The budget had no room for that. Raise compression.max_tokens if it is set, or use a larger window.",
    Bound.WINDOW: "The window had no room for that. Use a model with a larger one.",
    Bound.ALLOWANCE: "The room for pins was too small for that. Raise pin.max_tokens.",
    Bound.MESSAGES: "That would have made too many messages. Raise compression.max_messages.",
}
_CAUSES: dict[str, str] = {
    Cause.TOOLS_REFUSED: "The provider refused a request with the recall tool, so the tool is withdrawn for an hour. "
    "Set recall.tool to never if this model takes no tools.",
    Cause.TOOL_HAS_NO_ROOM: "The recall tool was withdrawn, since the prompt had no room for it. "
    "Lower the request's max_tokens, or use a larger window.",
    Cause.TOOL_CLASHES: "The recall tool was not offered, since the request cannot take it: it has n above one, "
    "the older functions field, a thread, or a tool of that name.",
    Cause.THINKING_REFUSED: "Earlier thinking was left out, since the provider has refused it in a changed prompt.",
    Cause.COUNT_TOO_LOW: "The provider's count was set aside: it was so low that the server must have dropped part of "
    "the prompt. Give the server a larger window, or set context_window to the one that it has.",
    Cause.COUNT_HAS_MORE: "The provider's count was set aside as the size of the prompt, since it takes in the work of "
    "its own tools, or a thread that it holds. The cost goes by that count.",
}

_STATED = "What the person laid down in it stayed word for word, among the statements."
_EXCERPTED = "It is too long for the window, so it kept its start and end (compression.long_message: excerpt)."
_MOST_WORDS = 8
# Where a message may stand whose match lifts this one, the likeliest first.
_NEIGHBOURS = [sign * distance for distance in range(1, TOPIC_MESSAGES + 1) for sign in (-1, 1)]
_PLAIN_CLUES = {
    "meaning": "It is close to the question in meaning.",
    "position": "The question asks for it by its place, or for what the person has said of themselves.",
    "day": "It arrived on a day that the question names, or tells of one.",
}


class Explanation:
    def __init__(
        self,
        conversation: Conversation,
        request: RequestRecord,
        checkpoint: Checkpoint,
        system_messages: list[Object],
        exchanges: Mapping[str, bytes],
        pasts: Pasts,
        reader: MessageReader,
    ) -> None:
        """`checkpoint` is the request's own, `exchanges` are those that it replays, and `pasts` those it quotes."""
        self._adapter = ADAPTERS[request.protocol]
        self._reader = reader
        with_reply = conversation.path_to(request.reply)
        self._path = with_reply[: request.length]
        self._reply = with_reply[request.length :]
        self._checkpoint = checkpoint
        self._system_messages = system_messages
        self._memory = JoinedHistory(self._path, self._reader, pasts)
        self._lookups = RequestLookups(request, checkpoint, exchanges, self._memory)
        self._summaries = SummaryTree(conversation.summaries).find_all(self._path, self._checkpoint.summary.spans)
        # For each recalled message, the question that it was put in front of.
        self._recalled_for = {
            passage.message: question
            for question, recalled in self._checkpoint.recalled.items()
            for passage in recalled.passages
            if self._reader.text(self._path[passage.message])  # an empty neighbour is chosen, but never quoted
        }
        notes = conversation.notes
        self._matches = {
            question: Matches(question, checkpoint, self._path, self._reader, notes) for question in checkpoint.recalled
        }
        self._prompt = StoredPrompt(
            self._adapter, checkpoint, system_messages, self._memory, self._summaries, self._lookups
        )
        self._replayed = {  # with the first message of its reply
            index: start
            for start in self._lookups.replayed
            for index in range(start, start + checkpoint.replays[start].length)
        }
        unpinned = checkpoint.of(Unpinned).get(OPENING, Unpinned(()))
        self._unpinned = {index: (reason, bound) for index, reason, bound in unpinned.messages}
        self._statuses = list(map(self._status, self._path))

    def describe(self, selection: Selection) -> Object:
        checkpoint = self._checkpoint
        pages = Pages(self._path, self._reader, selection)
        system = pages.system_prompt(self._system_messages)
        for readable in system:
            readable.mark_all(Origin.SYSTEM)
        fates, statuses = Counter(map(self._fate, range(len(self._path)))), Counter(self._statuses)
        return {
            "system": [excerpt(self._adapter.read(item).text()) for item in self._system_messages],
            "system_blocks": [readable.describe(selection.search) for readable in system],
            "pinned": list(checkpoint.pins),
            "summary_message": self._prompt.summary.text if self._prompt.summary else None,
            "recalled_into": sorted(checkpoint.recalled),
            "fates": {fate: fates[fate] for fate in FATES},
            "statuses": {status: statuses[status] for status in STATUSES},
            **pages.page(partial(self._row, pages, selection.search), partial(self._passes, selection)),
            "reply": excerpt("\n".join(filter(None, map(self._reader.text, self._reply)))),
            **self._folding(),
            **self._lookups.describe(),
        }

    def describe_prompt(self, *, start: int, limit: int, outline: bool) -> Object:
        reply = Content(Role.ASSISTANT, [part for one in self._reply for part in self._reader.content(one).parts])
        lookups = self._lookups.describe()
        return {
            **self._prompt.describe(start=start, limit=limit, outline=outline, statuses=self._statuses),
            **self._folding(),
            "compressed": self._checkpoint.is_compressed,
            "reply": Readable(reply, self._adapter.name).describe(),
            **{name: lookups[name] for name in ("offers_tool", "tools", "rounds")},
        }

    def _folding(self) -> Object:
        fields = ("start", "end", "depth", "tokens", "text")
        summaries = [
            {**{name: getattr(summary, name) for name in fields}, "forwarded_text": self._as_forwarded(summary)}
            for summary in self._summaries
        ]
        checkpoint = self._checkpoint
        causes = [{"cause": cause, "reason": reason} for cause, reason in _CAUSES.items() if cause in checkpoint.causes]
        return {"folded": checkpoint.cut, "superseded": checkpoint.start, "summaries": summaries, "causes": causes}

    def _as_forwarded(self, summary: Summary) -> str:
        return self._prompt.summary.summaries[summary.start] if self._prompt.summary else ""

    def _is_forwarded(self, index: int) -> bool:
        return index >= self._checkpoint.cut or index in self._checkpoint.pins

    def _passes(self, selection: Selection, index: int) -> bool:
        if selection.fate not in ("", self._fate(index)) or selection.status not in ("", self._statuses[index]):
            return False
        if selection.pinned and index not in self._checkpoint.pins:
            return False
        return not selection.forwarded or self._is_forwarded(index)

    def _fate(self, index: int) -> str:
        if self._statuses[index] in FATES:
            return self._statuses[index]
        return "kept" if self._is_forwarded(index) else "summarised"

    def _status(self, message: Message) -> str:
        index, summary = message.index, self._prompt.summary
        if self._went_whole(message):
            return "kept"
        if index in self._recalled_for or self._lookups.brought_back(index):
            return "recalled"
        if index in self._prompt.forms:
            return "shortened"
        if self._statements(index):
            return "excerpted"
        if summary and (index in summary.quotes or index in summary.digested):
            readable = Readable(self._reader.content(message), self._adapter.name)
            self._mark(readable, message)
            if readable.has_marks:  # the quote of a call may end before its arguments
                return "excerpted"
        covering = self._summary_of(index)
        is_summarised = index < self._checkpoint.start or (covering and self._as_forwarded(covering))
        return (
            "summarised"
            if is_summarised and not (self._is_passing(message) or self._is_reasoning(message))
            else "omitted"
        )

    def _went_whole(self, message: Message) -> bool:
        form = self._prompt.forms.get(message.index)
        if form is None:
            if self._is_reasoning(message) and self._lost_its_thinking(message.index):
                return False
            return message.index in self._replayed or self._is_carried(message)
        if form == message.item():
            return True
        readable = Readable(self._reader.content(message), self._adapter.name)
        readable.mark_kept(self._readable_form(message.index), Origin.MESSAGE)
        return readable.is_all_marked

    def _is_carried(self, message: Message) -> bool:
        is_listed = self._prompt.summary is not None and message.index in self._checkpoint.summary.carried
        return is_listed and not self._is_passing(message)

    def _is_passing(self, message: Message) -> bool:
        return message.role is Role.SYSTEM and self._reader.content(message).is_passing

    def _is_reasoning(self, message: Message) -> bool:
        if message.role is not Role.ASSISTANT or self._reader.simple_text(message) is not None:
            return False
        content = self._reader.content(message)
        return content.is_reasoning and has_thinking(content)

    def _lost_its_thinking(self, index: int) -> bool:
        return self._is_forwarded(index) and lost_its_thinking(self._checkpoint, self._replayed.get(index, index))

    def _summary_of(self, index: int) -> Summary | None:
        return next((summary for summary in self._summaries if summary.start <= index < summary.end), None)

    def _readable_form(self, index: int) -> Readable:
        return Readable(self._reader.read(self._prompt.forms[index]), self._adapter.name)

    def _mark(self, readable: Readable, message: Message) -> None:
        """Text that reached the model in several ways gets the mark of the most direct."""
        index, summary = message.index, self._prompt.summary
        text = self._reader.text(message)
        if summary and index in summary.quotes:
            for stretch in quoted_stretches(text, summary.quotes[index]):
                readable.mark_plain(stretch.start, stretch.stop, Origin.SUMMARY)
        for words in summary.digested.get(index, ()) if summary else ():
            readable.mark_words(words, Origin.SUMMARY)
        for quote in self._statements(index):
            readable.mark_plain(quote.start, quote.end, Origin.INSERT)
        for _, section, start, end in self._lookups.stretches(index):
            readable.mark_section(section, start, end, Origin.LOOKUP)
        for recalled in self._checkpoint.recalled.values():
            for passage in recalled.passages:
                if passage.message == index:
                    readable.mark_plain(passage.start, passage.end or len(text), Origin.RECALLED)
        if index in self._prompt.forms:
            readable.mark_kept(self._readable_form(index), Origin.MESSAGE)
        elif index in self._replayed:
            readable.mark_all(Origin.REPLAY)
        elif self._is_carried(message):
            readable.mark_all(Origin.SUMMARY)

    def _is_digested(self, index: int) -> bool:
        summary = self._prompt.summary
        is_quoted = summary is not None and (index in summary.quotes or index in summary.digested)
        return is_quoted and self._statuses[index] == "excerpted"

    def _statements(self, index: int) -> list[Quote]:
        blocks = self._checkpoint.of(Statements).values()
        return [quote for block in blocks for quote in block.quotes if quote.message == index]

    def _row(self, pages: Pages, search: str, message: Message) -> Object:
        index, checkpoint = message.index, self._checkpoint
        forwarded_text = forwarded_blocks = None
        if self._is_forwarded(index):
            form = shaped(self._prompt.item_as_sent(index), message, checkpoint, self._adapter)
            forwarded_text = excerpt(self._reader.read(form).text(), search)
        if index in self._prompt.forms and self._statuses[index] != "kept":
            forwarded = self._readable_form(index)
            forwarded.mark_all(Origin.MESSAGE)
            forwarded_blocks = pages.blocks(message, forwarded)
        readable = pages.readable(message)
        self._mark(readable, message)
        pin = checkpoint.pins.get(index)
        recalled = checkpoint.recalled.get(index)
        remembered = recalled.remembered if recalled else None
        return {
            "index": index,
            **speaker_of(self._reader.content(message)),
            "tokens": message.tokens,
            "fate": self._fate(index),
            "status": self._statuses[index],
            "pinned": pin.reason.name.lower() if pin else None,
            "reason": " ".join(self._reasons(message)),
            "text": excerpt(self._reader.text(message), search),
            "blocks": pages.blocks(message, readable),
            "forwarded_text": forwarded_text,
            "forwarded_blocks": forwarded_blocks,
            "recalled_text": self._prompt.recalled.get(index),
            "remembered_from": describe_sources(remembered, self._memory) if remembered else [],
        }

    def _reasons(self, message: Message) -> Iterator[str]:
        index = message.index
        yield self._reason(index)
        if index in self._unpinned:
            reason, bound = self._unpinned[index]
            yield f"It should have stayed word for word, since {_WHY_PINNED[reason]}. {_NO_ROOM[bound]}"
        yield from self._lookups.reasons(index)
        if self._statements(index):
            yield _STATED
        if self._lost_its_thinking(index) and has_thinking(self._reader.content(message)):
            yield "Its thinking was left out, since the provider ties that to the prompt before it, which has changed."

    def _reason(self, index: int) -> str:
        checkpoint = self._checkpoint
        if index in self._recalled_for:
            question = self._recalled_for[index]
            is_whole = any(p.message == index and p.is_whole for p in checkpoint.recalled[question].passages)
            what = "It was" if is_whole else "Passages of it were"
            fate = f"{what} put back word for word, for the question in message {question + 1}."
            excerpted = [_EXCERPTED] if index in checkpoint.of(Excerpt) else []
            return " ".join([*excerpted, fate, *self._matches[question].reasons(index)])
        if index in checkpoint.pruned:
            return "The client replaced it with a placeholder. Its stored text can still be recalled."
        if index in checkpoint.of(Excerpt):
            return _EXCERPTED
        if edits := checkpoint.at(index, Edit):
            return " ".join(edit.reason(self._path[index]) for edit in edits)
        if index in checkpoint.pins and checkpoint.version == 1:
            return "It opens the current turn, so it stayed while the turn's first steps were folded."
        if index in checkpoint.pins:
            pin = checkpoint.pins[index]
            return f"It is pinned, since {_WHY_PINNED[pin.reason]}.{_WHAT_STAYED[pin.form]}"
        if self._is_reasoning(self._path[index]) and not self._is_forwarded(index):
            return "It is reasoning, and was folded with its reply. Reasoning is never summarised or recalled."
        if index in checkpoint.orphans:
            return "It is reasoning that led only to a look-up. That look-up is not replayed, so it was left out too."
        if self._is_forwarded(index) and self._statuses[index] == "omitted":
            return "It holds nothing but thinking."
        if self._is_passing(self._path[index]):
            ending = "" if self._is_forwarded(index) else " It is folded, and no summary covers it."
            return f"Its `clear_at` has the provider show it only until the next user message.{ending}"
        if index < checkpoint.start and self._lookups.brought_back(index):
            return "The client replaced it with a summary of its own."
        if index < checkpoint.start:
            return "The client replaced it with a summary of its own. It can still be recalled, and was not."
        if self._is_carried(self._path[index]):
            return "A system message keeps its force, so it is repeated inside the summary message."
        if not checkpoint.is_compressed:
            return "The whole conversation was within the limits."
        if index >= checkpoint.cut:
            return "It is among the recent messages."
        return self._reason_for_folding(index)

    def _reason_for_folding(self, index: int) -> str:
        if not self._checkpoint.summary.limit:
            return "It was folded, and the latest message left no room for a summary."
        summary = self._summary_of(index)
        if summary and not self._as_forwarded(summary):
            return "It was folded, and there was no room for its summary."
        if summary:
            ending = "" if self._lookups.brought_back(index) else ", and not recalled"
            return f"It was folded into the summary of messages {summary.start + 1} to {summary.end}{ending}."
        if self._checkpoint.summary.is_digest:
            quoted = "a part of it" if self._is_digested(index) else "none of it"
            ending = "" if self._lookups.brought_back(index) else f", and the digest quotes {quoted}"
            return f"It was folded on a route that has no summariser{ending}."
        if self._is_digested(index):
            return "It was folded before its summary was ready, so a digest stood in for that part."
        ending = "" if self._lookups.brought_back(index) else ", and the digest that stood in has none of it"
        return f"It was folded before its summary was ready{ending}."


class Matches:
    """Why recall chose each message for one question, in sentences for people.

    A checkpoint has clues only for what cannot be worked out again. The question's own words are matched here.
    """

    def __init__(
        self, question: int, checkpoint: Checkpoint, path: Path, reader: MessageReader, notes: Iterable[Note]
    ) -> None:
        self._checkpoint = checkpoint
        self._recalled = checkpoint.recalled[question]
        self._path = path
        self._reader = reader
        self._notes = notes
        self._matched: dict[int, bool] = {}
        self._question = clip(unwrapped(path, question, reader, checkpoint), QUESTION_CHARACTERS)

    def reasons(self, index: int) -> list[str]:
        if self._checkpoint.version == 1:
            return []  # its passages were found by another search, which this one cannot explain
        reasons = [self._worded(clue) for clue in self._clues(index)]
        words = self._shared_words(index)[:_MOST_WORDS]
        if words:
            noun = "word" if len(words) == 1 else "words"
            reasons.append(f"It has the question's {noun} {', '.join(f'“{word}”' for word in words)}.")
        return reasons or [self._indirect_reason(index)]

    def _clues(self, index: int) -> list[Clue]:
        return [clue for clue in self._recalled.clues if clue.message == index]

    def _passages(self, index: int) -> list[Passage]:
        return [passage for passage in self._recalled.passages if passage.message == index]

    def _shared_words(self, index: int) -> list[str]:
        content = self._reader.content(self._path[index])
        text = content.text()
        quoted = [text_of(passage, text) for passage in self._passages(index)] or [text]
        return matching_words(self._question, "\n".join([content.name, *quoted]))

    def _worded(self, clue: Clue) -> str:
        if clue.source == "notes":
            note = next((note for note in self._notes if clue.message in note.messages and note.key == clue.key), None)
            return f"The question matches a note on it: “{note.text}”" if note else "The question matches a note on it."
        if clue.source == "query words":
            return f"It matches “{clue.key}”, which a model suggested as a search for the question."
        if clue.source == "definition":
            return f"It defines “{clue.key}”."
        return _PLAIN_CLUES.get(clue.source, f"The search by {clue.source} found it.")

    def _indirect_reason(self, index: int) -> str:
        message, calls = self._path[index], Calls(self._path, self._reader)
        for call_id in sorted(self._reader.content(message).ids(Kind.RESULT)):
            call = calls.answered_by(message, call_id)
            if call and self._passages(call.message) and self._has_matched(call.message):
                return f"It is the result of the call in message {call.message + 1}, which matched."
        for distance in _NEIGHBOURS:
            if self._has_matched(index + distance):
                place = "next to" if abs(distance) == 1 else "near"
                return f"It stands {place} message {index + distance + 1}, which matched."
        return "It has none of the question's words. It or a neighbour matches the task, or the turn before."

    def _has_matched(self, index: int) -> bool:
        if index not in self._matched:
            is_hidden = 0 <= index < len(self._path) and self._checkpoint.is_hidden(index)
            self._matched[index] = is_hidden and bool(self._clues(index) or self._shared_words(index))
        return self._matched[index]
