import gc
import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

from testbed.provider import Provider
from tests.support import loop_guard
from tests.support.database import Cluster
from tests.support.recorder import Recorder
from tests.support.rig import Rig

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # with the default, collecting takes an eighth of the CPU

for name in [
    name for name in os.environ if re.search(r"_API_(KEY|BASE|TOKEN)$|_BASE_URL$|^(AWS|OTEL)_|^HF_TOKEN$", name)
]:
    del os.environ[name]
os.environ["DISABLE_AIOHTTP_TRANSPORT"] = "True"  # respx sees LiteLLM's calls only over httpx

# LiteLLM sends Messages from native code, which neither respx nor an audit hook sees. It does honour an HTTP proxy, so
# every address but loopback leads to one that lets nothing through.
_DEAD_END = Recorder().__enter__()
for name, value in {
    "http_proxy": _DEAD_END.url,
    "https_proxy": _DEAD_END.url,
    "no_proxy": "127.0.0.1,localhost,::1",
}.items():
    os.environ[name] = os.environ[name.upper()] = value


def _loopback_only(event, arguments):
    """No test can reach a live model, whichever HTTP library it goes through."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
        raise AssertionError(f"a test tried to reach {arguments[0]}")


sys.addaudithook(_loopback_only)


@pytest.fixture
def dead_end():
    """The requests that this test has sent past respx, toward any host but loopback."""
    _DEAD_END.received.clear()
    return _DEAD_END.received


@pytest.fixture
def provider():
    with Provider(window=2000) as provider:
        yield provider


@pytest.fixture
def start(provider, tmp_path, caplog):
    """Starts a proxy in front of `provider`. Keyword arguments are the settings of its route, "chat".

    The test fails if the proxy logs an error or blocks its event loop.
    """
    rigs = []
    loop_guard.take_blocks()

    def start(settings=None, routes=(), wrap=None, **route):
        rigs.append(Rig(provider, tmp_path, settings, routes, wrap, **route))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.stop()
    assert loop_guard.take_blocks() == []
    errors = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert not [record for record in errors if record.name in ("context_proxy", "uvicorn.error")]


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def postgres(cluster):
    return cluster.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    return f"sqlite:///{tmp_path}/shared.db" if request.param == "sqlite" else request.getfixturevalue("postgres")
