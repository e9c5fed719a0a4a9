"""How the real command ends."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from testbed.process import ProxyProcess, answers, eventually
from testbed.replies import Say
from tests.support.clients import PATHS, Client, events, user
from tests.support.rig import http_client, settings_for


def test_requests_that_outlast_the_drain_end_in_errors(provider, tmp_path):
    settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db", {"server": {"drain_seconds": 0}})
    provider.answer = lambda _: Say("word " * 1000, pace=0.02)
    with ProxyProcess(tmp_path, settings) as proxy, ThreadPoolExecutor(8) as pool:
        http, bypassing = http_client(proxy.url), http_client(proxy.url)
        bypassing.headers["x-context-bypass"] = "true"
        streaming = []
        http.event_hooks["response"] = bypassing.event_hooks["response"] = [streaming.append]
        clients = [*(Client(http, protocol, protocol) for protocol in PATHS), Client(bypassing, None, "messages")]
        streams = [pool.submit(client.send, [user("Go.")], stream=True) for client in clients]
        eventually(lambda: len(streaming) == len(streams))

        provider.answer = lambda _: Say("Late.", delay=5)
        with unfinished_preview(proxy.port) as preview:
            whole = pool.submit(http.request, **Client(http).request([user("Go.")]))
            eventually(lambda: len(provider.seen) == len(streams) + 1)
            proxy.process.terminate()
            assert preview.recv(12) == b"HTTP/1.1 503"

        for stream in streams:
            assert "was stopped" in events(stream.result())[-1]["error"]["message"]
        numbers = [event["sequence_number"] for event in events(streams[1].result())]
        assert numbers == list(range(len(numbers)))
        assert (whole.result().status_code, whole.result().headers["retry-after"]) == (503, "1")
        proxy.process.wait(20)
    assert proxy.log.count("cut_short") == len(streams) + 2
    assert "Traceback" not in proxy.log


def unfinished_preview(port):
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    connection.sendall(b"POST /context/preview HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
    return connection


def test_workers_end_when_their_parent_is_killed(provider, tmp_path):
    settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db")
    with ProxyProcess(tmp_path, settings, "--workers", "2", environment={"TMPDIR": str(tmp_path)}) as proxy:
        try:
            proxy.process.kill()
            eventually(lambda: not answers(proxy.port, "/healthz"))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(proxy.process.pid, signal.SIGKILL)
