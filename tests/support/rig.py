"""The real application on a real socket, in a thread of the test's process."""

import asyncio
import ssl
import sys
import threading

import httpx
import uvicorn

from context_proxy.app import App, make_store
from context_proxy.cli.serve import listen
from context_proxy.settings.schema import Settings
from testbed.process import eventually
from tests.support.clients import Client

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every certificate for each client


def http_client(url):
    return httpx.Client(base_url=url, timeout=60, verify=_NO_TLS, trust_env=False)


def settings_for(provider, store, settings=None, routes=(), **route):
    upstream = {"api_base": provider.url, "api_key": "provider-secret", "protocols": ["chat", "responses", "messages"]}
    main = {"name": "chat", "model": "openai/mock", "context_window": 2000, **upstream, **route}
    return {"store": store, "routes": [main, *({**upstream, **other} for other in routes)], **(settings or {})}


class Rig:
    def __init__(self, provider, folder, settings=None, routes=(), wrap=None, **route):
        self.provider, self.path, self._wrap = provider, folder / "store.db", wrap
        self.settings = Settings.model_validate(
            settings_for(provider, f"sqlite:///{self.path}", settings, routes, **route)
        )
        self.http = http_client("")
        self._start()

    def _start(self):
        if clients := getattr(sys.modules.get("litellm"), "in_memory_llm_clients_cache", None):
            clients.flush_cache()  # they belong to event loops that have closed
        store = make_store(self.settings.store)
        self.app = App(self.settings, store=self._wrap(store) if self._wrap else store)
        listener = listen("127.0.0.1", 0)
        self.url = self.http.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(self.app.web(), log_config=None, access_log=False, lifespan="on", proxy_headers=False)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(listener),))
        self._thread.start()
        eventually(lambda: self._server.started or not self._thread.is_alive())
        assert self._server.started

    async def _serve(self, listener):
        self._loop = asyncio.get_running_loop()
        await self._server.serve([listener])

    def stop(self):
        if self._thread.is_alive():
            self._server.should_exit = True
            self._thread.join()

    def restart(self):
        self.stop()
        self._start()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def settle(self):
        """Wait for the background jobs."""
        self.run(self.app.means.background.idle())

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
