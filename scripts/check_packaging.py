"""Runs the Dockerfile's install, start and health steps under a temporary root, then installs from a git URL.

No image is built. The steps run on this machine's Python, as the current user, and listen on loopback.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.process import answers, eventually

CHECKOUT = Path(__file__).parent.parent
_PATHS = re.compile(r"(?<![\w/.])/(?=(src|opt|data)\b)")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        text = _PATHS.sub(f"{folder}/", (CHECKOUT / "Dockerfile").read_text()).replace("\\\n", " ")
        steps = [line.split(" ", 1) for line in text.replace(":8000", f":{port}").splitlines() if line[:1].isupper()]
        environment = {**os.environ, "PATH": f"{Path(sys.base_prefix, 'bin')}:{os.environ['PATH']}"}
        environment.pop("PYTHONPATH", None)
        for instruction, argument in steps:
            _build(instruction, argument, environment)
        last = dict(steps)
        start = [*json.loads(last["ENTRYPOINT"]), *json.loads(last["CMD"]), "--host", "127.0.0.1", "--port", str(port)]
        health = json.loads(last["HEALTHCHECK"].partition("CMD ")[2])
        _serve(start, health, port, last["WORKDIR"], environment)
        assert Path(last["VOLUME"], "context-proxy.db").exists(), "the store is not on the volume"
        url = f"git+{CHECKOUT.resolve().as_uri()}"
        subprocess.run(["pip", "install", "-q", "--no-deps", "--force-reinstall", url], env=environment, check=True)
        _serve(["context-proxy", "demo", "--port", str(port)], health, port, last["WORKDIR"], environment)
    print("The Dockerfile's steps and an install from a git URL both run.")


def _build(instruction: str, argument: str, environment: dict[str, str]) -> None:
    if instruction == "COPY":
        *sources, target = argument.split()
        Path(target).mkdir(parents=True, exist_ok=True)
        for source in (CHECKOUT / name for name in sources):
            shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
    elif instruction == "ENV":
        name, value = argument.split("=", 1)
        environment[name] = value.replace(f"${name}", environment.get(name, ""))
    elif instruction == "RUN":
        command = argument if os.geteuid() == 0 else re.sub(r"-[og] \d+", "", argument)
        subprocess.run(command, shell=True, env=environment, check=True)


def _serve(command: list[str], health: list[str], port: int, folder: str, environment: dict[str, str]) -> None:
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: answers(port, "/readyz"), 60)
            subprocess.run(health, env=environment, check=True)
            assert answers(port, "/ui/") and answers(port, "/context/openapi.json"), "the wheel lacks a data file"
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
