"""A conversation's title: the first words that a person wrote in it, without what their client put around them."""

from collections.abc import Iterator

from context_proxy.history import client_wordings
from context_proxy.history.content import Role
from context_proxy.history.message import Message, Path
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import as_objects, as_text

_CHARACTERS = 120
_READ_CHARACTERS = 4096  # of each text; enough to know a credential that the title would cut
_MESSAGES = 8  # how many are looked at
_LARGEST_SOURCE = 128_000  # bytes; it is parsed at every turn, and an agent's rules may come in the same message
_NO_TASK = (
    client_wordings.NOTE,
    client_wordings.CODEX_CONTEXT,
    client_wordings.LOCAL_COMMAND,
    client_wordings.BARE_COMMAND,
)


def title_of(messages: Path) -> str:
    for message in messages[:_MESSAGES]:
        if message.role is Role.USER and len(message.payload) < _LARGEST_SOURCE:
            spoken = (masked(_spoken(text)[:_READ_CHARACTERS])[: 4 * _CHARACTERS] for text in _texts(message))
            title = " ".join(" ".join(spoken).split())[:_CHARACTERS]
            if title:
                return title if title.isprintable() else "".join(filter(str.isprintable, title))
    return ""


def _texts(message: Message) -> Iterator[str]:
    """Straight from the JSON, since reading the message would hash its media."""
    content = jsonio.loads_loosely(message.payload).get("content")
    if isinstance(content, str):
        yield content
    for part in as_objects(content):
        yield as_text(part.get("text"))


def _spoken(text: str) -> str:
    text = text.lstrip()
    while opening := client_wordings.NOTE_TAG.match(text):
        text = text.partition(f"</{opening[1]}>")[2].lstrip()
    if opening := client_wordings.PERSON_TAG.match(text):
        return text[opening.end() :].partition(f"</{opening[0][1:]}")[0]
    if any(wording.match(text) for wording in _NO_TASK):
        return ""
    note = client_wordings.NOTE_TAG.search(text, 0, 4 * _CHARACTERS)
    return text[: note.start()] if note else text
