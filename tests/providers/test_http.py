"""A stream that only keeps its connection alive."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from context_proxy.errors import UpstreamError
from context_proxy.providers import http
from context_proxy.providers.upstream import UpstreamResponse
from testbed.provider import Raw
from tests.support.clients import PATHS, body_for, user

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own models


def post(rig, protocol, headers=None, words="Hi.", **fields):
    body = {"model": "chat", **body_for(protocol, [user(words)], **fields)}
    return rig.http.post(PATHS[protocol], json=body, headers=headers)


WORD = b'data: {"choices": [{"delta": {"reasoning_content": "Hm"}}]}\n\n'
KEEP_ALIVES = [
    [b": still working\n\n"],
    [b"\n"],
    [b"event: ping\n", b'data: {"type": "ping"}\n\n'],
    [b'event: keepalive\ndata: {"type": "keepalive", "sequence_number": 3}\n\n'],
    [b'data: {"choices": []}\n\n'],
    [b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}, "finish_reason": null}]}\n\n'],
]


@pytest.fixture
def clock(monkeypatch):
    """Each chunk takes a second, and so does the client between two."""
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=itertools.count().__next__))


def relayed(chunks, timeout):
    async def provide():
        for chunk in chunks:
            yield chunk

    async def read():
        target = SimpleNamespace(route=SimpleNamespace(name="chat", timeout=timeout))
        return [one async for one in http.unless_stalled(UpstreamResponse(200, [], chunks=provide()), target).chunks]

    return asyncio.run(read())


@pytest.mark.parametrize("keep_alive", KEEP_ALIVES)
def test_keep_alives_may_last_for_the_timeout_between_any_two_words(clock, keep_alive):
    pause = keep_alive * (10 // len(keep_alive))
    chunks = [*pause, WORD] * 3
    assert relayed(chunks, timeout=10) == chunks
    with pytest.raises(UpstreamError, match="only keep-alives"):
        relayed([*chunks, *pause, *keep_alive], timeout=10)


def test_the_client_is_told_of_a_stream_that_only_keeps_alive(start, provider, monkeypatch):
    monkeypatch.setattr(http, "_UNREAD_SECONDS", 0)
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=itertools.count(step=601).__next__))
    rig = start()
    provider.answer = lambda _: Raw(200, [b": still working\n\n"] * 3)
    assert rig.client().post([user("Go.")], stream=True).status_code == 504
    body = {"model": "chat", "messages": [user("Go.")], "stream": True}
    assert (
        "only keep-alives" in rig.http.post("/v1/chat/completions", json=body, headers={"x-context-bypass": "1"}).text
    )
