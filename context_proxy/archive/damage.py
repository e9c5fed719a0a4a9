"""Names what a conversation has lost, for the export, the command and the inspector."""

from collections.abc import Callable, Sequence

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.history.conversation import Conversation, RequestRecord
from context_proxy.history.exchange import decode_exchange
from context_proxy.history.tree import UNDECODABLE, Remains, remains
from context_proxy.planning.checkpoint import decode_checkpoint
from context_proxy.store.conversations import (
    Overview,
    existing_uids,
    read_message_log,
    read_request_log,
)
from context_proxy.store.driver import Store
from context_proxy.text.jsonio import Object

_MOST_NUMBERS = 20  # that one sentence lists


async def newest_remains(store: Store, overview: Overview, conversation: Conversation) -> Remains:
    if not conversation.is_broken:
        return Remains(conversation.branch, missing=[])
    log = await read_message_log(store, overview.uid, end=conversation.state.messages)
    return await run_heavy(lambda: remains(log, conversation.state.head, overview.length))


async def damage_field(store: Store, overview: Overview, conversation: Conversation, newest: Remains) -> Object:
    """The field that names what is lost, if anything is."""
    requests = await read_request_log(store, overview.uid, start=0, end=conversation.state.requests)
    if None in requests and not await existing_uids(store, [overview.uid]):
        return {}  # it has just been deleted
    sentences = await run_heavy(lambda: _sentences(conversation, requests, newest.missing))
    return {"damage": sentences} if sentences else {}


def damaged_parts(request: RequestRecord | None) -> list[str]:
    if request is None:
        return ["record"]
    is_damaged = {
        "checkpoint": not _decodes(decode_checkpoint, request.checkpoint),
        "look-ups": bool(request.exchange) and not _decodes(decode_exchange, request.exchange),
        "bill": request.has_lost_bill,
    }
    return [part for part in is_damaged if is_damaged[part]]


def _sentences(
    conversation: Conversation, requests: Sequence[RequestRecord | None], missing: Sequence[int]
) -> list[str]:
    """A sentence for each kind of loss. `requests` are all of them, and `missing` are indexes on the newest branch."""
    losses, sentences = conversation.losses, []
    if missing:
        sentences.append(f"Messages missing from the newest branch: {_listed([index + 1 for index in missing])}.")
    # A message that has been sent again is no loss, though its first row is still missing.
    replies = [request.reply for request in requests if request]
    if losses.messages and not conversation.is_broken and not all(one in conversation.messages for one in replies):
        sentences.append("An older branch has lost a message, and is given only up to there.")
    if conversation.has_lost_system_prompt:
        sentences.append("The system prompt is missing.")
    if losses.summaries:
        sentences.append(f"Summaries that cannot be read: {losses.summaries:,}.")
    if losses.noted_spans:
        sentences.append(f"Sets of index notes that cannot be read: {losses.noted_spans:,}.")
    by_part: dict[str, list[int]] = {}
    for number, request in enumerate(requests, 1):
        for part in damaged_parts(request):
            by_part.setdefault(part, []).append(number)
    return sentences + [f"Requests whose {part} cannot be read: {_listed(by_part[part])}." for part in by_part]


def _decodes(decode: Callable[[bytes], object], data: bytes) -> bool:
    try:
        decode(data)
    except UNDECODABLE:
        return False
    return True


def _listed(numbers: Sequence[int]) -> str:
    more = len(numbers) - _MOST_NUMBERS
    return ", ".join(f"#{number}" for number in numbers[:_MOST_NUMBERS]) + (f" and {more:,} more" if more > 0 else "")
