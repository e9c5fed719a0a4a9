"""The step that keeps a prompt within a provider's caps on images and bytes, once it fits the window.

The oldest media go first. Leaving one out changes the prompt from there on, so once a cap is passed, enough go to bring
the prompt down to half of it. The turns after that add to an unchanged prefix.
"""

from collections.abc import Sequence
from typing import NamedTuple

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import Message, Role
from context_proxy.planning.budget import TEXT_BYTES_PER_TOKEN, Caps
from context_proxy.planning.checkpoint import Checkpoint, Edit
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.render import edited, shaped
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.protocols.media import media_in, without_media
from context_proxy.text.jsonio import Object


class MediaLeftOut(Edit, frozen=True):
    kind = "media"
    lasts = True
    places: tuple[int, ...]  # among the message's media

    def reason(self, message: Message) -> str:
        return "The provider caps a request's images or bytes, so a note stood in for media in it."


@edited.register
def _with_notes_for_media(edit: MediaLeftOut, item: Object, adapter: ProtocolAdapter) -> Object:
    return without_media(item, edit.places, adapter.name)


class _Attachment(NamedTuple):
    """One image, recording or file that the prompt holds and could do without."""

    message: int
    place: int  # among that message's media
    is_image: bool
    size: int
    is_new: bool  # the model has not seen it yet, so it goes only if the cap itself demands that


async def cap_media(draft: Draft) -> None:
    turn, path, caps = draft.turn, draft.path, draft.profile.caps
    # A stored history may have more media than a request can hold. The oldest then go, as for a provider's cap.
    if turn.history.restored and turn.snapshot.messages.has_handles and (most := in_flight.largest()):
        caps = caps._replace(size=min(most, caps.size or most))
    if caps == Caps() and not draft.before_fold.of(MediaLeftOut):
        return
    whole = draft.checkpoint.with_records(MediaLeftOut, {})
    indexes = [index for index in whole.kept(len(path)) if path[index].estimated_tokens]
    draft.checkpoint, saved_tokens = await run_sized(
        lambda: _within(caps, draft, whole, indexes), parses=[path[index] for index in indexes]
    )
    draft.saved_tokens += saved_tokens


def _within(caps: Caps, draft: Draft, whole: Checkpoint, indexes: list[int]) -> tuple[Checkpoint, int]:
    """The checkpoint with the media that it leaves out of these messages, and the tokens that this saves."""
    turn, focus, path, meter = draft.turn, draft.focus, draft.path, draft.meter
    left_out = draft.before_fold.of(MediaLeftOut)

    def item(index: int, checkpoint: Checkpoint) -> Object:
        return shaped(turn.item(index), path[index], checkpoint, turn.adapter)

    def tokens(index: int, checkpoint: Checkpoint) -> int:
        return meter.measured(turn.adapter.read(item(index, checkpoint))).tokens(meter.count)

    last_reply = next((message.index for message in reversed(path) if message.role is Role.ASSISTANT), -1)
    fixed, spare, gone = [], [], []
    for index in indexes:
        for place, media in enumerate(media_in(item(index, whole))):
            attachment = _Attachment(index, place, media.name == "image", media.size, is_new=index > last_reply)
            is_the_users_own = index in (focus.latest, focus.question) and not media.is_result
            if is_the_users_own or path[index].role is Role.ASSISTANT:
                fixed.append(attachment)
            elif index in left_out and place in left_out[index].places:
                gone.append(attachment)
            else:
                spare.append(attachment)

    estimates = sum(min(path[index].estimated_tokens, whole.tokens_of(path[index])) for index in indexes)
    text_bytes = (draft.fixed_tokens + whole.occupied_tokens(path) - estimates) * TEXT_BYTES_PER_TOKEN
    gone += _to_leave_out(
        spare,
        caps,
        images=sum(attachment.is_image for attachment in fixed + spare),
        size=text_bytes + sum(attachment.size for attachment in fixed + spare),
    )
    places: dict[int, tuple[int, ...]] = {}
    for attachment in sorted(gone):
        places[attachment.message] = (*places.get(attachment.message, ()), attachment.place)
    lightened = whole.with_records(MediaLeftOut, {index: MediaLeftOut(some) for index, some in places.items()})
    return lightened, sum(tokens(index, whole) - tokens(index, lightened) for index in places)


def _to_leave_out(attachments: Sequence[_Attachment], caps: Caps, *, images: int, size: int) -> list[_Attachment]:
    """`attachments` are in the prompt's order. `images` and `size` are those of the whole request."""
    most_images = caps.images if caps.images is not None and images > caps.images else None
    most_size = caps.size if caps.size is not None and size > caps.size else None
    chosen = []
    for attachment in attachments:
        share = 1 if attachment.is_new else 0.5
        has_too_many = most_images is not None and images > most_images * share
        is_too_large = most_size is not None and size > most_size * share
        if is_too_large or (has_too_many and attachment.is_image):
            chosen.append(attachment)
            images -= attachment.is_image
            size -= attachment.size
    return chosen
