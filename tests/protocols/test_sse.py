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
