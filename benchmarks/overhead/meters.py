"""CPU time and memory of a process and all its descendants, and the machine that they run on."""

import asyncio
import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path

_IDLE_SHARE = 0.03
_IDLE_SECONDS = 0.1
_MOST_WAITS = 300


def _stat(pid: int) -> list[str]:
    """The fields that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _tree(pid: int) -> list[int]:
    parents = {}
    for other in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):  # it has just ended
            parents[other] = int(_stat(other)[1])
    tree = [pid]
    for member in tree:
        tree.extend(child for child, parent in parents.items() if parent == member)
    return tree


def cpu_seconds(pid: int) -> float:
    """Of every thread, and of children that have ended too."""
    total = 0.0
    for member in _tree(pid):
        # The clock that clock_getcpuclockid(3) names counts nanoseconds, where /proc counts hundredths of a second.
        total += time.clock_gettime(~member << 3 | 2)
        total += sum(map(int, _stat(member)[13:15])) / os.sysconf("SC_CLK_TCK")
    return total


async def settled_cpu_seconds(pid: int) -> float:
    """Read once the process has gone idle, so that work put off to the background is counted."""
    now = cpu_seconds(pid)
    for _ in range(_MOST_WAITS):
        await asyncio.sleep(_IDLE_SECONDS)
        before, now = now, cpu_seconds(pid)
        if now - before < _IDLE_SHARE * _IDLE_SECONDS:
            return now
    raise RuntimeError(f"Process {pid} is still busy {_MOST_WAITS * _IDLE_SECONDS:g} seconds after its last request.")


def rss_mb(pid: int) -> float:
    return sum(int(_stat(member)[21]) for member in _tree(pid)) * os.sysconf("SC_PAGE_SIZE") / 1e6


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{processor}, {memory:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}"
