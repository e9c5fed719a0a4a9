"""Real coding agents on their default models and settings, with many MCP tools, under `run --max-tokens 32000`.

Set CLAUDE, CODEX or OPENCODE to the program from npm. Each does one long task with a key, and one on a dummy login.
"""

import json
import os
import sys
from datetime import UTC, datetime

import pytest

from testbed.profiles.agents import CHATGPT, CLAUDE, CLAUDE_SUBSCRIPTION, GPT
from testbed.provider import Provider
from testbed.replies import Say
from tests.opt_in import tracker
from tests.opt_in.agents import Agent, stored_conversations
from tests.support.clients import MARKER, prose

STEPS, WINDOW = 60, 272_000
TASK = "Read every part of the report, and check its tickets."
SERVER = [sys.executable, tracker.__file__]


def call(step, name, **arguments):
    return {"calls": [(f"call_{step}", name, arguments)]}


class ClaudeCode(Agent):
    variable = "CLAUDE"

    def set_up(self):
        credential = "CLAUDE_CODE_OAUTH_TOKEN" if self.profile.token else "ANTHROPIC_API_KEY"
        self.environment |= {credential: self.profile.key, "ANTHROPIC_BASE_URL": self.provider_url}
        self.environment["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        servers = {"tracker": {"command": SERVER[0], "args": SERVER[1:]}}
        (self.home / ".claude.json").write_text(json.dumps({"mcpServers": servers}))

    def arguments(self, text, flags):
        return ["-p", text, "--allowedTools", "Read,mcp__tracker"]

    def load(self, step):
        return call(step, "ToolSearch", query="select:mcp__tracker__get_ticket")

    def read(self, step, name):
        return call(step, "Read", file_path=str(self.work / name))

    def get_ticket(self, step):
        return call(step, "mcp__tracker__get_ticket", key=str(step))

    def has_tool(self, body):
        return '"tool_name": "mcp__tracker__get_ticket"' in json.dumps(body["messages"])


class Codex(Agent):
    """Its default model calls every tool from a script, and so has none to load."""

    variable = "CODEX"
    flags = ()
    SETTINGS = """
        openai_base_url = "{url}"
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false
        features.apps = false
        [mcp_servers.tracker]
        command = "{server[0]}"
        args = ["{server[1]}"]
    """

    def set_up(self):
        key = self.profile.key
        login = {"OPENAI_API_KEY": key}
        if self.profile.token:
            tokens = {"id_token": key, "access_token": key, "refresh_token": "dummy", "account_id": "account"}
            login = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
        (self.home / ".codex").mkdir()
        (self.home / ".codex/auth.json").write_text(json.dumps(login))
        (self.home / ".codex/config.toml").write_text(self.SETTINGS.format(url=self.provider_url, server=SERVER))

    def arguments(self, text, flags):
        return ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", *self.flags, text]

    def _script(self, step, code):
        return {"items": [{"type": "custom_tool_call", "call_id": f"call_{step}", "name": "exec", "input": code}]}

    def load(self, step):
        return self._script(step, "text(ALL_TOOLS.filter(tool => tool.name.endsWith('get_ticket')))")

    def read(self, step, name):
        return self._script(step, f"text((await tools.exec_command({{cmd: 'cat {name}'}})).output)")

    def get_ticket(self, step):
        return self._script(step, f"text(await tools.mcp__tracker__get_ticket({{key: '{step}'}}))")

    def has_tool(self, body):
        return any("ALL_TOOLS" in json.dumps(item) for item in body["input"] if item.get("type") == "additional_tools")


class CodexWithToolSearch(Codex):
    flags = ("--model", "gpt-5.5")

    def load(self, step):
        search = {"type": "tool_search_call", "execution": "client", "arguments": {"query": "get ticket", "limit": 1}}
        return {"items": [{**search, "call_id": f"call_{step}"}]}

    def read(self, step, name):
        return call(step, "exec_command", cmd=f"cat {name}")

    def get_ticket(self, step):
        named = {"type": "function_call", "namespace": "mcp__tracker", "name": "get_ticket"}
        return {"items": [{**named, "call_id": f"call_{step}", "arguments": json.dumps({"key": str(step)})}]}

    def has_tool(self, body):
        return any(
            "get_ticket" in json.dumps(item) for item in body["input"] if item.get("type") == "tool_search_output"
        )


class OpenCode(Agent):
    """It sends every tool with every request."""

    variable = "OPENCODE"

    def set_up(self):
        switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "SHARE")
        self.environment |= {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
        vendor = self.profile.prefix
        self.environment[f"{vendor.upper()}_BASE_URL"] = self.provider_url
        login = {"type": "api", "key": self.profile.key}
        if self.profile.token:
            login = {"type": "oauth", "access": self.profile.key, "refresh": "dummy", "expires": 2**42}
            login["accountId"] = "account"
        (self.home / ".local/share/opencode").mkdir(parents=True)
        (self.home / ".local/share/opencode/auth.json").write_text(json.dumps({vendor: login}))
        (self.work / "opencode.json").write_text(json.dumps({"mcp": {"tracker": {"type": "local", "command": SERVER}}}))

    def arguments(self, text, flags):
        return ["run", text]

    def load(self, step):
        return self.get_ticket(step)

    def read(self, step, name):
        return call(step, "read", filePath=str(self.work / name))

    def get_ticket(self, step):
        return call(step, "tracker_get_ticket", key=str(step))

    def has_tool(self, body):
        return sum(tool["name"].startswith("tracker_") for tool in body["tools"]) == len(tracker.NAMES)


def script_for(agent):
    """Each step's reply, and the lines that its result must have."""
    yield agent.load(0), []
    for step in range(1, STEPS):
        if step % 10 == 9:
            yield agent.get_ticket(step), [f"Ticket {step} is open."]
        else:
            lines = [prose(f"{step}.{line}", 30) for line in range(160 if step % 10 == 5 else 40)]
            (agent.work / f"part{step}.txt").write_text("\n".join(lines))
            yield agent.read(step, f"part{step}.txt"), lines


CASES = [
    (ClaudeCode, CLAUDE),
    (ClaudeCode, CLAUDE_SUBSCRIPTION),
    (Codex, GPT),
    (Codex, CHATGPT),
    (CodexWithToolSearch, CHATGPT),
    (OpenCode, CLAUDE),
    (OpenCode, GPT),
    (OpenCode, CHATGPT),
]


@pytest.mark.parametrize(("kind", "profile"), CASES, ids=[f"{kind.__name__}-{one.name}" for kind, one in CASES])
def test_a_long_task_ends_with_nothing_refused_cut_or_lost(kind, profile, tmp_path):
    if kind.variable not in os.environ:
        pytest.skip(f"opt in with {kind.variable}")
    with Provider(WINDOW, profile) as provider:
        agent = kind(tmp_path, provider)
        script, steps = list(script_for(agent)), []

        def answer(seen):
            if not seen.body.get("tools") and "additional_tools" not in json.dumps(seen.body):
                return Say("A title")
            steps.append(seen)
            if len(steps) > STEPS:
                return Say("That is done.")
            # Old results can be stubbed, but the model's own words leave a prompt only when their turns are folded.
            return Say(prose(len(steps), 400), **script[len(steps) - 1][0])

        provider.answer = answer
        assert "That is done." in agent.ask(TASK)

    assert len(steps) == STEPS + 1
    assert [seen.body for seen in provider.chats if seen.refused] == []
    assert MARKER in steps[-1].text
    for number, ((_, lines), seen) in enumerate(zip(script, steps[1:], strict=True)):
        result = next(line.text for line in reversed(seen.lines) if line.results)
        assert all(line in result for line in lines), f"the result of step {number} was cut"
        assert agent.has_tool(seen.body), f"the tool was lost after step {number}"
        assert TASK in seen.text
    assert len(stored_conversations(agent)) == 1

    is_refused_summaries = profile is CLAUDE_SUBSCRIPTION
    assert any(not seen.refused for seen in provider.summaries) != is_refused_summaries
    assert ("summary.route" in agent.printed) == is_refused_summaries
    assert "past the proxy" not in agent.printed
    for seen in provider.summaries:
        assert seen.headers["user-agent"].startswith("context-proxy/")


@pytest.mark.skipif("OPENCODE" not in os.environ, reason="opt in with OPENCODE")
@pytest.mark.parametrize("profile", [CLAUDE, GPT], ids=lambda profile: profile.name)
def test_opencode_with_all_its_tools_finishes_a_task_in_a_window_that_they_would_fill(profile, tmp_path):
    with Provider(32_000, profile) as provider:
        agent = OpenCode(tmp_path, provider)
        settings = tmp_path / "proxy.yaml"
        settings.write_text(json.dumps({"defaults": {"context_window": 32_000}}))
        agent.proxy = ["--config", str(settings)]
        script, done = list(script_for(agent))[:25], []

        def answer(seen):
            if not seen.body.get("tools"):
                return Say("A title")
            if len(done) == len(script):
                return Say("That is done.")
            ((_, name, _),) = script[len(done)][0]["calls"]
            if name not in [tool["name"] for tool in seen.body["tools"]]:
                return Say(**call(f"own{len(provider.seen)}", "context_tools", query=name))
            done.append(seen)
            return Say(prose(len(done), 100), **script[len(done) - 1][0])

        provider.answer = answer
        assert "That is done." in agent.ask(TASK)
    assert not any(seen.refused for seen in provider.seen) and "context_tools" not in agent.printed
    assert "Ticket 19 is open." in done[20].text and TASK in done[-1].text and " left out " in done[-1].text
    assert len(provider.chats) < len(script) + 6, "few tools had to be asked for"
