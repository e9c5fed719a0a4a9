"""Finds the proxy's markers in a model's calls.

A *marker* is the note that stands where the proxy has left something out of a prompt. A model that sees one in a file,
or in its own earlier call, may write it into a new call as though it were the text. The client would put that on disk.

Words are a marker only if the prompt has them and the client's own text has not, so an agent can still work on a file
that holds some. A model may also make up the number of characters, and that counts unless the client's text has a note
of that form.
"""

import re

from cachetools import LRUCache

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import UpstreamError
from context_proxy.history.exchange import TOOL_NAME
from context_proxy.history.message import Kind, Role
from context_proxy.planning.checkpoint import Edit
from context_proxy.prompt.draft import Draft, ResolvedTurn
from context_proxy.prompt.render import shaped
from context_proxy.protocols import sse
from context_proxy.protocols.base import Reply
from context_proxy.protocols.sse import CALL_SIGNS, CallDeltas, text_pieces
from context_proxy.text import jsonio

COPIED_MARKER = "copied_marker"

_CLIPPED = " characters left out"
# None has a character that JSON escapes, so they are spelt alike in a text, a payload and a call's arguments.
_MARKER = re.compile(
    rf"""
    \.\.\.[ ]\d{{1,12}}{re.escape(_CLIPPED)}
    | \[ (?!\.\.\.) [\w ,.…]{{1,80}}? [ ]left[ ]out [\w ,.]{{0,40}} \]
    | To[ ]read[ ]all[ ]of[ ]it:[ ]{TOOL_NAME}\(
    """,
    re.VERBOSE,
)
_SIGNS = (" left out", TOOL_NAME)  # each marker has one
_LONGEST_MARKER = 140
_LATEST_MESSAGES = 32  # among which a tool's result shows how the client calls its tools
_MOST_COPIERS = 1000
_MOST_JUDGED = 32  # different notes in one reply; each takes a search of the history


def copied_marker(advice: str = "Send the request again, and the model will be told of that.") -> UpstreamError:
    problem = "The model wrote one of the proxy's notes on shortened text into a tool call, in the place of that text."
    return UpstreamError(502, COPIED_MARKER, f"{problem} {advice}")


class Copiers(LRUCache[object, bool]):
    """The chats in which a marker has been copied since their last whole turn, so that a retry can be held back."""

    def __init__(self) -> None:
        super().__init__(_MOST_COPIERS)


class Markers:
    """Those of one turn. The history is searched only for words that a call holds."""

    def __init__(self, turn: ResolvedTurn, copiers: Copiers) -> None:
        self._turn = turn
        self._copiers = copiers
        self._draft: Draft | None = None
        self._judged: dict[str, bool] = {}  # for that draft

    def were_copied(self) -> bool:
        return bool(self._copiers) and self._chat() in self._copiers

    def forget(self) -> None:
        if self._copiers:
            self._copiers.pop(self._chat(), None)

    def _chat(self) -> object:
        """A chat goes by its first message, since a request that fails may leave no conversation behind."""
        asked, path = self._turn.asked, self._turn.path
        return asked.caller.tenant, asked.caller.user, asked.conversation, path[0].id if path else b""

    async def copied_into(self, reply: Reply, draft: Draft) -> str | None:
        """The first marker in the reply's calls of the client's tools."""
        if not draft.checkpoint.is_compressed:
            return None
        spelt = jsonio.dumps(reply.items)
        if not any(sign.encode() in spelt for sign in _SIGNS):
            return None

        def calls() -> str:
            kinds = (Kind.CALL, Kind.TEXT) if self._calls_in_words() else (Kind.CALL,)
            parts = (part for item in reply.items for part in self._turn.adapter.read(item).parts)
            return "\n".join(part.text for part in parts if part.kind in kinds and part.name != TOOL_NAME)

        return await self.first_in(await run_sized(calls, parses=spelt), draft)

    def watch(self, draft: Draft) -> "Watch | None":
        """For a streamed reply, if its prompt can have markers."""
        return Watch(self, draft, reads_words=self._calls_in_words()) if draft.checkpoint.is_compressed else None

    async def first_in(self, text: str, draft: Draft) -> str | None:
        if not any(sign in text for sign in _SIGNS):
            return None
        if draft is not self._draft:
            self._draft, self._judged = draft, {}
        turn = self._turn

        def find() -> str | None:
            for words in dict.fromkeys(_MARKER.findall(text)):
                if words not in self._judged and len(self._judged) < _MOST_JUDGED:
                    self._judged[words] = self._is_marker(words, draft)
                if self._judged.get(words):
                    return str(words)
            return None

        found = await run_sized(find, analyses=text, parses=turn.asked.body_bytes, scans=turn.path)
        if found:
            self._copiers[self._chat()] = True
        return found

    async def source_of(self, marker: str, draft: Draft) -> int | None:
        """The index of the message in which it stands for text, if there is just one."""
        turn = self._turn
        found = await run_sized(lambda: self._sources(marker, draft), parses=turn.asked.body_bytes, scans=turn.path)
        return found[0] if len(found) == 1 and marker.endswith(_CLIPPED) else None

    def _sources(self, words: str, draft: Draft) -> list[int]:
        """The messages that gained these words as they were shortened."""
        turn, checkpoint, wanted = self._turn, draft.checkpoint, words.encode()
        changed = (turn.path[index] for index in {*checkpoint.pins, *(index for index, _ in checkpoint.each(Edit))})
        return [
            message.index
            for message in changed
            if wanted in jsonio.dumps(shaped(turn.item(message.index), message, checkpoint, turn.adapter))
            and wanted not in message.payload
        ]

    def _is_marker(self, words: str, draft: Draft) -> bool:
        turn, prompt = self._turn, jsonio.dumps(draft.body)
        if words.endswith(_CLIPPED) and words.encode() not in prompt:
            words = f"{_CLIPPED} ...]"
        wanted = words.encode()
        if wanted not in prompt or wanted in jsonio.dumps([turn.system_messages, turn.request.tools]):
            return False
        holders = [message for message in turn.history.unpruned_path if wanted in message.payload]
        if any(message.role is not Role.ASSISTANT for message in holders):
            return False
        parts = (part for message in holders for part in turn.reader.content(message).parts)
        if any(part.kind is Kind.CALL and words in part.text for part in parts):
            return False
        return not holders or bool(self._sources(words, draft))  # the model may have spoken of a marker

    def _calls_in_words(self) -> bool:
        """Whether the model calls its tools in plain text, and gets their results as user messages."""
        turn = self._turn
        if turn.request.tools:
            return False
        result = next((one for one in reversed(turn.path[-_LATEST_MESSAGES:]) if one.role is Role.TOOL), None)
        return result is not None and not turn.reader.content(result).ids(Kind.RESULT)


class Watch:
    """Reads a stream before the client does. A marker ends before its call, so the call can be kept from ending."""

    def __init__(self, markers: Markers, draft: Draft, *, reads_words: bool) -> None:
        self._markers = markers
        self._draft = draft
        self._reads_words = reads_words
        self._calls = CallDeltas()
        self._tails: dict[int | None, str] = {}

    async def finds_one(self, events: bytes) -> bool:
        """`events` are whole ones."""
        if not self._reads_words and not any(map(events.__contains__, CALL_SIGNS)):
            return False
        added: dict[int | None, list[str]] = {}
        for event in sse.read(events):
            payload = event.payload() or {}
            for index, piece in (*self._calls.pieces(payload), *(text_pieces(payload) if self._reads_words else ())):
                if piece:
                    added.setdefault(index, [self._tails.get(index, "")]).append(piece)
        for index, pieces in added.items():
            text = "".join(pieces)
            self._tails[index] = text[-_LONGEST_MARKER:]
            if await self._markers.first_in(text, self._draft):
                return True
        return False
