"""Chooses the media to leave out of a prompt, for a provider that caps a request's images or bytes.

The oldest go first. Leaving one out changes the prompt from there on, so once a cap is passed, enough go to bring the
prompt down to half of it. The turns after that add to an unchanged prefix.
"""

from collections.abc import Sequence
from typing import NamedTuple

TEXT_BYTES_PER_TOKEN = 6  # on the high side, with the JSON around it


class Caps(NamedTuple):
    images: int | None = None
    size: int | None = None  # bytes


class Attachment(NamedTuple):
    """One image, recording or file that the prompt holds and could do without."""

    message: int
    place: int  # among that message's media
    is_image: bool
    size: int
    is_new: bool  # the model has not seen it yet, so it goes only if the cap itself demands that


def to_leave_out(attachments: Sequence[Attachment], caps: Caps, *, images: int, size: int) -> list[Attachment]:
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
