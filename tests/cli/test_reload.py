"""SIGHUP, sent to the real command."""

import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from testbed.process import ProxyProcess, eventually
from testbed.replies import Say
from tests.support.clients import PATHS, Client, prose, turns, user
from tests.support.rig import http_client, settings_for

pytestmark = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="workers are found in /proc")
REPLY = "One two three four."
ENDINGS = {"chat": "[DONE]", "responses": "response.completed", "messages": "message_stop"}


def version(provider, number, **others):
    """Each version has a model of its own, and revokes the key of the one before."""
    auth = {"keys": [{"name": "load", "key": "lasting-key"}, {"name": "web", "key": f"web-key-{number}"}]}
    settings = {"auth": {**auth, "admin_key": "admin-key"}, **others}
    return settings_for(provider, "sqlite:///store.db", settings, model=f"openai/model-{number}")


def reloads(proxy):
    return re.findall(r"(?:Reloaded|Not reloaded).*", proxy.log)


def reload(proxy, folder, settings, send=os.kill):
    """The line that the proxy logs for it."""
    before = len(reloads(proxy))
    (folder / "proxy.yaml").write_text(settings if isinstance(settings, str) else yaml.safe_dump(settings))
    send(proxy.process.pid, signal.SIGHUP)
    return eventually(lambda: reloads(proxy)[before:])[0]


def get(proxy, path, key):
    with http_client(proxy.url) as http:
        return http.get(path, headers={"x-api-key": key})


def counted(proxy):
    found = re.findall(r'reloads_total\{outcome="(\w+)"\} (\S+)', get(proxy, "/metrics", "admin-key").text)
    return {outcome: float(number) for outcome, number in found}


def workers(proxy):
    pid = proxy.process.pid
    found = set()
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):  # it has ended
            if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                found.add(int(child))
    return found


@contextmanager
def stopped(worker):
    """So that the other worker takes every connection."""
    os.kill(worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def model_for(proxy, provider, key):
    """On a new connection, and past the store, whose lock a stopped worker may hold."""
    with http_client(proxy.url) as http:
        client = Client(http, key=key)
        client.headers["x-context-bypass"] = "true"
        client.say("Which model?")
    return provider.last.body["model"]


def keep_asking(proxy, protocol, done):
    with http_client(proxy.url) as http:
        client = Client(http, protocol, protocol, key="lasting-key")
        client.messages = turns(20)
        while not done.is_set():
            assert ENDINGS[protocol] in client.say(prose(len(client.messages), 100), REPLY, stream=True).text


def reload_twenty_times_under_load(proxy, provider, folder):
    held = Say("word " * 4000, pace=0.02)  # it outlasts the reloads, and then hurries
    provider.answer = lambda seen: held if "Hold on." in seen.text else Say(REPLY, pace=0.02)
    done = threading.Event()
    with (
        ThreadPoolExecutor() as threads,
        http_client(proxy.url) as http,
        http.stream(**Client(http, key="web-key-0").request([user("Hold on.")], stream=True)) as stream,
    ):
        load = [threads.submit(keep_asking, proxy, protocol, done) for protocol in PATHS]
        try:
            for number in range(1, 21):
                send = os.killpg if number % 2 else os.kill
                assert "Changed: auth, routes." in reload(proxy, folder, version(provider, number), send)
                assert get(proxy, "/v1/models", f"web-key-{number - 1}").status_code == 401
                assert get(proxy, "/v1/models", f"web-key-{number}").status_code == 200
            assert "conversation=talk" not in proxy.log, "the first stream must still be open"
        finally:
            done.set()
            held.pace = 0
        assert stream.read().endswith(b"data: [DONE]\n\n")
    for client in load:
        client.result()
    assert len({seen.body["model"] for seen in provider.chats}) > 2
    assert re.findall(".*(?:ERROR|WARNING|Traceback|Warning).*", proxy.log) == []
    assert counted(proxy) == {"applied": 20, "needs_restart": 0, "refused": 0}


def test_twenty_reloads_under_load_fail_no_request_and_of_rapid_ones_the_last_wins(provider, tmp_path):
    with ProxyProcess(tmp_path, version(provider, 0)) as proxy:
        reload_twenty_times_under_load(proxy, provider, tmp_path)

        for number in range(21, 31):
            (tmp_path / "proxy.yaml").write_text(yaml.safe_dump(version(provider, number)))
            proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: get(proxy, "/v1/models", "web-key-30").status_code == 200)
        assert model_for(proxy, provider, "web-key-30") == "model-30"


def test_twenty_reloads_reach_both_workers_and_one_that_is_starting_gets_the_last_good_settings(provider, tmp_path):
    with ProxyProcess(tmp_path, version(provider, 0), "--workers", "2") as proxy:
        eventually(lambda: len(workers(proxy)) == 2)
        killed, other = first_workers = workers(proxy)
        reload_twenty_times_under_load(proxy, provider, tmp_path)
        assert workers(proxy) == first_workers
        for worker in first_workers:
            with stopped(worker):
                assert model_for(proxy, provider, "web-key-20") == "model-20"

        os.kill(killed, signal.SIGSTOP)
        time.sleep(1)  # so that it dies during a health check
        os.kill(killed, signal.SIGKILL)
        (starting,) = eventually(lambda: workers(proxy) - first_workers)
        good = version(provider, 21, server={"log_format": "json", "cache_mb": 1, "port": 1})
        assert "Not changed until a restart: server.cache_mb." in reload(proxy, tmp_path, good, os.killpg)
        assert "proxy.yaml:1: not valid YAML" in reload(proxy, tmp_path, "routes: [", os.killpg)
        for worker in (starting, other):
            with stopped(worker):
                assert model_for(proxy, provider, "web-key-21") == "model-21"
                assert counted(proxy) == {"applied": 20, "needs_restart": 1, "refused": 1}
        assert workers(proxy) == {starting, other}

    lines = [json.loads(line) for line in proxy.log.splitlines() if line.startswith("{")]
    assert [line["reload"] for line in lines if "reload" in line] == ["needs_restart", "refused"]
    assert len([line for line in lines if line.get("model") == "chat"]) == 2  # one from each worker
    assert "web-key" not in proxy.log
