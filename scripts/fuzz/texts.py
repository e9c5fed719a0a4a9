"""What is read out of free text and media: models' answers, providers' errors, named days, and sizes."""

import base64
from contextlib import suppress
from datetime import date

from context_proxy.history.dates import days_named
from context_proxy.protocols.media_tokens import pdf_pages, picture_size
from context_proxy.providers.refusals import read_refusal
from context_proxy.recall.key_prompts import Entry, read_notes, read_query_words
from context_proxy.recall_tool.definition import BadArgumentsError, read_arguments

_ENTRIES = [Entry(1, "user", "I moved to Lisbon."), Entry(2, "assistant", "When?")]


def text(data: bytes) -> None:
    """Nothing raises but a bad call of the recall tool, and a note cites only messages that it was given."""
    decoded = data.decode(errors="replace")
    for _, cited in read_notes(decoded, _ENTRIES) or ():
        assert set(cited) <= {1, 2}
    read_query_words(decoded)
    days_named(decoded, date(2026, 5, 5))
    read_refusal(400, data)
    with suppress(BadArgumentsError):
        read_arguments(decoded, 9)
    part = {"type": "image", "source": {"data": base64.b64encode(data).decode()}}
    picture_size(part)
    pdf_pages(part)


def seeds() -> list[bytes]:
    return [
        b"- The user moved to Lisbon in May 2026. [1, 2]",
        b'[{"note": "The user moved.", "messages": [1]}]',
        b'{"query": "Lisbon", "ref": "#3.1", "offset": 2}',
        b"What did I say 3 days ago, last week, on Monday, on 5 May 2026 and on 2026-05-01?",
        b'{"error": {"message": "The maximum context length is 4096 tokens. However, you requested 5000 tokens."}}',
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x09\0\0\0\x09" + bytes(200),
        b"\xff\xd8\xff\xc0\0\x11\x08\0\x09\0\x09" + bytes(200),
        b"GIF89a\x09\0\x09\0" + bytes(200),
        b"RIFF\0\0\0\0WEBPVP8X" + bytes(200),
        b"%PDF-1.5 /Type /Page /ObjStm stream\nx\x9c" + bytes(200),
    ]
