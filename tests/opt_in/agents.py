"""Three real coding agents, each offline in a scratch home, and set up to call the mock provider with a dummy key.

None is told of the proxy: `context-proxy run` has to find the provider, and put itself in between.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from testbed.process import capped

KEY = "dummy-key-of-the-agent"
LIMIT = 32_000


class Agent:
    variable = ""  # names the program
    rules_file = "AGENTS.md"
    proxy = ("--max-tokens", str(LIMIT))  # the flags of `run`; with None, it calls the provider itself

    def __init__(self, folder, provider):
        self.home, self.work, self.provider_url = folder / "home", folder / "work", provider.url
        self.profile = provider.profile
        self.home.mkdir()
        self.work.mkdir()
        # Whatever else it might call goes to the mock, which serves no such route.
        fence = f"http://127.0.0.1:{provider.port}"
        self.environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HOME": str(self.home),
            "PWD": str(self.work),
            "HTTP_PROXY": fence,
            "HTTPS_PROXY": fence,
        }
        self.resumes = False
        self.printed = ""  # on either stream, in all its runs
        self.set_up()

    def ask(self, text, *flags):
        program = [os.environ[self.variable], *self.arguments(text, flags)]
        if self.proxy is not None:
            program = [sys.executable, "-m", "context_proxy", "run", *self.proxy, "--", *program]
        done = subprocess.run(
            capped(program),
            cwd=self.work,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-2000:]
        assert self.proxy is None or "Net saving" in done.stderr, done.stderr[-2000:]
        self.resumes = True
        self.printed += done.stdout + done.stderr
        return done.stdout


def stored_conversations(agent):
    store = agent.home / ".local/share/context-proxy/store.yaml"
    command = [sys.executable, "-m", "context_proxy", "conversations", "list", "--json", "--config", store]
    return json.loads(subprocess.check_output(command, env=agent.environment))


class ClaudeCode(Agent):
    variable = "CLAUDE"
    rules_file = "CLAUDE.md"

    def set_up(self):
        switches = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "CLAUDE_CODE_ENABLE_TODO_TOOLS")
        switches += ("DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING")
        self.environment |= dict.fromkeys(switches, "1")
        self.environment |= {"ANTHROPIC_AUTH_TOKEN": KEY, "ENABLE_TOOL_SEARCH": "false"}
        (self.home / ".claude/skills/release").mkdir(parents=True)
        skill = "---\nname: release\ndescription: How to cut a release\n---\nName each release after a seabird.\n"
        (self.home / ".claude/skills/release/SKILL.md").write_text(skill)
        settings = {"env": {"ANTHROPIC_BASE_URL": self.provider_url.removesuffix("/v1")}}
        (self.home / ".claude/settings.json").write_text(json.dumps(settings))

    def arguments(self, text, flags):
        return ["-p", text, *flags, "--allowedTools", "Read,Skill", *(["--continue"] if self.resumes else [])]

    def read(self, name):
        return "Read", {"file_path": str(self.work / name)}

    def to_do(self, item):
        return "TaskCreate", {"subject": item, "description": "Part of the report."}

    def skill_or_image(self):
        return "Skill", {"skill": "release"}

    def compact(self):
        self.ask("/compact")


class Codex(Agent):
    variable = "CODEX"
    SETTINGS = """
        model = "gpt-5"
        model_provider = "mock"
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false
        features.apps = false
        tools.update_plan.enabled = true
        [model_providers.mock]
        name = "mock"
        base_url = "{url}"
        env_key = "MOCK_KEY"
    """

    def set_up(self):
        self.environment["MOCK_KEY"] = KEY
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(self.SETTINGS.format(url=self.provider_url))

    def arguments(self, text, flags):
        resume = ["resume", "--last"] if self.resumes else []
        return ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", *resume, *flags, text]

    def read(self, name):
        return "exec_command", {"cmd": f"cat {name}"}

    def to_do(self, item):
        return "update_plan", {"plan": [{"step": item, "status": "in_progress"}]}

    def skill_or_image(self):
        return "view_image", {"path": str(self.work / "logo.png")}

    def compact(self):
        self.ask("Take a break.", "-c", "model_auto_compact_token_limit=12000")


class OpenCode(Agent):
    variable = "OPENCODE"

    def set_up(self):
        switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        self.environment |= {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | {"OPENCODE_PURE": "1"}
        self._configure(window=200_000)

    def _configure(self, window):
        model = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": self.provider_url, "apiKey": KEY},
            "models": {"coder": {**model, "limit": {"context": window, "output": 4000}}},
        }
        (self.work / "opencode.json").write_text(json.dumps({"model": "mock/coder", "provider": {"mock": provider}}))

    def arguments(self, text, flags):
        return ["run", *flags, *(["--continue"] if self.resumes else []), text]

    def read(self, name):
        return "read", {"filePath": str(self.work / name)}

    def to_do(self, item):
        return "todowrite", {"todos": [{"content": item, "status": "in_progress", "priority": "high"}]}

    def skill_or_image(self):
        return self.read("logo.png")

    def compact(self):
        self._configure(window=17_000)
        self.ask("Take a break.")
        self._configure(window=200_000)
