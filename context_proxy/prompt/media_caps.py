"""Keeps a prompt within a provider's caps on images and bytes, once it has been fitted to the window."""

from collections.abc import Iterable

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import Role
from context_proxy.immutable import replace
from context_proxy.planning.budget import TEXT_BYTES_PER_TOKEN, Attachment, Caps, to_leave_out
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.prompt.fitting import Fitting
from context_proxy.prompt.limits import meter_for
from context_proxy.prompt.shaping import shaped
from context_proxy.protocols.media import media_in
from context_proxy.text.jsonio import Object


async def lighten(
    fitting: Fitting, checkpoint: Checkpoint, previous: Checkpoint, fixed_tokens: int
) -> tuple[Checkpoint, int]:
    """The checkpoint with the media that it leaves out, and the tokens that this saves."""
    whole = replace(checkpoint, media_left_out={})
    path = fitting.path
    indexes = [index for index in whole.kept(len(path)) if path[index].estimated_tokens]
    caps = fitting.turn.caps(fitting.profile)
    return await run_sized(
        lambda: _lighten(fitting, whole, previous, indexes, fixed_tokens, caps),
        json_bytes=sum(len(path[index].payload) for index in indexes),
    )


def _lighten(
    fitting: Fitting, whole: Checkpoint, previous: Checkpoint, indexes: list[int], fixed_tokens: int, caps: Caps
) -> tuple[Checkpoint, int]:
    turn, focus, path = fitting.turn, fitting.focus, fitting.path
    meter = meter_for(turn, fitting.target)

    def item(index: int, checkpoint: Checkpoint) -> Object:
        return shaped(turn.item(index), path[index], checkpoint, turn.adapter)

    def tokens(index: int, checkpoint: Checkpoint) -> int:
        return meter.measured(turn.adapter.read(item(index, checkpoint))).tokens(meter.count)

    last_reply = next((message.index for message in reversed(path) if message.role is Role.ASSISTANT), -1)
    fixed, spare, gone = [], [], []
    for index in indexes:
        for place, media in enumerate(media_in(item(index, whole))):
            attachment = Attachment(index, place, media.name == "image", media.size, is_new=index > last_reply)
            is_the_users_own = index in (focus.latest, focus.question) and not media.is_result
            if is_the_users_own or path[index].role is Role.ASSISTANT:
                fixed.append(attachment)
            elif place in previous.media_left_out.get(index, ()):
                gone.append(attachment)
            else:
                spare.append(attachment)

    estimates = sum(min(path[index].estimated_tokens, whole.tokens_of(path[index])) for index in indexes)
    text_bytes = (fixed_tokens + whole.occupied_tokens(path) - estimates) * TEXT_BYTES_PER_TOKEN
    gone += to_leave_out(
        spare,
        caps,
        images=sum(attachment.is_image for attachment in fixed + spare),
        size=text_bytes + sum(attachment.size for attachment in fixed + spare),
    )
    lightened = replace(whole, media_left_out=_by_message(gone))
    return lightened, sum(tokens(index, whole) - tokens(index, lightened) for index in lightened.media_left_out)


def _by_message(attachments: Iterable[Attachment]) -> dict[int, tuple[int, ...]]:
    places: dict[int, tuple[int, ...]] = {}
    for attachment in sorted(attachments):
        places[attachment.message] = (*places.get(attachment.message, ()), attachment.place)
    return places
