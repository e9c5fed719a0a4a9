"""context-proxy run"""

import asyncio
import json
import os
import shlex
import shutil
import sys
import time
from argparse import Namespace
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

from context_proxy.cli import serve, tables
from context_proxy.cli.child import Child
from context_proxy.cli.programs import Launch, point_at_proxy
from context_proxy.cli.sidecar import HOST, Sidecar
from context_proxy.errors import StoreError, UsageError
from context_proxy.history.records import RequestRecord
from context_proxy.providers.configuration import load_settings
from context_proxy.settings.loader import DEFAULT_FILE
from context_proxy.settings.schema import Settings
from context_proxy.store.opening import opened
from context_proxy.telemetry import logs

_CANNOT_RUN, _NOT_FOUND = 126, 127  # the shell's exit statuses
_LATEST_CONVERSATIONS = 10_000
_LARGEST_LOG_BYTES = 2**23


def run(options: Namespace) -> None:
    command = _command(options.program)
    folder = _data_folder()
    settings, store_file = _settings(options, folder)
    sidecar = Sidecar(settings)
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
                status = Child(*launch).wait()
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
    if options.max_tokens:
        routes = []
        for route in settings.routes:
            compression = route.compression.model_copy(update={"max_tokens": options.max_tokens})
            routes.append(route.model_copy(update={"compression": compression}))
        settings = settings.model_copy(update={"routes": tuple(routes)})
    if "store" in settings.model_fields_set:
        return settings, options.config.absolute()
    store, store_file = f"sqlite:///{folder / 'conversations.db'}", folder / "store.yaml"
    try:
        store_file.write_text(f"store: {json.dumps(store, ensure_ascii=False)}\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {store_file}: {error.strerror}. XDG_DATA_HOME names another place.") from None
    return settings.model_copy(update={"store": store}), store_file


def _report(settings: Settings, request_ids: set[str], started: float, store_file: Path) -> str:
    if not request_ids:
        return "context-proxy: no request came through the proxy."
    try:
        saving = _saving(asyncio.run(_recorded(settings, request_ids, started)))
    except (StoreError, UsageError) as error:
        saving = f"the saving is not known. {error}"
    with serve.listen(HOST, 0) as free:
        port = free.getsockname()[1]
    inspect = [*_own_command(), "serve", "--config", str(store_file), "--host", HOST, "--port", str(port)]
    return f"context-proxy: {saving}\n  To inspect, run: {shlex.join(inspect)}\n  and open: http://{HOST}:{port}/ui/"


async def _recorded(settings: Settings, request_ids: set[str], started: float) -> list[RequestRecord]:
    async with opened(settings.store) as store:
        records = []
        for overview in await store.overviews(tenant=None, limit=_LATEST_CONVERSATIONS):
            if overview.updated >= started:
                records += await store.requests(overview.uid, start=0, limit=overview.requests)
        return [record for record in records if record.id in request_ids]


def _saving(records: list[RequestRecord]) -> str:
    if not records:
        return "no answered request was stored. The log has the status of each."
    original = sum(record.original_tokens for record in records)
    forwarded = sum(record.forwarded_tokens for record in records)
    summariser = sum(record.summariser_input_tokens + record.summariser_output_tokens for record in records)
    prices = [record.saved_dollars for record in records if record.saved_dollars is not None]
    requests = "1 request" if len(records) == 1 else f"{len(records):,} requests"
    return (
        f"{requests}, {original:,} tokens sent as {forwarded:,}, and {summariser:,} spent on summaries and search. "
        f"Net saving: {original - forwarded - summariser:,} tokens, {tables.dollars(sum(prices) if prices else None)}."
        f"{_degradation(records)}"
    )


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
