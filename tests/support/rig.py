"""The real application on a real socket, in a thread of the test's process."""

import asyncio
import ssl
import threading

import httpx
import uvicorn

from context_proxy.cli.serve import listen
from context_proxy.settings.schema import Settings
from context_proxy.store import make_store
from context_proxy.web.app import Application
from context_proxy.web.connection import Connection
from testbed.process import eventually
from tests.support import loop_guard
from tests.support.clients import Client

NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every certificate for each client
_LOOP = asyncio.new_event_loop()  # one for every test, since LiteLLM keeps its connections in globals
loop_guard.watch(_LOOP)
threading.Thread(target=_LOOP.run_forever, daemon=True).start()


def run_on_loop(work, seconds=60):
    return asyncio.run_coroutine_threadsafe(work, _LOOP).result(seconds)


def http_client(url):
    return httpx.Client(base_url=url, timeout=60, verify=NO_TLS, trust_env=False)


def settings_for(provider, store, settings=None, routes=(), **route):
    upstream = {"api_base": provider.url, "api_key": "provider-secret", "protocols": ["chat", "responses", "messages"]}
    main = {"name": "chat", "model": "openai/mock", "context_window": 2000, **upstream, **route}
    return {"store": store, "routes": [main, *({**upstream, **other} for other in routes)], **(settings or {})}


class Rig:
    def __init__(self, provider, folder, settings=None, routes=(), wrap=None, clock=None, **route):
        self.provider, self.path, self._wrap, self._clock = provider, folder / "store.db", wrap, clock
        self.settings = Settings.model_validate(
            settings_for(provider, f"sqlite:///{self.path}", settings, routes, **route)
        )
        self.http = http_client("")
        self._start()

    def _start(self):
        self.store = make_store(self.settings.store)
        self.app = app = Application(
            self.settings, store=self._wrap(self.store) if self._wrap else self.store, clock=self._clock
        )
        self.engine = app.engine
        listener = listen("127.0.0.1", 0)
        self.url = self.http.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            app, http=Connection, log_config=None, access_log=False, lifespan="on", proxy_headers=False
        )
        self._server = uvicorn.Server(config)
        with loop_guard.excused():
            self._serving = asyncio.run_coroutine_threadsafe(self._server.serve([listener]), _LOOP)
            eventually(lambda: self._server.started or self._serving.done())
        assert self._server.started

    def stop(self):
        self._server.should_exit = True
        self._serving.result(60)

    def restart(self):
        self.stop()
        self._start()

    def run(self, work, seconds=60):
        return run_on_loop(work, seconds)

    def settle(self):
        """Wait for the background jobs."""
        self.run(self.engine.idle())

    def client(self, name="talk", protocol="chat", **options):
        return Client(self.http, name, protocol, **options)

    def export(self, name="talk", **headers):
        return (
            self.http.get(f"/context/conversations/{name}/export", headers=headers)
            .raise_for_status()
            .json()["messages"]
        )

    def conversations(self, **headers):
        return self.http.get("/context/conversations?limit=1000", headers=headers).raise_for_status().json()["data"]

    def ledger(self, name="talk"):
        return self.http.get(f"/context/conversations/{name}/requests?limit=2000").raise_for_status().json()["data"]

    def metric(self, start):
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"context_proxy_{start}"))
