"""The bounds on what requests and replies hold in memory, each lowered so that small bodies reach it."""

import json
import socket
import tracemalloc
from contextlib import ExitStack, contextmanager

import pytest

from context_proxy import limits
from context_proxy.concurrency import in_flight
from context_proxy.text import jsonio
from context_proxy.web import bodies
from testbed.process import eventually
from testbed.replies import Say
from tests.support.clients import events, user

SMALL = {"server": {"max_body_mb": 0.1, "in_flight_mb": 0.4}}  # a tenant may work on two large bodies at once
LARGE = {"model": "chat", "messages": [user("Go.")], "padding": "x" * 100_000}
CHAT = "/v1/chat/completions"
JSON_PATHS = [CHAT, "/v1/embeddings", "/v1/moderations", "/v1/conversations", "/context/preview"]


@contextmanager
def posted(rig, body, withheld=0):
    """A connection whose request is sent but for its last bytes, and whose reply is not read."""
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", rig.http.base_url.port), timeout=20) as connection:
        connection.sendall(head + data[: len(data) - withheld])
        yield connection


@contextmanager
def busy(rig, provider):
    """Two large requests whose streams go on until the block ends."""
    provider.answer = lambda _: Say("word " * 1000, pace=0.05)
    with posted(rig, {**LARGE, "stream": True}) as first, posted(rig, {**LARGE, "stream": True}) as second:
        assert b" 200 " in first.recv(20)
        assert b" 200 " in second.recv(20)
        provider.answer = lambda _: Say("Fine.")
        yield


def assert_all_released(rig):
    eventually(lambda: rig.app.bodies.arriving.used == rig.app.bodies.working.used == 0)


def test_a_large_request_waits_for_room_while_a_small_one_passes(start, provider):
    rig = start(SMALL)
    with ExitStack() as stack:
        with busy(rig, provider):
            waiting = stack.enter_context(posted(rig, LARGE))
            eventually(lambda: rig.app.bodies.arriving.used > 100_000)
            assert rig.client().send([user("Go.")]).status_code == 200
            assert len(provider.seen) == 3
        assert b" 200 " in waiting.recv(20)
    assert_all_released(rig)


def test_every_endpoint_refuses_a_body_that_finds_no_room(start, provider, monkeypatch, caplog):
    monkeypatch.setattr(in_flight, "WAIT_SECONDS", 0.01)
    rig = start(SMALL)
    with busy(rig, provider):
        refused = [rig.http.post(path, json=LARGE) for path in JSON_PATHS]
        refused.append(rig.http.post(CHAT, content=iter([json.dumps(LARGE).encode()])))  # chunked
        refused.append(rig.http.post(CHAT, json={**LARGE, "padding": [[]] * 5000}))  # short, but large once parsed
    for response in refused:
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert rig.metric('troubles_total{kind="overload"') == len(refused)
    assert "server.in_flight_mb" in caplog.text
    assert_all_released(rig)


def test_stalled_uploads_hold_only_their_bytes_and_their_tenants_share(start):
    rig = start(SMALL)
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(posted(rig, LARGE, withheld=100_000))
        assert rig.http.post(CHAT, json=LARGE).status_code == 200
        for _ in range(5):
            stack.enter_context(posted(rig, LARGE, withheld=1))
        eventually(lambda: rig.app.bodies.arriving.used > 500_000)
        assert rig.http.post(CHAT, json=LARGE).status_code == 503
        assert rig.http.post("/v1/audio/transcriptions", files={"file": b"x" * 100_000}).status_code == 503
        assert rig.http.post(CHAT, json=LARGE, headers={"x-api-key": "other"}).status_code == 200
        assert rig.client().send([user("Go.")]).status_code == 200
    assert_all_released(rig)


@pytest.mark.parametrize("limit", ["SILENCE_SECONDS", "UPLOAD_SECONDS"])
def test_an_upload_that_stalls_gets_408(start, monkeypatch, limit):
    monkeypatch.setattr(bodies, limit, 0.05)
    rig = start()
    with posted(rig, LARGE, withheld=1) as connection:
        assert b" 408 " in connection.recv(20)
        assert_all_released(rig)


def test_too_many_values_are_refused_unparsed_but_not_inside_a_string(start, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 3000)
    rig = start()
    values = json.dumps([{"a": "\\"}] * 2000)
    for path in JSON_PATHS:
        response = rig.http.post(path, content=values + " and not even JSON")
        assert (response.status_code, response.json()["error"]["code"]) == (400, "too_many_values")
    assert rig.http.post(CHAT, json={**LARGE, "padding": values}).status_code == 200


@pytest.mark.parametrize(("limit", "most"), [("MAX_REPLY_BYTES", 200), ("MAX_REPLY_VALUES", 5)])
def test_a_huge_reply_gets_502(start, monkeypatch, limit, most):
    monkeypatch.setattr(limits, limit, most)
    response = start().http.post(CHAT, json=LARGE)
    assert response.status_code == 502
    assert " over " in response.json()["error"]["message"]


def test_an_endless_stream_ends_in_an_error_event(start, provider, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAM_BYTES", 10_000)
    provider.answer = lambda _: Say("word " * 1000, pace=0.002)
    response = start().client().send([user("Go.")], stream=True)
    assert "it is over" in events(response)[-1]["error"]["message"]


def test_written_json_keeps_no_more_memory_than_its_length():
    text = "x" * 1_000_000
    tracemalloc.start()
    try:
        written = jsonio.dumps([text])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * len(written)
