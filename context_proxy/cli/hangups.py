"""SIGHUP, which means "reload" from an operator and "stop" from a terminal that has closed.

`serve` blocks the signal, and one thread takes it with `sigwait`. Every other thread and every worker inherits the
block from its first instruction. So a SIGHUP to the whole process group ends no worker, even one that is starting, and
uvicorn's supervisor, which would restart them all, never sees it. Signals that come during a reload merge into one.

Windows has no SIGHUP, and nothing here does anything there.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CLOSING_SECONDS = 0.2  # a terminal emulator may send the signal just before it closes the terminal
_LOOK_SECONDS = 1


@contextmanager
def held() -> Iterator[None]:
    """Enter this before any thread starts. A SIGHUP then waits for `watch`."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def watch(reload: Callable[[], None]) -> None:
    """Call `reload` in a thread after each SIGHUP. If the terminal has just closed, stop as for SIGTERM instead."""
    if sys.platform == "win32":
        return
    # A handler keeps macOS from discarding the signal under nohup, and a last one from ending the process after `held`.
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


def stop_on_hangup() -> None:
    """For a command with nothing to reload: it stops as it does for SIGTERM, unless it runs under nohup."""
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def _clear_after_closing(has_terminal: threading.Event) -> None:
    """A disowned process outlives its terminal, and a SIGHUP that comes later is an operator's."""
    while _terminal_is_open():
        time.sleep(_LOOK_SECONDS)
    time.sleep(_LOOK_SECONDS)
    has_terminal.clear()


def _terminal_is_open() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
