"""A client that stops sending or reading holds nothing for long."""

import json
import socket
from contextlib import contextmanager

import pytest

from context_proxy.web import connection
from testbed.process import eventually
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import user

APPENDED = "X-Conversation-Id: talk\r\nX-Context-History: append"


@contextmanager
def connected(rig, data):
    with socket.socket() as client:
        client.settimeout(20)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", rig.http.base_url.port))
        client.sendall(data.encode())
        yield client


def streamed_turn(padding=0):
    body = json.dumps({"model": "chat", "stream": True, "messages": [user("Go.")], "padding": "x" * padding})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n{APPENDED}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}"


def connections(rig):
    return len(rig._server.server_state.connections)


@pytest.mark.parametrize("sent", ["", "GET /healthz HTTP/1.1\r\nHost: loc"], ids=["nothing", "half a head"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_connection_with_no_whole_head_is_closed(start, sent, is_first):
    rig = start()
    rig._server.config.timeout_keep_alive = 0.3
    with connected(rig, sent if is_first else "GET /healthz HTTP/1.1\r\n\r\n") as client:
        if not is_first:
            assert b" 200 " in client.recv(4096)
            client.sendall(sent.encode())
        while client.recv(4096):
            pass


def test_a_reply_may_take_longer_than_a_head(start, provider):
    rig = start()
    rig._server.config.timeout_keep_alive = 0.3
    provider.answer = lambda _: Say("Late.", delay=0.6)
    assert "Late." in rig.client().send([user("Go.")]).text


@pytest.mark.parametrize("padding", [0, 70_000, 3_000_000])
def test_a_client_that_leaves_is_noticed_though_its_body_paused_the_reading(start, provider, padding):
    rig = start()
    provider.answer = lambda _: Say("Late.", delay=60)
    with connected(rig, streamed_turn(padding)):
        eventually(lambda: provider.seen)
    eventually(lambda: rig.metric('requests_total{protocol="chat",route="chat",status="499"') == 1)


def test_a_stream_that_is_not_read_frees_its_conversation_within_the_routes_timeout(start, provider, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 3600)
    rig = start(routes=[{"name": "patient", "context_window": 2000}], timeout=1)
    event = f"data: {json.dumps({'choices': [{'delta': {'content': 'word ' * 20_000}}]})}\n\n".encode()
    provider.answer = lambda _: Raw(200, [event] * 300)
    with connected(rig, streamed_turn()) as client:
        assert b" 200 " in client.recv(20)
        provider.answer = lambda _: Say("Fine.")
        rig.client(history="append", model="patient").send([user("Next.")])
    assert rig.metric('requests_total{protocol="chat",route="chat",status="499"') == 1


def test_a_whole_reply_counts_as_in_flight_until_its_client_is_dropped(start, provider, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 1)
    rig = start()
    provider.answer = lambda _: Raw(200, {"id": "resp_1", "output": [], "padding": "x" * 12_000_000})
    rig.client(None, "responses").send([user("Go.")])
    eventually(lambda: rig.app.bodies.working.used == 0)
    before = connections(rig)
    with connected(rig, "GET /v1/responses/resp_1 HTTP/1.1\r\nHost: localhost\r\n\r\n") as client:
        assert b" 200 " in client.recv(20)
        rig.http.get("/healthz")
        assert rig.app.bodies.working.used > 12_000_000
        eventually(lambda: connections(rig) <= before and rig.app.bodies.working.used == 0)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_turn_waits_for_the_one_before_it_no_longer_than_the_routes_timeout(start, provider, replicas):
    rigs = [start(routes=[{"name": "hasty", "context_window": 2000, "timeout": 0.2}]) for _ in range(replicas)]
    provider.answer = lambda _: Say("word " * 1000, pace=0.05)
    with connected(rigs[0], streamed_turn()) as client:
        assert b" 200 " in client.recv(20)
        provider.answer = lambda _: Say("Fine.")
        refused = rigs[-1].client(history="append", model="hasty").post([user("Next.")])
        assert (refused.json()["error"]["code"], refused.headers["retry-after"]) == ("conversation_busy", "1")
    rigs[-1].client(history="append").send([user("Next.")])
