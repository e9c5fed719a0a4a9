"""A SIGHUP from a terminal that has closed, and one from an operator."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

# It takes the terminal on its standard input for its own, and so gets a SIGHUP when that closes.
PROGRAM = """
import fcntl, signal, sys, termios, time
from context_proxy.cli import main, reload
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
reload._TERMINAL_LOOK_SECONDS = 0.3
if "nohup" in sys.argv:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
with main._hangups_held():
    reload.reload_on_hangup(lambda: print("reloaded", flush=True))
    if "disowned" in sys.argv:  # no signal tells it that the terminal has gone
        reload._terminal_is_open = lambda: False
        time.sleep(0.9)
    print("ready", flush=True)
    time.sleep(20)
"""


@contextmanager
def in_a_terminal(*arguments):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-c", PROGRAM, *arguments]
    with (
        open(keyboard, "wb") as window,
        subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, text=True, start_new_session=True) as process,
    ):
        os.close(terminal)
        try:
            assert process.stdout.readline() == "ready\n"
            yield process, window
        finally:
            process.kill()


def test_it_reloads_while_its_terminal_is_open_and_stops_when_that_closes():
    with in_a_terminal() as (process, window):
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline() == "reloaded\n"
        window.close()
        assert process.wait(10) == -signal.SIGTERM


def test_under_nohup_it_outlives_its_terminal():
    with in_a_terminal("nohup") as (process, window):
        window.close()
        assert process.stdout.readline() == "reloaded\n"


def test_a_signal_long_after_the_terminal_has_gone_is_a_reload():
    with in_a_terminal("disowned") as (process, _):
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline() == "reloaded\n"
