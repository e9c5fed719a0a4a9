"""Gives a reply's citations the numbers that their sources have for the client: see protocols/messages/request.py."""

from collections.abc import Iterator

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.appends_and_edits import Case
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.render import shaped
from context_proxy.protocols import sse
from context_proxy.protocols.messages import request
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_text


class Citations:
    """For the reply to one draft. The history is read only once a reply cites something."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._numbers: request.Numbers | None = None

    async def renumbered(self, message: Object) -> Object:
        """The very one given, if it cites nothing."""
        if not request.cites_by_number(jsonio.dumps(message.get("content"))):
            return message
        return request.renumbered(message, await self._client_numbers()) or message

    async def renumbered_events(self, events: bytes) -> bytes:
        if not request.cites_by_number(events):
            return events
        numbers, written = await self._client_numbers(), []
        for event in sse.read(events):
            payload = event.payload(exact=True) if request.cites_by_number(event.raw) else None
            if payload is None:
                written.append(event.raw)
            elif payload := request.renumbered(payload, numbers):
                written.append(sse.encode(payload, name=as_text(payload.get("type"))))
        return b"".join(written)

    async def _client_numbers(self) -> request.Numbers:
        if self._numbers is None:
            turn = self._draft.turn
            reads = turn.asked.body_bytes, turn.path
            self._numbers = await run_sized(lambda: request.client_numbers(self._messages()), parses=reads)
        return self._numbers

    def _messages(self) -> Iterator[tuple[Object | None, Object | None]]:
        """A client that appends counts the whole conversation. One that drops messages counts what it has sent."""
        turn, checkpoint = self._draft.turn, self._draft.checkpoint
        first_own = turn.history.restored if turn.history.case is Case.WINDOW else 0
        kept = set(checkpoint.kept(len(turn.path)))
        for message in turn.path[turn.history.superseded :]:
            item = turn.item(message.index)
            forwarded = shaped(item, message, checkpoint, turn.adapter) if message.index in kept else None
            yield item if message.index >= first_own else None, forwarded
