"""A real coding agent. Set CODEX to the codex program of the npm package @openai/codex."""

import itertools
import os
import subprocess

import pytest

from testbed.replies import Say
from tests.support.clients import MARKER, prose

pytestmark = pytest.mark.skipif("CODEX" not in os.environ, reason="opt in with CODEX")
STEPS, WINDOW = 24, 20_000
SETTINGS = """
model = "chat"
model_provider = "proxy"
web_search = "disabled"
check_for_update_on_startup = false
[analytics]
enabled = false
[feedback]
enabled = false
[features]
plugins = false
apps = false
[model_providers.proxy]
name = "context-proxy"
base_url = "{url}/v1"
wire_api = "responses"
"""


def run_task(rig, provider, tmp_path, settings):
    home, work, steps = tmp_path / "home", tmp_path / "work", itertools.count()
    for folder in (home, work):
        folder.mkdir()
    for number in range(STEPS):
        (work / f"part{number}.txt").write_text(prose(number, 900))

    def script(_):
        if (step := next(steps)) >= STEPS:
            return Say("All parts are read.")
        return Say("", [(f"call_{step}", "exec_command", {"cmd": f"cat part{step}.txt; echo {step} >> done.txt"})])

    provider.window, provider.answer = WINDOW, script
    (home / "config.toml").write_text(settings.format(url=rig.url))
    # Whatever else it might call goes to the proxy too, which serves no such route.
    fenced = {"HTTPS_PROXY": rig.url, "HTTP_PROXY": rig.url, "NO_PROXY": "127.0.0.1"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home), **fenced}
    command = [
        os.environ["CODEX"],
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "danger-full-access",
        "Read every part.",
    ]
    run = subprocess.run(
        command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
    )
    assert "All parts are read." in run.stdout, run.stderr[-2000:]
    assert (work / "done.txt").read_text().split() == [str(step) for step in range(STEPS)]
    assert not any(seen.refused for seen in provider.seen)
    assert "Read every part." in provider.last.text


@pytest.mark.parametrize("protocols", [["responses"], ["chat"]], ids=["native", "bridged"])
def test_codex_finishes_a_task_that_overflows_the_window(start, provider, tmp_path, protocols):
    rig = start(context_window=WINDOW, protocols=protocols)
    run_task(rig, provider, tmp_path, SETTINGS)
    assert MARKER in provider.last.text or "characters left out" in provider.last.text
    (conversation,) = rig.conversations()
    assert conversation["requests"] == STEPS + 1
    assert rig.ledger(conversation["id"])[-1]["original_tokens"] > WINDOW


def test_codex_goes_on_from_the_proxys_compactions(start, provider, tmp_path):
    """It asks the server to compact only if it takes that for OpenAI."""
    rig = start(context_window=WINDOW, protocols=["chat"])
    settings = "model_auto_compact_token_limit = 14000" + SETTINGS.replace("context-proxy", "OpenAI")
    run_task(rig, provider, tmp_path, settings)
    assert [line.role for line in provider.last.lines if line.text.startswith(MARKER)] == ["user"]
    (conversation,) = rig.conversations()
    stored = rig.export(conversation["id"])
    assert sum(str(item.get("content")).startswith(MARKER) for item in stored) > 1
    assert {item["call_id"] for item in stored if "output" in item} == {f"call_{step}" for step in range(STEPS)}
