"""What the package does to the process that imports it. Each test needs an interpreter of its own."""

import json
import os
import subprocess
import sys

import pytest

SEND_THROUGH_LITELLM = """
import asyncio, json, logging, os, sys
import litellm

def snapshot():
    state = {name: repr(value) for name, value in vars(litellm).items() if isinstance(value, bool | int | str)}
    return {**state, **os.environ, "log level": logging.getLogger("LiteLLM").level}

async def main(url, owns_process):
    # The host's own call comes first, so that what LiteLLM sets up by itself is not blamed on the package.
    messages = [{"role": "user", "content": "Hello."}]
    await litellm.acompletion(model="openai/m", api_base=url, api_key="k", messages=messages)
    before = snapshot()

    from context_proxy.providers.routes import load_settings
    from context_proxy.providers.routes import Providers
    from context_proxy.providers.upstream import ANONYMOUS, Caller

    settings = load_settings({"routes": [{"name": "m", "api_base": url, "transport": "litellm"}]})
    providers = Providers(settings.routes, os.environ, owns_process=owns_process)
    providers.start()
    body = {"messages": messages, "max_tokens": 50}
    response = await providers.send(providers.resolve("m"), "messages", body, Caller(ANONYMOUS))
    await providers.close()
    changed = sorted({name for name, _ in before.items() ^ snapshot().items()})
    print(json.dumps({"status": response.status, "changed": changed}))

asyncio.run(main(sys.argv[1], owns_process=sys.argv[2] == "True"))
"""

COUNT_TOKENS = """
import json, os, sys
from context_proxy.providers import catalog

effects = []

def record(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.putenv", "os.unsetenv", "os.mkdir") or event.startswith("socket."):
        effects.append(event)

sys.addaudithook(record)
print(json.dumps({"tokens": catalog.count("Hello, world!"), "effects": effects}))
"""

LOG_EVENTS = """
import json, logging.handlers, sys
from context_proxy.telemetry.logs import LogObserver
from context_proxy.telemetry.logs import DegradedMode, RequestTrace

handler = logging.handlers.BufferingHandler(capacity=10)
logging.basicConfig(handlers=[handler], level=logging.DEBUG)
observer = LogObserver()
observer.request(RequestTrace(id="r1", protocol="chat", status=200, model="m"))
observer.summarised("small", 900, 40, 0.0)
observer.degraded(DegradedMode.STORE, "small", "it is closed")
lines = [f"{record.levelname} {record.getMessage()}" for record in handler.buffer]
print(json.dumps({"lines": lines, "prometheus": "prometheus_client" in sys.modules}))
"""


def run(script, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LITELLM_", "MAX_IMAGE_"))}
    # This host keeps LiteLLM off the network, as any test must.
    environment.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True")
    command = [sys.executable, "-B", "-c", script, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize("owns_process", [False, True])
def test_only_the_owner_of_the_process_configures_litellm(provider, owns_process):
    report = run(SEND_THROUGH_LITELLM, provider.url, str(owns_process))
    assert report["status"] == 200
    assert (provider.last.protocol, provider.last.body["model"]) == ("chat", "m")  # the one protocol of the route
    if owns_process:
        assert {"MAX_IMAGE_URL_DOWNLOAD_SIZE_MB", "suppress_debug_info", "log level"} <= set(report["changed"])
    else:
        assert report["changed"] == []


def test_counting_tokens_sets_no_variable_writes_no_file_and_opens_no_socket():
    assert run(COUNT_TOKENS) == {"tokens": 4, "effects": []}


def test_the_log_observer_logs_every_event_without_prometheus():
    report = run(LOG_EVENTS)
    assert report["lines"] == [
        "INFO chat 200 model=m ms=0.0 added_ms=0.0 id=r1",
        "DEBUG summarised on route 'small': tokens=900->40",
        "WARNING store_failure on route 'small': it is closed",
    ]
    assert not report["prometheus"]
