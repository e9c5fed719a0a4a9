"""The images, recordings and files in a message: finding them, and putting a note or a handle in their place.

A piece is known by its place among the message's media, counting those inside its tool results.
"""

from collections.abc import Container, Iterator
from itertools import count
from typing import Any, NamedTuple

from context_proxy.history.message import Content, MediaHandle, Message, Part, read_handle
from context_proxy.history.tree import has_normal_form
from context_proxy.immutable import replace
from context_proxy.protocols import ADAPTERS, READERS, media_tokens
from context_proxy.protocols.parts import MEDIA_NAMES, is_blob, strings_in
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text, map_strings

_FIELDS_WITH_PARTS = ("content", "output")


class Media(NamedTuple):
    name: str
    size: int  # about its bytes in a request
    is_result: bool  # a tool returned it


def media_in(item: Object, *, is_result: bool = False) -> Iterator[Media]:
    for field in _FIELDS_WITH_PARTS:
        for part in as_objects(item.get(field)):
            name = _name_of(part)
            if name:
                yield Media(name, sum(map(_length, strings_in(part))), is_result)
            elif part.get("type") == "tool_result":
                yield from media_in(part, is_result=True)


def count_images(items: Any) -> int:
    return sum(media.name == "image" for item in as_objects(items) for media in media_in(item))


def without_media(item: Object, places: Container[int], protocol: str) -> Object:
    text_type = ADAPTERS[protocol].text_type
    next_place = count()

    def edit(holder: Object) -> Object:
        fields = [field for field in _FIELDS_WITH_PARTS if isinstance(holder.get(field), list)]
        return holder | {field: [edit_part(part) for part in holder[field]] for field in fields}

    def edit_part(part: Any) -> Any:
        name = _name_of(as_object(part))
        if name and next(next_place) in places:
            cache_mark = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
            return {"type": text_type, "text": f"[{name} left out]", **cache_mark}
        return edit(part) if as_object(part).get("type") == "tool_result" else part

    return edit(item)


def with_handles(message: Message, likeliest_protocol: str) -> Message:
    """The message with a `MediaHandle` in the place of its media's data.

    A stored message does not name its protocol. That is the one in which it has its ID.
    """
    try:
        item = message.item()
    except ValueError:
        return message  # its row is damaged, which must not keep the others from loading
    for protocol in sorted(READERS, key=lambda name: name != likeliest_protocol):
        try:
            content = READERS[protocol](item)
        except ValueError:
            continue
        if has_normal_form(message, content.normal_form()):
            light = _item_with_handles(item, content, hash(message.payload))
            # A client may have put the data where the reader takes it for something else too.
            is_faithful = READERS[protocol](light).normal_form() == content.normal_form()
            return replace(message, payload=jsonio.dumps(light)) if is_faithful else message
    return message


def _length(text: str) -> int:
    handle = read_handle(text)
    return handle.length if handle else len(text)


def _name_of(part: Object) -> str | None:
    part_type = as_text(part.get("type"))
    if part_type == "document":
        # Citations name a document by its number in the request, so one that may be cited has to stay.
        is_citable = as_object(part.get("citations")).get("enabled")
        return "file" if as_object(part.get("source")).get("type") == "base64" and not is_citable else None
    words = part_type.split("_")
    return next((name for name in MEDIA_NAMES if name in words), None)


def _item_with_handles(item: Object, content: Content, payload_hash: int) -> Object:
    # A part's source shares its strings with the item, so they are told apart without being compared.
    holders = {
        id(text): part
        for part in content.parts
        if part.name in MEDIA_NAMES
        for text in strings_in(part.source)
        if is_blob(text)
    }
    places = count()

    def change(text: str) -> str:
        place, part = next(places), holders.get(id(text))
        return _handle(part, payload_hash, place, len(text)).text() if part else text

    light: Object = map_strings(item, change)
    return light


def _handle(part: Part, payload_hash: int, place: int, length: int) -> MediaHandle:
    source = part.source or {}
    size = media_tokens.picture_size(source) if part.name == "image" else None
    width, height = size or (0, 0)
    return MediaHandle(
        payload_hash=payload_hash,
        place=place,
        length=length,
        identity=int(part.id, 16),
        estimate=part.estimate,
        width=width,
        height=height,
        pages=media_tokens.pdf_pages(source) if part.name == "file" else 0,
    )
