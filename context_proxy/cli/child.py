"""Runs a program as if the shell had started it: with the terminal, the signals and the exit status.

The program stays in this process's group, so the terminal sends Ctrl-C, Ctrl-\\\\ and Ctrl-Z to both. This process
outlives them, and does not send them again, since a second Ctrl-C makes an agent quit. Any other signal was sent to
this process alone, and is passed on.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

_FROM_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGTSTP")
_PASSED_ON = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KILLED_BY_SIGNAL = 128  # a shell adds the signal's number to this
_PR_SET_PDEATHSIG = 1


class Child:
    """From its making on, no signal of `_PASSED_ON` ends this process, so that it can finish writing its store."""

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
