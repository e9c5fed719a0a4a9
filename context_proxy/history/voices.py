"""Who is really speaking in the user's role: a person, the client itself, or a tool."""

import re

from context_proxy.history import client_wordings
from context_proxy.history.content import Content, Kind

_OPENING = 300  # characters that are looked at
_TAG_AROUND = re.compile(r"<[A-Za-z][\w-]*(?: [^<>\n]*)?>.*</[\w-]+>\Z", re.DOTALL)
_CLOSING_TAG = re.compile(r"</([\w.-]+)>\s*\Z")


def own_texts(content: Content) -> dict[int, str]:
    """The text parts of a user's message that are not inside a tool result, by their place among its parts."""
    return {
        place: part.text
        for place, part in enumerate(content.significant_parts())
        if part.kind is Kind.TEXT and not part.in_result
    }


def is_known_note(content: Content) -> bool:
    """Whether all of its text is in the words of a client's note."""
    texts = own_texts(content).values()
    return bool(texts) and all(client_wordings.NOTE.match(text.strip()) for text in texts)


def without_known_notes(content: Content) -> Content:
    notes = {place for place, text in own_texts(content).items() if client_wordings.NOTE.match(text.strip())}
    return content._replace(
        parts=[part for place, part in enumerate(content.significant_parts()) if place not in notes]
    )


def has_result_label(content: Content) -> bool:
    """Whether it opens as a tool's result does. It may still hold a person's words, such as an answer to the tool."""
    label = client_wordings.RESULT_AS_USER.match(next(iter(own_texts(content).values()), "").lstrip())
    return label is not None and not label["plain"]


def looks_like_note(content: Content) -> bool:
    """Clients wrap their notes in a tag. But so do some applications with a person's words, so this is only a hint."""
    texts = [text.strip() for text in own_texts(content).values()]
    return bool(texts) and all(client_wordings.NOTE.match(text) or _is_tagged(text) for text in texts)


def spoken_texts(content: Content) -> list[str]:
    """Its own texts without the notes among them. A text in an unknown tag counts only if there is no other."""
    texts = [text for text in own_texts(content).values() if not client_wordings.NOTE.match(text.strip())]
    return [text for text in texts if not _is_tagged(text.strip())] or texts


def may_be_text_result(text: str, reply_payload: bytes) -> bool:
    """A cheap first test, which spares most messages the reading of the reply before them."""
    return b"</" in reply_payload[-_OPENING:] or bool(client_wordings.RESULT_AS_USER.match(text.lstrip()))


def is_text_result(text: str, reply: str) -> bool:
    """Whether a user message is the result of a tool that the reply before it called in plain text."""
    opening = text.lstrip()[:_OPENING]
    if client_wordings.PERSON_TAG.search(opening):
        return False  # the tool asked the person something
    called = _CLOSING_TAG.search(reply[-_OPENING:])
    if called and re.match(rf"[\[<(](?:\w+[ _])?{re.escape(called[1])}", opening):
        return True  # the reply ends in a tag, and this opens with a label that names it
    result = client_wordings.RESULT_AS_USER.match(text.lstrip())
    if result and result["plain"]:
        return bool(client_wordings.TEXT_CALL.search(reply))
    return result is not None


def _is_tagged(text: str) -> bool:
    return text.endswith(">") and bool(_TAG_AROUND.match(text)) and not client_wordings.PERSON_TAG.search(text)
