"""The real command, in a process of its own on a free loopback port."""

import http.client
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml

T = TypeVar("T")
MEMORY_CAP = 6 * 2**30


def capped(command: Sequence[str]) -> list[str]:
    """So that a runaway process cannot take the machine down."""
    return [*(["prlimit", f"--data={MEMORY_CAP}"] if shutil.which("prlimit") else []), *command]


def eventually(probe: Callable[[], T | None], seconds: float = 20) -> T:
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} seconds")
        time.sleep(0.01)
    return result


def answers(port: int, path: str) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


class ProxyProcess:
    def __init__(
        self, folder: Path, settings: Mapping[str, Any], *flags: str, environment: Mapping[str, str] | None = None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "proxy.yaml").write_text(yaml.safe_dump(dict(settings)))
        self._log = folder / "proxy.log"
        command = capped([sys.executable, "-m", "context_proxy", "serve", "--port", "0", *flags])
        variables = {**os.environ, **(environment or {})}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, env=variables, start_new_session=True
            )
        self.port = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self._log.read_text()

    def __enter__(self) -> Self:
        try:
            self.port = int(eventually(self._announced, 60)[1])
            eventually(lambda: answers(self.port, "/readyz"), 120)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _announced(self) -> re.Match[str] | None:
        if self.process.poll() is not None:
            raise RuntimeError(f"The proxy stopped:\n{self.log}")
        return re.search(r"Listening on http://\S+:(\d+)", self.log)
