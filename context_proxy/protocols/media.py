"""Finds the images, recordings and files in a message, and puts a note in the place of some.

A piece is known by its place among the message's media, counting those inside its tool results.
"""

from collections.abc import Container, Iterator
from itertools import count
from typing import Any, NamedTuple

from context_proxy.history.stubs import read_stub
from context_proxy.protocols.parts import MEDIA_NAMES, strings_in
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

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
    text_type = "input_text" if protocol == "responses" else "text"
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


def _length(text: str) -> int:
    stub = read_stub(text)
    return stub.length if stub else len(text)


def _name_of(part: Object) -> str | None:
    part_type = as_text(part.get("type"))
    if part_type == "document":
        # Citations name a document by its number in the request, so one that may be cited has to stay.
        is_citable = as_object(part.get("citations")).get("enabled")
        return "file" if as_object(part.get("source")).get("type") == "base64" and not is_citable else None
    words = part_type.split("_")
    return next((name for name in MEDIA_NAMES if name in words), None)
