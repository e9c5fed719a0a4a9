"""Starts the provider and each contender, in a process of its own under a memory cap."""

import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.overhead.provider import MODEL, ROOMY_MODEL, SUMMARISER
from benchmarks.overhead.serving import HEALTH_PATH
from testbed.process import ProxyProcess, answers, capped, eventually

WINDOW = 8192
ROOMY_WINDOW = 24_000  # for an agent's tools and instructions, and for pictures
STORE_FILE = "context-proxy.db"
DEFAULT_STORE = f"sqlite:///{STORE_FILE}"
# LiteLLM's proxy needs a master key. To this proxy a new key is a new tenant, so an earlier run's rows are not found.
KEY = f"sk-{secrets.token_hex(24)}"
_ROOT = Path(__file__).parents[2]
_LOCAL_TABLES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_OFFLINE = {
    "LITELLM_MODE": "PRODUCTION",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
    **{f"LITELLM_LOCAL_{table}": "True" for table in _LOCAL_TABLES},
}


class Server(NamedTuple):
    url: str
    pid: int


def provider(folder: Path) -> AbstractContextManager[Server]:
    return _module(folder, "provider")


def floor(folder: Path, upstream: Server) -> AbstractContextManager[Server]:
    return _module(folder, "floor", upstream.url)


def sdk_relay(folder: Path, upstream: Server) -> AbstractContextManager[Server]:
    return _module(folder, "sdk_relay", upstream.url)


@contextmanager
def proxy(
    folder: Path, upstream: Server, store: str = DEFAULT_STORE, scope: str = "conversation", **server: float | None
) -> Iterator[Server]:
    routes = [
        {"name": MODEL, "model": f"openai/{MODEL}", "summary": {"route": SUMMARISER}, "recall": {"scope": scope}},
        {"name": ROOMY_MODEL, "summary": {"route": SUMMARISER}, "context_window": ROOMY_WINDOW},
        {"name": SUMMARISER, "model": f"openai/{SUMMARISER}"},
    ]
    defaults = {"api_base": f"{upstream.url}/v1", "api_key": "unused", "context_window": WINDOW}
    with ProxyProcess(folder, {"store": store, "server": server, "defaults": defaults, "routes": routes}) as running:
        try:
            yield Server(running.url, running.process.pid)
        finally:
            complaints = [line for line in running.log.splitlines() if "WARNING" in line or "ERROR" in line]
            if complaints:
                print(f"The proxy logged {len(complaints)} warnings:", *complaints[:5], sep="\n", file=sys.stderr)


def litellm_proxy(folder: Path, upstream: Server, binary: Path) -> AbstractContextManager[Server]:
    route = {"api_base": f"{upstream.url}/v1", "api_key": "unused"}
    settings = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": f"openai/{name}", **route}}
            for name in (MODEL, ROOMY_MODEL)
        ],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": KEY},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "litellm.yaml").write_text(yaml.safe_dump(settings))
    port = _free_port()
    command = [str(binary.absolute()), "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    return _running(folder, command, port, "/health/liveliness", {})


def _module(folder: Path, name: str, *arguments: str) -> AbstractContextManager[Server]:
    port = _free_port()
    command = [sys.executable, "-m", f"{__package__}.{name}", str(port), *arguments]
    return _running(folder, command, port, HEALTH_PATH, {"PYTHONPATH": str(_ROOT)})


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def _running(
    folder: Path, command: Sequence[str], port: int, health: str, environment: Mapping[str, str]
) -> Iterator[Server]:
    folder.mkdir(parents=True, exist_ok=True)
    # Nothing else is inherited: a DATABASE_URL or a provider's key in the shell would change what LiteLLM does.
    inherited = {name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ}
    log, variables = folder / "server.log", {**inherited, **_OFFLINE, **environment}
    with log.open("wb") as file:
        process = subprocess.Popen(
            capped(command), cwd=folder, stdout=file, stderr=file, env=variables, start_new_session=True
        )

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{' '.join(command)} stopped:\n{log.read_text()[-4000:]}")
        return answers(port, health)

    try:
        eventually(is_ready, 180)
        yield Server(f"http://127.0.0.1:{port}", process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
