"""Reloading: at a SIGHUP, read the settings file, put it in force, and log and count what came of it.

Only the process that was started reads the file. Workers are told what it found, so they cannot disagree.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

from context_proxy.errors import UsageError
from context_proxy.providers import upstream
from context_proxy.providers.routes import holds_keys, load_settings
from context_proxy.settings.loader import DEFAULT_FILE, YamlDocument
from context_proxy.settings.schema import Settings
from context_proxy.telemetry import logs
from context_proxy.telemetry.metrics import ReloadOutcome
from context_proxy.web.access import is_loopback

# These size or open something that lasts as long as the process. So does `store`.
_LASTING_SERVER_SETTINGS = ("host", "port", "cache_mb", "user_memory_mb", "summary_concurrency", "drain_seconds")
_SETTLE_SECONDS = 0.05  # a file is taken only if it has stayed the same for this long
_MOST_READS = 40
_CONFIRM_SECONDS = 10
_SPAWN_SECONDS = 60
_WORKER_LOOK_SECONDS = 5  # for a worker that has died
_CLOSING_SECONDS = 0.2  # a terminal emulator may send the signal just before it closes the terminal
_TERMINAL_LOOK_SECONDS = 1

logger = logging.getLogger("context_proxy")


class Revision(NamedTuple):
    """What a serving process needs to know after a reload."""

    settings: Settings
    reloads: Mapping[ReloadOutcome, int]


class Reloader:
    def __init__(self, file: "SettingsFile", apply: Callable[[Revision], None]) -> None:
        self._file = file
        self._apply = apply
        self._counts: Counter[ReloadOutcome] = Counter()

    def reload(self) -> None:
        """Never raises. Its line in the log comes last, so whoever sees that can rely on it."""
        try:
            self._reload()
        except UsageError as error:
            self._refuse(_without_keys(" ".join(str(error).splitlines()), self._file.settings))
        except Exception as error:  # noqa: BLE001 - the next reload must still work
            self._refuse(f"{type(error).__name__}.")  # its text may quote the file

    def _reload(self) -> None:
        old, version = self._file.settings, self._file.read_again()
        outcome = ReloadOutcome.NEEDS_RESTART if version.awaiting_restart else ReloadOutcome.APPLIED
        self._publish(version.settings, outcome)
        self._file.accept(version)
        logs.set_format(version.settings.server.log_format)

        changed = [name for name, value in version.settings if value != getattr(old, name)]
        message = f"Reloaded {self._file.path}. Changed: {', '.join(changed) or 'nothing'}."
        level = logging.INFO
        if version.awaiting_restart:
            message += f" Not changed until a restart: {', '.join(version.awaiting_restart)}."
            level = logging.WARNING
        fields = {"reload": outcome.value, "changed": changed, "needs_restart": version.awaiting_restart}
        logger.log(level, message, extra={"fields": fields})

    def _refuse(self, problem: str) -> None:
        self._publish(self._file.settings, ReloadOutcome.REFUSED)
        fields = {"reload": ReloadOutcome.REFUSED.value}
        logger.error("Not reloaded, and the settings stay as they were: %s", problem, extra={"fields": fields})

    def _publish(self, settings: Settings, outcome: ReloadOutcome) -> None:
        counts = self._counts + Counter([outcome])
        self._apply(Revision(settings, counts))
        self._counts = counts


def _without_keys(message: str, settings: Settings) -> str:
    """A message may quote a value, and a slip of the editor may have put a key in that value's place."""
    keys = [settings.auth.admin_key, *(caller.key for caller in settings.auth.keys), *upstream.secrets_in(os.environ)]
    for route in settings.routes:
        keys += [route.api_key, *upstream.secrets_in(route.litellm_params)]
    return upstream.redact(message.encode(errors="replace"), *keys).decode()


# What a new file may change


class _Version(NamedTuple):
    raw: bytes
    settings: Settings
    awaiting_restart: list[str]  # the settings whose new values are not in `settings`


class SettingsFile:
    """The settings of a running server: its file with the flags laid over it, and what a new version may change.

    A reload is stricter than a start. A file that is being written is often valid as far as it goes, and what it lacks
    would fall back on the built-in defaults: every model, and no auth. So the signs of such a file are faults here.
    """

    def __init__(self, path: Path | None, flags: Mapping[str, object]) -> None:
        """`flags` are the command line's values for the `server` section. Raises UsageError."""
        self.path = path or DEFAULT_FILE
        self._flags = flags
        self.settings = self._with_flags(load_settings(path))
        check_exposure(self.settings)
        self._raw = self._read() if self.path.is_file() else b""

    def read_again(self) -> _Version:
        """Raises UsageError for a file that must not be used. Nothing changes before `accept`."""
        raw, settings = self._load_settled()
        self._check_whole(raw)
        settings, awaiting_restart = _with_lasting_values(self._with_flags(settings), running=self.settings)
        check_exposure(settings)
        if self.settings.auth.enabled and not (settings.auth.enabled or settings.server.allow_unauthenticated):
            raise UsageError(
                f"{self.path} has no auth, so the proxy would be open. If that is meant, restart it, or set "
                "server.allow_unauthenticated."
            )
        return _Version(raw, settings, awaiting_restart)

    def accept(self, version: _Version) -> None:
        self._raw, self.settings = version.raw, version.settings

    def _with_flags(self, settings: Settings) -> Settings:
        return settings.model_copy(update={"server": settings.server.model_copy(update=self._flags)})

    def _read(self) -> bytes:
        try:
            if self.path.exists() and not self.path.is_file():  # reading a pipe again may never end
                raise UsageError(f"Cannot read the settings file {self.path} again: it is not a regular file.")
            return self.path.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read the settings file {self.path}: {error.strerror}.") from None

    def _load_settled(self) -> tuple[bytes, Settings]:
        for _ in range(_MOST_READS):
            raw = self._read()
            time.sleep(_SETTLE_SECONDS)
            if self._read() == raw:
                settings = load_settings(self.path)
                if self._read() == raw:
                    return raw, settings
        raise UsageError(f"{self.path} is still being written.")

    def _check_whole(self, raw: bytes) -> None:
        new, old = (YamlDocument(str(self.path), text, os.environ) for text in (raw, self._raw))
        if new.data is None:
            raise UsageError(f"{self.path} is empty.")
        if old.has(("routes", 0)) and not new.has(("routes", 0)):
            raise UsageError(f'{self.path} has no routes. To serve every model, give it a route named "*".')


def check_exposure(settings: Settings) -> None:
    server = settings.server
    if is_loopback(server.host) or settings.auth.enabled or server.allow_unauthenticated:
        return
    if exposed := next((route for route in settings.routes if holds_keys(route, os.environ)), None):
        raise UsageError(
            f"Refusing to listen on {server.host} with no auth: anyone who reaches the port could spend the provider "
            f"key of the route '{exposed.name}'. Set auth.keys, or accept that with --allow-unauthenticated."
        )


def _with_lasting_values(new: Settings, running: Settings) -> tuple[Settings, list[str]]:
    """The new settings with the running values of those that need a restart, and the names of those that differed."""
    lasting = {name: getattr(running.server, name) for name in _LASTING_SERVER_SETTINGS}
    names = [f"server.{name}" for name, value in lasting.items() if getattr(new.server, name) != value]
    if new.store != running.store:
        names.append("store")
    return new.model_copy(update={"store": running.store, "server": new.server.model_copy(update=lasting)}), names


# SIGHUP, which means "reload" from an operator and "stop" from a terminal that has closed. Windows has none.


def reload_on_hangup(reload: Callable[[], None]) -> None:
    """Call `reload` in a thread after each SIGHUP. If the terminal has just closed, stop as for SIGTERM instead.

    `serve` blocks the signal, and one thread takes it with `sigwait`. Every other thread and every worker inherits the
    block from its first instruction. So a SIGHUP to the whole process group ends no worker, even one that is starting,
    and uvicorn's supervisor, which would restart them all, never sees it. Signals that come during a reload merge into
    one.
    """
    if sys.platform == "win32":
        return
    # A handler keeps macOS from discarding the signal under nohup, and a last one from ending the process at its exit.
    is_nohup = signal.signal(signal.SIGHUP, lambda *_: None) == signal.SIG_IGN
    has_terminal = threading.Event()
    if not is_nohup and _terminal_is_open():
        has_terminal.set()
        threading.Thread(target=_clear_after_closing, args=(has_terminal,), daemon=True).start()

    def take_signals() -> None:
        while True:
            signal.sigwait({signal.SIGHUP})
            if has_terminal.is_set():
                time.sleep(_CLOSING_SECONDS)
                if not _terminal_is_open():
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
            reload()

    threading.Thread(target=take_signals, name="reload", daemon=True).start()


def _clear_after_closing(has_terminal: threading.Event) -> None:
    """A disowned process outlives its terminal, and a SIGHUP that comes later is an operator's."""
    while _terminal_is_open():
        time.sleep(_TERMINAL_LOOK_SECONDS)
    time.sleep(_TERMINAL_LOOK_SECONDS)
    has_terminal.clear()


def _terminal_is_open() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


# Telling the workers


class Broadcast:
    """The supervisor's end of what keeps every worker process up to date.

    Each worker has a pipe, and a thread at either end of it. The worker says which revision it has in force, and is
    answered when there is a newer one. So a worker that is slow or stopped holds up no other, and one that starts late
    gets only the latest. A revision holds keys, which is why it goes through no file.
    """

    def __init__(self, revision: Revision) -> None:
        self._changed = threading.Condition()
        self._number, self._revision = 0, revision
        self._in_force: dict[Connection, int] = {}  # for each worker that has been sent a revision

    def subscription(self) -> Any:
        """Put this among a worker's arguments. It arrives as a `Subscription`, a new one in each worker."""
        return _Invitation(self._connect)

    def publish(self, revision: Revision) -> None:
        """Returns once every worker has it in force, or has had long enough."""
        with self._changed:
            self._number, self._revision = self._number + 1, revision
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: not self._behind(), _CONFIRM_SECONDS):
                logger.warning(
                    "%d of the workers did not confirm the reload in %d seconds.", self._behind(), _CONFIRM_SECONDS
                )

    def _behind(self) -> int:
        return sum(number != self._number for number in self._in_force.values())

    def _connect(self) -> Connection:
        ours, theirs = Pipe()
        threading.Thread(target=self._answer, args=(ours, theirs), daemon=True).start()
        return theirs

    def _answer(self, pipe: Connection, workers_end: Connection) -> None:
        # This process's copy of the worker's end is needed until the worker is spawned. After that, it would keep the
        # pipe open when the worker dies.
        pipe.poll(_SPAWN_SECONDS)
        workers_end.close()
        sent = -1
        with suppress(EOFError, OSError):
            while True:
                in_force = pipe.recv()
                with self._changed:
                    self._in_force[pipe] = in_force
                    self._changed.notify_all()
                    while sent == self._number:
                        self._changed.wait(_WORKER_LOOK_SECONDS)
                        if pipe.poll():  # a worker says nothing while it waits, so this is the end of the pipe
                            raise EOFError
                    sent, revision = self._number, self._revision
                pipe.send((sent, revision))
        with self._changed:
            self._in_force.pop(pipe, None)
            self._changed.notify_all()
        pipe.close()


class Subscription:
    """A worker's end."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._number = -1  # of the revision in force

    def latest(self) -> Revision:
        """Call this once, before `follow`."""
        self._number, revision = self._next()
        return revision

    def follow(self, apply: Callable[[Revision], None]) -> None:
        """Call `apply` in a thread with each newer revision."""
        threading.Thread(target=self._follow, args=(apply,), name="reload", daemon=True).start()

    def _follow(self, apply: Callable[[Revision], None]) -> None:
        while True:
            try:
                number, revision = self._next()
            except (EOFError, OSError):
                return  # the supervisor has ended
            try:
                apply(revision)
                self._number = number
            except Exception:
                logger.exception("A worker could not take the new settings.")

    def _next(self) -> tuple[int, Revision]:
        self._pipe.send(self._number)
        return cast(tuple[int, Revision], self._pipe.recv())


class _Invitation:
    """uvicorn gives every worker the same arguments, but pickles them anew for each. That is when its pipe is made."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def __reduce__(self) -> tuple[Any, ...]:
        return Subscription, (self._connect(),)
