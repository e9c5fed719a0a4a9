"""Puts stubs in the place of a message's media data. history/stubs.py says what they are for."""

from itertools import count

from context_proxy.history.content import Content, Part
from context_proxy.history.message import Message
from context_proxy.history.seams import has_normal_form
from context_proxy.history.stubs import Stub, map_strings
from context_proxy.immutable import replace
from context_proxy.protocols import dimensions
from context_proxy.protocols.parts import MEDIA_NAMES, is_blob, strings_in
from context_proxy.protocols.registry import READERS
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


def with_stubs(message: Message, likeliest_protocol: str) -> Message:
    """A stored message does not name its protocol. That is the one in which it has its ID."""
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
            stubbed = _stubbed(item, content, hash(message.payload))
            # A client may have put the data where the reader takes it for something else too.
            is_faithful = READERS[protocol](stubbed).normal_form() == content.normal_form()
            return replace(message, payload=jsonio.dumps(stubbed)) if is_faithful else message
    return message


def _stubbed(item: Object, content: Content, payload_hash: int) -> Object:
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
        return _stub(part, payload_hash, place, len(text)).text() if part else text

    stubbed: Object = map_strings(item, change)
    return stubbed


def _stub(part: Part, payload_hash: int, place: int, length: int) -> Stub:
    source = part.source or {}
    size = dimensions.picture_size(source) if part.name == "image" else None
    width, height = size or (0, 0)
    return Stub(
        payload_hash=payload_hash,
        place=place,
        length=length,
        identity=int(part.id, 16),
        estimate=part.estimate,
        width=width,
        height=height,
        pages=dimensions.pdf_pages(source) if part.name == "file" else 0,
    )
