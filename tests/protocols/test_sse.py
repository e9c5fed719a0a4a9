import pytest

from context_proxy.errors import UpstreamError
from context_proxy.protocols import sse


@pytest.mark.parametrize(
    ("raw", "data"),
    [
        (b"data:tight\n\n", b"tight"),
        (b"data:  spaced\n\n", b" spaced"),
        (b"data: one\nid: 7\ndata: two\n\n", b"one\ntwo"),
        (b"\xef\xbb\xbfdata: after a byte order mark\n\n", b"after a byte order mark"),
        (b": data: in a comment\n\n", None),
    ],
)
def test_an_events_data_is_read_from_its_data_lines(raw, data):
    assert sse.Reader().feed(raw) == [sse.Event(raw, data)]


def test_an_unfinished_event_is_held_until_the_stream_ends():
    reader = sse.Reader()
    assert reader.feed(b"data: a\n\ndata: b") == [sse.Event(b"data: a\n\n", b"a")]
    assert not reader.is_empty
    assert reader.finish() == sse.Event(b"data: b", b"b")


def test_an_event_that_never_ends_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 2**20)
    reader = sse.Reader()
    assert reader.feed(b"x" * 2**20) == []
    with pytest.raises(UpstreamError, match="over 1 MB"):
        reader.feed(b"x")


def test_a_whole_stream_is_read_to_its_last_byte_and_only_an_object_is_a_payload():
    stream = b'data: {"a": 1}\r\n\r\n: ping\n\ndata: [1]\n\ndata: [DONE]\n\ndata: {"b": 2}'
    events = sse.read(stream)
    assert b"".join(event.raw for event in events) == stream
    assert [event.payload() for event in events] == [{"a": 1}, None, None, None, {"b": 2}]


def test_an_exact_payload_keeps_a_huge_integer():
    (event,) = sse.read(sse.encode({"id": 2**64 + 1}))
    assert event.payload(exact=True) == {"id": 2**64 + 1}
