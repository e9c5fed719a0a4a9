import os
import shutil
import socket
from glob import glob

import pytest


def require(name, *patterns):
    """A program's path. Without it a test is skipped, but never under .ci/run, which sets REQUIRE_PROGRAMS."""
    found = [*sorted((path for pattern in patterns for path in glob(pattern)), reverse=True), shutil.which(name)]
    if not found[0]:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return found[0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
