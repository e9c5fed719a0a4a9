"""context-proxy run: one program behind a proxy of its own, and a report of what that saved."""

import asyncio
import ctypes
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy.cli import serve, tables
from context_proxy.cli.programs import V1_ALIAS, Launch, Upstream, point_at_proxy
from context_proxy.errors import StoreError, UsageError
from context_proxy.history.conversation import RequestRecord
from context_proxy.providers.routes import load_settings
from context_proxy.settings.loader import DEFAULT_FILE
from context_proxy.settings.schema import ProgramRoute, Route, Settings
from context_proxy.store import opened
from context_proxy.store.conversations import list_overviews, read_requests
from context_proxy.telemetry import logs
from context_proxy.web.app import Application

_HOST = "127.0.0.1"
_DRAIN_SECONDS = 2  # the program has ended, so only something that it left running can still be waiting

_FROM_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGTSTP")
_PASSED_ON = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KILLED_BY_SIGNAL = 128  # a shell adds the signal's number to this
_PR_SET_PDEATHSIG = 1

_CANNOT_RUN, _NOT_FOUND = 126, 127  # the shell's exit statuses
_LATEST_CONVERSATIONS = 10_000
_LARGEST_LOG_BYTES = 2**23


def run(options: Namespace) -> None:
    command = _command(options.program)
    folder = _data_folder()
    settings, store_file = _settings(options, folder)
    sidecar = _Sidecar(settings)
    launch = point_at_proxy(Launch(command, os.environ), sidecar.address_for)
    asyncio.run(serve.migrate(settings))

    started, log_file = time.time(), folder / "run.log"
    if log_file.exists() and log_file.stat().st_size > _LARGEST_LOG_BYTES:
        log_file.replace(folder / "run.log.1")
    # Only Python's streams are redirected. The program inherits the real ones, and has the screen to itself.
    try:
        with log_file.open("a", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
            logs.configure(settings.server.log_format)
            with sidecar.serving():
                status = _Child(*launch).wait()
    except OSError as error:
        _fail(_CANNOT_RUN, f"Cannot run {command[0]}: {error}.")

    with suppress(OSError):  # the terminal may be gone, and the status is still the program's
        print(_report(settings, sidecar.request_ids, started, store_file), file=sys.stderr)
        print(f"  Log: {log_file}", file=sys.stderr, flush=True)
    sys.exit(status)


def _command(arguments: list[str]) -> list[str]:
    command = arguments[1:] if arguments[:1] == ["--"] else arguments
    if os.name != "posix":
        raise UsageError("run needs Linux, macOS or WSL. Use serve, and give the program its address.")
    if not command:
        raise UsageError("Name a program to run, like: context-proxy run -- claude")
    if not shutil.which(command[0]):
        if os.sep in command[0] and os.path.exists(command[0]):
            _fail(_CANNOT_RUN, f"Cannot run {command[0]}: it is not an executable file.")
        _fail(_NOT_FOUND, f"There is no program '{command[0]}'. Install it, or give its whole path.")
    return command


def _fail(status: int, problem: str) -> NoReturn:
    print(f"context-proxy: {problem}", file=sys.stderr)
    sys.exit(status)


def _data_folder() -> Path:
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").absolute() / "context-proxy"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # conversations hold the user's source code
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error.strerror}. XDG_DATA_HOME names another place.") from None
    return folder


def _settings(options: Namespace, folder: Path) -> tuple[Settings, Path]:
    """The settings, and a settings file with which other commands find the same store."""
    # An agent is started in other people's projects, and a file there must not decide where its key goes.
    if options.config is None and DEFAULT_FILE.exists():
        print(f"context-proxy: ./{DEFAULT_FILE} is not read unless --config names it.", file=sys.stderr)
    settings = load_settings(options.config or {})
    settings = settings.model_copy(
        update={"routes": tuple(_limited(one, options.max_tokens) for one in settings.routes)}
    )
    if "store" in settings.model_fields_set:
        return settings, options.config.absolute()
    store, store_file = f"sqlite:///{folder / 'conversations.db'}", folder / "store.yaml"
    try:
        store_file.write_text(f"store: {json.dumps(store, ensure_ascii=False)}\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {store_file}: {error.strerror}. XDG_DATA_HOME names another place.") from None
    return settings.model_copy(update={"store": store}), store_file


def _limited(route: Route, flag: int | str | None) -> Route:
    """The flag comes first, then the route's own setting, and then `auto`."""
    if flag is None and "max_tokens" in route.compression.model_fields_set:
        return route
    compression = route.compression.model_copy(update={"max_tokens": None if flag == "window" else flag or "auto"})
    return route.model_copy(update={"compression": compression})


class _Sidecar:
    """The proxy, in a thread beside the program: one loopback port for each provider, over one store."""

    def __init__(self, settings: Settings) -> None:
        server = settings.server.model_copy(update={"host": _HOST, "drain_seconds": _DRAIN_SECONDS})
        self._settings = settings.model_copy(update={"server": server})
        self._listeners: dict[Upstream, socket.socket] = {}
        self.request_ids: set[str] = set()  # which tell this run's requests from those of others in the store

    def address_for(self, upstream: Upstream) -> str:
        if upstream not in self._listeners:
            self._listeners[upstream] = serve.listen(_HOST, 0)
        return f"http://{_HOST}:{self._listeners[upstream].getsockname()[1]}"

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The ports already listen, so a request that comes before the proxy is ready only waits."""
        servers = {self._server_for(upstream): listener for upstream, listener in self._listeners.items()}

        async def serve_all() -> None:
            await asyncio.gather(*(server.serve([listener]) for server, listener in servers.items()))

        with ThreadPoolExecutor(max_workers=1) as thread:  # off the main thread, uvicorn leaves the signals alone
            served = thread.submit(asyncio.run, serve_all())
            try:
                yield
            finally:
                for server in servers:
                    server.should_exit = True
                served.result()

    def _server_for(self, upstream: Upstream) -> uvicorn.Server:
        settings = self._settings
        if not settings.auth.enabled:  # with auth, the program's key is the proxy's own and must go no further
            routes = tuple(_leading_to(upstream, route) for route in settings.routes)
            settings = settings.model_copy(update={"routes": routes})
        app = _declining_websockets(_respelling(self._noting_ids(Application(settings))))
        return uvicorn.Server(serve.server_config(app, settings))

    def _noting_ids(self, app: ASGIApp) -> ASGIApp:
        async def noting(scope: Scope, receive: Receive, send: Send) -> None:
            async def note(message: Message) -> None:
                request_id = dict(message.get("headers", ())).get(b"x-request-id")
                if request_id:
                    self.request_ids.add(request_id.decode())
                await send(message)

            await app(scope, receive, note)

        return noting


def _declining_websockets(app: ASGIApp) -> ASGIApp:
    """Codex tries a WebSocket first. At a 426 it turns to HTTP, and at any other refusal it retries for seconds."""

    async def declining(scope: Scope, receive: Receive, send: Send) -> None:
        asks_for_websocket = (b"upgrade", b"websocket") in scope.get("headers", ())
        await (Response(status_code=426) if asks_for_websocket else app)(scope, receive, send)

    return declining


def _respelling(app: ASGIApp) -> ASGIApp:
    """The application knows /v1 by that name alone, and reads one line for each header."""

    async def respelling(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers: dict[bytes, bytes] = {}
            for name, value in scope["headers"]:
                separator = b"; " if name == b"cookie" else b", "
                headers[name] = headers[name] + separator + value if headers.get(name, value) != value else value
            scope["headers"] = list(headers.items())
            if scope["path"].startswith(f"{V1_ALIAS}/"):
                scope["path"] = "/v1" + scope["path"].removeprefix(V1_ALIAS)
                scope["raw_path"] = b"/v1" + scope["raw_path"].removeprefix(V1_ALIAS.encode())
        await app(scope, receive, send)

    return respelling


def _leading_to(upstream: Upstream, route: Route) -> Route:
    """A catch-all route that names no provider and no key leads where the program would have gone."""
    names_provider = route.model or route.api_base or route.litellm_params or route.transport == "litellm"
    if route.name != "*" or names_provider or route.api_key is not None:
        return route
    filled = {
        "model": "anthropic/*" if "messages" in upstream.protocols else "openai/*",
        "api_base": upstream.api_base,
        "protocols": route.protocols or upstream.protocols,
        "forward_key": True,
    }
    try:
        return ProgramRoute.model_validate({**route.model_dump(exclude_unset=True), **filled})
    except ValueError:
        # The address is not quoted, since a password in it is one of the reasons to be here.
        raise UsageError(
            "The base URL that the program has for its provider must start with http:// or https://, "
            "and hold no user name or password."
        ) from None


class _Child:
    """Runs a program as if the shell had started it: with the terminal, the signals and the exit status.

    The program stays in this process's group, so the terminal sends Ctrl-C, Ctrl-\\ and Ctrl-Z to both. This process
    outlives them, and does not send them again, since a second Ctrl-C makes an agent quit. Any other signal was sent to
    this process alone, and is passed on. None of them ends this process, so that it can finish writing its store.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []
        for name in _PASSED_ON:
            number = signal.Signals[name]
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the program must inherit
                signal.signal(number, self._pass_on)
        # Python's own descriptors are not inheritable, so this keeps only those that the shell passed, like <(...).
        self._process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_ending_with_parent())
        for early in self._early_signals:
            os.kill(self._process.pid, early)

    def wait(self) -> int:
        """The exit status, as a shell gives it."""
        assert self._process
        while os.WIFSTOPPED(status := os.waitpid(self._process.pid, os.WUNTRACED)[1]):
            if _in_foreground():
                # The shell watches this process alone, and takes the terminal back only when it stops too.
                os.kill(os.getpid(), signal.SIGSTOP)
                os.kill(self._process.pid, signal.SIGCONT)
        code = self._process.returncode = os.waitstatus_to_exitcode(status)
        return code if code >= 0 else _KILLED_BY_SIGNAL - code

    def _pass_on(self, number: int, _: object) -> None:
        if self._process is None:
            self._early_signals.append(number)
        elif signal.Signals(number).name in _FROM_KEYBOARD and _in_foreground():
            return
        elif self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


def _in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _ending_with_parent() -> Callable[[], object] | None:
    """SIGKILL cannot be passed on. Linux can still end the program, which would otherwise live on with no proxy."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


# The report at the end


def _report(settings: Settings, request_ids: set[str], started: float, store_file: Path) -> str:
    if not request_ids:
        return "context-proxy: no request came through the proxy."
    try:
        saving = _saving(asyncio.run(_recorded(settings, request_ids, started)))
    except (StoreError, UsageError) as error:
        saving = f"the saving is not known. {error}"
    with serve.listen(_HOST, 0) as free:
        port = free.getsockname()[1]
    inspect = [*_own_command(), "serve", "--config", str(store_file), "--host", _HOST, "--port", str(port)]
    return f"context-proxy: {saving}\n  To inspect, run: {shlex.join(inspect)}\n  and open: http://{_HOST}:{port}/ui/"


async def _recorded(settings: Settings, request_ids: set[str], started: float) -> list[RequestRecord]:
    async with opened(settings.store) as store:
        records = []
        for overview in await list_overviews(store, tenant=None, limit=_LATEST_CONVERSATIONS):
            if overview.updated >= started:
                records += await read_requests(store, overview.uid, start=0, limit=overview.requests)
        return [record for record in records if record.id in request_ids]


def _saving(records: list[RequestRecord]) -> str:
    if not records:
        return "no answered request was stored. The log has the status of each."
    compressions = sum(record.compression for record in records)
    counts = f"{_counted(len(records), 'request')}, {_counted(compressions, 'compression')}."
    return f"{counts} {_dollars(records)}{_degradation(records)}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _dollars(records: list[RequestRecord]) -> str:
    """Tokens would overstate the saving, since most of those that are folded would have come from the cache."""
    bills = [record.bill for record in records if record.bill and record.bill.dollars is not None]
    if not bills:
        return "Net saving: unknown, since the model has no price. Set the route's prices in a file for --config."
    cost, saved = sum(bill.dollars or 0 for bill in bills), sum(record.saved_dollars or 0 for record in records)
    share = f" ({round(100 * saved / (cost + saved))}%)" if cost + saved > 0 else ""
    lines = [f"They cost {tables.dollars(cost)}, against {tables.dollars(cost + saved)} with no proxy."]
    lines[0] += f" Net saving: {tables.dollars(saved)}{share}."
    if stand_ins := sorted({bill.priced_as for bill in bills} - {""}):
        lines.append(f"These are estimates, at the prices of {' and '.join(stand_ins)}.")
    if len(bills) < len(records) or any(bill.lacks_a_price for bill in bills):
        lines.append("The calls to a model with no price are left out.")
    return "\n  ".join(lines)


def _degradation(records: list[RequestRecord]) -> str:
    degraded = sum(record.action == "degraded" for record in records)
    if not degraded:
        return ""
    return (
        f"\n  {degraded:,} went out degraded, with a digest in place of a summary that was refused or late."
        "\n  A subscription's token may not be allowed to write summaries. In a file for --config, summary.route can"
        "\n  name a route with an API key, or be none to always use the digest."
    )


def _own_command() -> list[str]:
    """As the user can type it: a virtual environment is often not on the PATH."""
    script = Path(sys.argv[0])
    if script.name != "context-proxy":
        return [sys.executable, "-m", "context_proxy"]
    return [script.name if shutil.which(script.name) == str(script) else str(script.absolute())]
