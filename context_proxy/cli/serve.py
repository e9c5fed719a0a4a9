"""context-proxy serve"""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.supervisors import Multiprocess

from context_proxy.cli.reload import Broadcast, Reloader, Revision, SettingsFile, Subscription, reload_on_hangup
from context_proxy.concurrency import tasks
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError, UsageError
from context_proxy.settings.schema import Settings
from context_proxy.store import make_store
from context_proxy.telemetry import logs
from context_proxy.telemetry.metrics import MULTIPROCESS_VARIABLE
from context_proxy.web.app import Application
from context_proxy.web.connection import Connection
from context_proxy.web.replies import error_response, json_response

_UNANSWERED_SECONDS = 3  # a request that comes while the store is being opened waits this long at most


def run(options: Namespace) -> None:
    tasks.keep_level()
    flags = {name: getattr(options, name) for name in ("host", "port", "allow_unauthenticated")}
    file = SettingsFile(options.config, flags={name: value for name, value in flags.items() if value is not None})
    settings, server = file.settings, file.settings.server
    app = Application(settings)
    listener = listen(server.host, server.port)
    logs.configure(server.log_format)
    asyncio.run(_migrate_while_alive(settings, listener))
    address = f"http://{f'[{server.host}]' if ':' in server.host else server.host}:{listener.getsockname()[1]}"
    logging.getLogger("context_proxy").info("Listening on %s. The API is at /v1 and the inspector at /ui/.", address)
    if options.workers == 1:
        reload_on_hangup(Reloader(file, partial(_apply, app)).reload)
        serve(app, settings, listener)
        return
    with tempfile.TemporaryDirectory(prefix="context-proxy-metrics-") as folder:
        os.environ[MULTIPROCESS_VARIABLE] = folder
        broadcast = Broadcast(Revision(settings, reloads={}))
        reload_on_hangup(Reloader(file, broadcast.publish).reload)
        config = server_config(
            partial(_start_worker, broadcast.subscription()),
            settings,
            factory=True,
            workers=options.workers,
            timeout_worker_healthcheck=60,
        )
        _Supervisor(config, sockets=[listener]).run()


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # With the worker's end of its pipe open here too, a death during a health check would show only at the timeout.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise UsageError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another with --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: Application, settings: Settings, listener: socket.socket) -> None:
    _tune_process()
    uvicorn.Server(server_config(app, settings)).run([listener])


def _start_worker(subscription: Subscription) -> Application:
    """Builds the application inside a worker process."""
    tasks.keep_level()
    threading.Thread(target=_stop_with_parent, name="parent", daemon=True).start()
    first = subscription.latest()
    logs.configure(first.settings.server.log_format)
    app = Application(first.settings)
    app.telemetry.reloads.counts = first.reloads
    subscription.follow(partial(_apply, app))
    _tune_process()
    return app


def _stop_with_parent() -> None:
    """A parent that is killed cannot stop its workers, which would keep the port. They drain as for SIGTERM."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    signal.raise_signal(signal.SIGTERM)


def _apply(app: Application, revision: Revision) -> None:
    app.reload(revision.settings)
    logs.set_format(revision.settings.server.log_format)
    app.telemetry.reloads.counts = revision.reloads


def server_config(application: Any, settings: Settings, **options: Any) -> uvicorn.Config:
    return uvicorn.Config(
        application,
        log_config=None,
        access_log=False,
        lifespan="on",
        http=Connection,
        ws="none",
        proxy_headers=False,  # a forwarded address must not pass for a local caller
        server_header=False,
        backlog=4096,
        timeout_keep_alive=75,  # longer than a load balancer keeps its side open
        timeout_graceful_shutdown=round(settings.server.drain_seconds),
        **options,
    )


async def migrate(settings: Settings) -> None:
    """Before serving, so that a store that cannot be used stops the command with one line."""
    store = make_store(settings.store)
    await store.open()
    await store.close()


async def _migrate_while_alive(settings: Settings, listener: socket.socket) -> None:
    """A liveness probe that got no answer would have a long upgrade killed, and begun again, for ever."""
    migration = asyncio.create_task(migrate(settings))
    await asyncio.wait([migration], timeout=_UNANSWERED_SECONDS)
    if migration.done():
        return await migration
    config = server_config(_answer_while_migrating, settings)
    config.lifespan, config.timeout_graceful_shutdown = "off", 1
    stand_in = uvicorn.Server(config)
    serving = asyncio.create_task(run_heavy(partial(stand_in.run, [listener.dup()])))  # there it leaves signals alone
    try:
        await migration
    finally:
        stand_in.should_exit = True
        await serving


async def _answer_while_migrating(scope: Scope, receive: Receive, send: Send) -> None:
    refusal = error_response(scope, ProxyError(503, "starting", "The proxy is opening or upgrading its store."))
    response = json_response({"status": "ok"}) if scope["path"] == "/healthz" else refusal
    response.headers["connection"] = "close"
    await response(scope, receive, send)


def _tune_process() -> None:
    sys.setswitchinterval(0.001)  # a thread that reads a cold history gives way to the event loop sooner
    gc.freeze()
    gc.set_threshold(10_000, 5, 5)  # a request allocates thousands of objects that need no collection
    with suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each stream takes two sockets
