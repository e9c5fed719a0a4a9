"""Keep-alives are not the start of a reply."""

import json

import pytest

from testbed import replies
from testbed.provider import Raw, error
from testbed.replies import Say
from tests.support.clients import events, turns, user

LONG = [*turns(40), user("Next.")]
OVERFLOW = {"type": "error", "error": {"message": "maximum context length is 2000 tokens"}}
KEEP_ALIVES = [
    ("chat", b": still working\n\n"),
    ("chat", b'data: {"choices": [], "prompt_filter_results": []}\n\n'),
    ("chat", b"event: ping\ndata: ping\n\n"),
    ("responses", b": still working\n\n"),
    ("messages", b'event: ping\ndata: {"type": "ping"}\n\n'),
]
COMMENT = b": still working\n\n"


def overflows_after(provider, opening, then):
    refusal = Raw(200, [*opening, f"event: error\ndata: {json.dumps(OVERFLOW)}\n\n".encode()])
    provider.window = None
    provider.answer = lambda seen: refusal if seen.tokens > 2000 else then


@pytest.mark.parametrize(("protocol", "keep_alive"), KEEP_ALIVES)
def test_an_overflow_after_a_keep_alive_is_retried_unseen(start, provider, protocol, keep_alive):
    overflows_after(provider, [keep_alive], then=Say("Fits."))
    response = start(context_window=50_000).client(protocol=protocol).send(LONG, stream=True)
    assert (response.headers["x-context-action"], "Fits." in response.text) == ("compressed", True)
    assert "maximum context" not in response.text


def test_keep_alives_that_go_on_reach_the_client_and_the_request_is_still_retried(start, provider, monkeypatch):
    monkeypatch.setattr("context_proxy.gateway.relay.KEEP_ALIVE_HOLD_SECONDS", 0)
    overflows_after(provider, [COMMENT] * 20, then=Say("Fits."))
    rig = start(context_window=50_000)
    response = rig.client().send(LONG, stream=True)
    assert response.content.startswith(COMMENT)
    assert "maximum context" not in response.text
    assert rig.export()[-1]["content"] == "Fits."


def test_a_retry_that_fails_after_keep_alives_went_out_ends_in_an_error_event(start, provider, monkeypatch):
    monkeypatch.setattr("context_proxy.gateway.relay.KEEP_ALIVE_HOLD_SECONDS", 0)
    overflows_after(provider, [COMMENT] * 20, then=error(429, "Slow down."))
    (event,) = events(start(context_window=50_000).client().send(LONG, stream=True))
    assert "Slow down." in event["error"]["message"]


def test_a_stream_that_breaks_inside_a_comment_gets_no_invented_ending(start, provider):
    opening = list(replies.events("chat", replies.whole("chat", Say("One two three."), 9)))[:2]
    provider.answer = lambda _: Raw(200, [*opening, b": still wor"])
    rig = start()
    assert events(rig.client().send([user("Go.")], stream=True))[-1]["error"]["code"] == "upstream_stream_broken"
    assert rig.conversations() == []
