"""Claude Code and Codex through a plain route to each provider. Set CLAUDE or CODEX to the program from npm.

On a bridge an agent keeps its default model. Its own vendor gets its requests as they are, so there it names the
route's model, as it would with no proxy.
"""

import json
import os
import subprocess

import pytest

from testbed.profiles import PROFILES
from testbed.provider import Provider
from testbed.replies import Say
from tests.opt_in.agents import KEY
from tests.support.rig import Rig

CODEX_SETTINGS = """
model_provider = "proxy"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
[model_providers.proxy]
name = "context-proxy"
base_url = "{url}/v1"
"""
CLAUDE_SWITCHES = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
TASK, FACT, ANSWER = "Copy the note.", "quokka-7391", "The note is copied."
COMMAND = "cat note.txt | tee copy.txt"


def claude_code(url, home, model):
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, **dict.fromkeys(CLAUDE_SWITCHES, "1")}
    calls = [("ToolSearch", {"query": "select:WebFetch", "max_results": 1}), ("Bash", {"command": COMMAND})]
    return ["-p", TASK, "--allowedTools", "Bash"], environment, calls


def codex(url, home, model):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_SETTINGS.format(url=url))
    script = f"text(await tools.exec_command({json.dumps({'cmd': COMMAND})}))"
    calls = [("clock__sleep", {"duration_ms": 1}), ("exec", {"content": script})]
    if model:  # only the default one gets an `additional_tools` item, and runs commands from a script
        calls = [("exec_command", {"cmd": COMMAND})]
    return ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK], {}, calls


AGENTS = {"CLAUDE": (claude_code, "anthropic"), "CODEX": (codex, "openai")}


@pytest.mark.parametrize("profile", ["openai", "anthropic", "gemini"])
@pytest.mark.parametrize("variable", AGENTS)
def test_an_agent_finishes_a_tool_task(variable, profile, tmp_path):
    if variable not in os.environ:
        pytest.skip(f"opt in with {variable}")
    home, work = tmp_path / "home", tmp_path / "work"
    for folder in (home, work):
        folder.mkdir()
    (work / "note.txt").write_text(FACT)

    with Provider(profile=PROFILES[profile]) as provider:
        rig = Rig(provider, tmp_path, {"routes": [provider.route(name="*")]})
        set_up, vendor = AGENTS[variable]
        model = PROFILES[profile].model if profile == vendor else None
        arguments, environment, calls = set_up(rig.url, home, model)
        arguments += ["--model", model] if model else []

        def answer(seen):
            step = sum(len(line.results) for line in seen.lines)
            return Say("", [(f"call_{step}", *calls[step])]) if step < len(calls) else Say(ANSWER)

        provider.answer = answer
        # Whatever else it might call goes to the proxy too, which serves no such route.
        environment |= {"HTTPS_PROXY": rig.url, "HTTP_PROXY": rig.url, "NO_PROXY": "127.0.0.1"}
        try:
            run = subprocess.run(
                [os.environ[variable], *arguments],
                cwd=work,
                env={"PATH": os.environ["PATH"], "HOME": str(home), **environment},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=90,
            )
        finally:
            rig.stop()

    assert ANSWER in run.stdout, run.stdout[-1000:] + run.stderr[-2000:]
    assert (work / "copy.txt").read_text() == FACT
    assert FACT in provider.last.text
    assert [seen.refused for seen in provider.seen] == [False] * (len(calls) + 1)
