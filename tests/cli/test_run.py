"""`context-proxy run`, with small real programs as its children."""

import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from context_proxy.cli.programs import Launch, point_at_proxy
from context_proxy.cli.tables import dollars
from context_proxy.errors import UsageError
from testbed.process import answers, eventually
from testbed.profiles.agents import CHATGPT, CLAUDE_SUBSCRIPTION
from testbed.provider import Provider
from tests.support.clients import MARKER, turns, user
from tests.support.recorder import Recorder
from tests.support.rig import http_client

pytestmark = pytest.mark.skipif(os.name != "posix", reason="run needs POSIX")
RUN = [sys.executable, "-m", "context_proxy", "run"]
LONG = [*turns(30), user("And then?")]
POST = """
import json, os, sys, urllib.request
def post(url, messages, headers, model="some-model"):
    body = json.dumps({"model": model, "max_tokens": 50, "messages": messages}).encode()
    print(urllib.request.urlopen(urllib.request.Request(url, body, headers)).read().decode())
def chat(messages, headers={"authorization": "Bearer own-key"}, **more):
    post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", messages, headers, **more)
HELLO = [{"role": "user", "content": "Hello."}]
"""
# It makes the calls in its first argument, each below the base URL in a variable, and prints the replies.
CALLS = """
import http.client, urllib.parse
for variable, method, path, headers, body in json.loads(sys.argv[1]):
    base = urllib.parse.urlsplit(os.environ[variable])
    data = body and (body if isinstance(body, str) else json.dumps(body)).encode()
    connection = http.client.HTTPConnection(base.netloc)
    connection.putrequest(method, base.path + path)
    for name, value in [*headers, *([("content-length", str(len(data)))] if data else [])]:
        connection.putheader(name, value.encode())
    connection.endheaders(data)
    reply = connection.getresponse()
    text = reply.read().decode()
    print(reply.status, "" if reply.getheader("x-context-action") or "usage" in text else text)
"""
CODEX_HEADERS = {
    "accept": "application/json",
    "user-agent": "codex_exec/0.177.4",
    "originator": "codex_exec",
    "version": "0.177.4",
    "session-id": "s1",
    "thread-id": "s1",
    "x-codex-turn-metadata": '{"folder": "/home/zoë"}',
    "x-openai-internal-codex-responses-lite": "true",
}
GATEWAY_HEADERS = {"api-key": "own-key", "cookie": "sso=1", "x-team": "red", "x-openai-internal-codex-residency": "us"}
JSON = ("content-type", "application/json")
WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"


class Shell:
    """A project folder and a home, in which the provider's address is already set."""

    def __init__(self, folder, provider):
        self.home, self.project = folder / "my home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        self.environment = {
            "PATH": f"{self.home}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HOME": str(self.home),
            "OPENAI_BASE_URL": provider.url,
            "ANTHROPIC_BASE_URL": provider.url.removesuffix("/v1"),
        }
        self.started = []

    def start(self, command, **options):
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        process = subprocess.Popen(
            command, cwd=self.project, env=self.environment, text=True, start_new_session=True, **options
        )
        self.started.append(process)
        return process

    def run(self, *arguments, typed=""):
        process = self.start([*RUN, *arguments])
        stdout, stderr = process.communicate(typed, timeout=60)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def install(self, name, code):
        (self.home / name).write_text(f"#!{sys.executable}\n{POST}\n{code}")
        (self.home / name).chmod(0o755)

    def write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)


@pytest.fixture
def shell(tmp_path, provider):
    provider.window = None
    shell = Shell(tmp_path, provider)
    yield shell
    for process in shell.started:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def python(code):
    return "--", sys.executable, "-c", f"{POST}\n{code}"


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_compresses_reports_its_own_saving_and_names_a_command_that_opens_it(shell, provider):
    shell.install("other", "chat(HELLO)")
    other_run = f"import subprocess; subprocess.run({[*RUN, 'other']}, env={shell.environment}, capture_output=True)"
    done = shell.run("--max-tokens", "1k", *python(f"{other_run}; chat({LONG}, model='gpt-4o')"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["choices"][0]["message"]["content"] == "Understood."
    assert MARKER in provider.last.text
    assert provider.last.tokens <= 1000
    assert {seen.headers["authorization"] for seen in provider.seen} == {"Bearer own-key"}
    assert list(shell.project.iterdir()) == []
    report, command, address, log = done.stderr.splitlines()
    assert "action=compressed" in Path(log.partition("Log: ")[2]).read_text()

    shell.start(shlex.split(command.partition("run: ")[2]))
    url, port = re.search(r"(http://\S+:(\d+))/ui/", address).groups()
    eventually(lambda: answers(int(port), "/ui/"))
    with http_client(url) as http:
        this, _ = http.get("/context/conversations").json()["data"]
    assert report.startswith(f"context-proxy: 1 request, 1 compression. They cost ${this['cost_usd']:.4f}, against")
    assert f"Net saving: {dollars(this['saved_usd'])} (" in report


@pytest.mark.parametrize(
    ("flags", "route", "model", "is_folded", "said"),
    [
        ([], None, "gpt-4o", True, "They cost $"),
        ([], {}, "claude-sonnet-4-9", True, "estimates, at the prices of claude-sonnet-4-6"),
        ([], None, "some-model", False, "Net saving: unknown"),
        (["--max-tokens", "window"], None, "gpt-4o", False, "Net saving: $0.0000"),
        ([], {"compression": {"max_tokens": "100k"}}, "gpt-4o", False, "0 compressions"),
        (["--max-tokens", "auto"], {"compression": {"max_tokens": "100k"}}, "gpt-4o", True, "1 compression."),
    ],
)
def test_it_saves_money_unless_it_is_told_not_to(shell, provider, flags, route, model, is_folded, said):
    provider.window = None
    if route is not None:
        (shell.home / "own.yaml").write_text(json.dumps({"routes": [{"name": "*", **route}]}))
        flags = [*flags, "--config", str(shell.home / "own.yaml")]
    history = "[{'role': role, 'content': 'word ' * 500} for role in ['user', 'assistant'] * 30] + HELLO"
    done = shell.run(*flags, *python(f"chat({history}, model='{model}')"))
    assert (MARKER in provider.last.text) == is_folded
    assert said in done.stderr


@pytest.mark.parametrize(
    "credential",
    [{"x-api-key": "own-key"}, {"authorization": "Bearer own-token", "anthropic-beta": "oauth-2025-04-20"}, {}],
    ids=["key", "token", "none"],
)
def test_a_credential_leaves_as_it_came_also_for_the_summariser(shell, provider, credential):
    code = f"post(os.environ['ANTHROPIC_BASE_URL'] + '/v1/messages', {LONG}, {credential})"
    assert shell.run("--max-tokens", "1000", *python(code)).returncode == 0
    assert provider.summaries
    for seen in provider.seen:
        names = {"x-api-key", "authorization", "anthropic-beta"} & seen.headers.keys()
        assert {name: seen.headers[name] for name in names} == credential


def test_the_provider_gets_what_it_would_without_the_proxy(shell):
    codex = [*CODEX_HEADERS.items(), *GATEWAY_HEADERS.items()]
    claude = [("accept", "*/*"), ("user-agent", "claude-cli/2.1"), ("x-app", "cli"), ("x-api-key", "own-key")]
    claude += [("anthropic-version", "2023-06-01"), ("anthropic-beta", "one"), ("anthropic-beta", "two")]
    hello = [user("Hello.")]
    message = {"model": "claude-sonnet-4-5", "max_tokens": 50, "system": "Be brief.", "messages": hello}
    openai, anthropic = "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"
    calls = [
        (openai, "POST", "/responses?api-version=1", [*codex, JSON], {"model": "gpt-5", "input": hello, "new": 1}),
        (openai, "POST", "/chat/completions", [*codex, JSON], {"model": "gpt-5", "messages": hello}),
        (openai, "POST", "/alpha/search", [*codex, JSON, ("content-encoding", "zstd")], "left as it is"),
        (openai, "GET", "/models?client_version=0.177.4", codex, None),
        (openai, "GET", "/models/a%2Fb", [*codex, ("if-none-match", "1")], None),
        (openai, "GET", "/chat/completions", codex, None),
        (openai, "DELETE", "/files/file-1", codex, None),
        (anthropic, "POST", "/v1/messages?beta=true", [*claude, JSON], message),
        (anthropic, "GET", "/api/hello", claude, None),
    ]
    pages = {"/codex/alpha/search": {"found": 1}, "/codex/models": {"models": []}, "/codex/models/a%2Fb": 304}
    with Recorder(pages | {"/claude/api/hello": {"hello": 1}}) as server:
        shell.environment |= {openai: f"{server.url}/codex", anthropic: f"{server.url}/claude"}
        command = (*python(CALLS), json.dumps(calls))
        replies, _ = shell.start(command[1:]).communicate()
        direct, server.received = server.received, []
        assert shell.run(*command).stdout == replies

    def compared(request):
        differing = ("via", "accept-encoding", "content-length")
        return request._replace(headers={k: v for k, v in request.headers.items() if k not in differing})

    relayed = [one for one in server.received if not one.headers["user-agent"].startswith("context-proxy/")]
    assert len(direct) == len(calls)
    assert list(map(compared, relayed)) == list(map(compared, direct))


def test_the_proxys_own_calls_have_the_gateways_headers_and_not_the_programs(shell):
    headers = [*CODEX_HEADERS.items(), *GATEWAY_HEADERS.items(), ("x-context-history", "full")]
    calls = [("OPENAI_BASE_URL", "POST", "/responses?api-version=1", headers, {"model": "m", "input": LONG})]
    with Recorder() as server:
        shell.environment["OPENAI_BASE_URL"] = f"{server.url}/team/v1"
        shell.run("--max-tokens", "1000", *python(CALLS), json.dumps(calls))
    listing, *summaries, chat = server.received
    assert listing.path == "/team/v1/models?api-version=1"
    assert {own.method for own in summaries} == {"POST"}
    assert "x-context-history" not in chat.headers
    for own in (listing, *summaries):
        assert own.path.endswith("?api-version=1")
        assert own.headers.items() >= GATEWAY_HEADERS.items()
        assert not own.headers.items() & CODEX_HEADERS.items()


def test_a_route_with_a_key_of_its_own_passes_on_no_more_under_run(shell):
    headers = list(CODEX_HEADERS.items())
    calls = [
        ("OPENAI_BASE_URL", "POST", path, headers, {"model": "m", "input": "Hi."}) for path in ("/responses", "/x")
    ]
    with Recorder() as server:
        route = {"name": "*", "api_base": f"{server.url}/v1", "api_key": "from-the-file", "protocols": ["responses"]}
        shell.write("proxy.yaml", json.dumps({"routes": [route]}))
        done = shell.run("--config", str(shell.home / "proxy.yaml"), *python(CALLS), json.dumps(calls))
    assert "unknown_route" in done.stdout
    (post,) = server.posts
    assert "originator" not in post.headers


def test_on_a_chatgpt_login_the_window_is_listed_and_summaries_are_written(shell):
    headers = [("authorization", f"Bearer {CHATGPT.key}"), ("chatgpt-account-id", "account"), *CODEX_HEADERS.items()]
    body = {"model": CHATGPT.model, "stream": True, "store": False}
    body["input"] = [{"role": "developer", "content": "You edit code."}, *turns(60), user("And then?")]
    with Provider(3000, CHATGPT) as backend:
        shell.environment["OPENAI_BASE_URL"] = backend.url
        done = shell.run(*python(CALLS), json.dumps([("OPENAI_BASE_URL", "POST", "/responses", headers, body)]))
    (chat,) = backend.chats
    assert (chat.refused, MARKER in chat.text) == (False, True)
    assert "degraded" not in done.stderr


def test_under_a_subscription_the_summariser_does_not_pose_and_the_user_is_told(shell):
    headers = [("authorization", f"Bearer {CLAUDE_SUBSCRIPTION.key}"), ("anthropic-beta", "oauth-2025-04-20")]
    headers.append(("anthropic-version", "2023-06-01"))
    system = [{"type": "text", "text": "You are Claude Code, Anthropic's official CLI for Claude."}]
    body = {"model": CLAUDE_SUBSCRIPTION.model, "max_tokens": 50, "system": system, "messages": LONG}
    with Provider(profile=CLAUDE_SUBSCRIPTION) as anthropic:
        shell.environment["ANTHROPIC_BASE_URL"] = anthropic.url
        calls = [("ANTHROPIC_BASE_URL", "POST", "/v1/messages", headers, body)]
        done = shell.run("--max-tokens", "1000", *python(CALLS), json.dumps(calls))
    assert done.stdout.split() == ["200"]
    assert {seen.refused for seen in anthropic.summaries} == {True}
    assert re.search(r"1 went out degraded, with a digest.*summary\.route", done.stderr, re.DOTALL)


def test_a_key_goes_to_the_provider_that_was_called_whatever_the_models_name(shell, provider):
    with Provider() as anthropic:
        shell.environment["ANTHROPIC_BASE_URL"] = anthropic.url
        shell.run(*python("chat(HELLO, model='anthropic/claude-sonnet-4-5')"))
    assert anthropic.seen == []
    assert provider.last.body["model"] == "anthropic/claude-sonnet-4-5"


def test_a_settings_file_is_read_only_when_it_is_named(shell, provider):
    route = {"name": "some-model", "model": "openai/other", "api_base": provider.url, "api_key": "from-the-file"}
    (shell.project / "proxy.yaml").write_text(json.dumps({"store": "sqlite:///own.db", "routes": [route]}))
    assert "not read unless --config" in shell.run(*python("chat(HELLO)")).stderr
    assert provider.last.headers["authorization"] == "Bearer own-key"
    done = shell.run("--config", "proxy.yaml", *python("chat(HELLO)"))
    assert provider.last.headers["authorization"] == "Bearer from-the-file"
    assert f"--config {shell.project / 'proxy.yaml'}" in done.stderr
    assert (shell.project / "own.db").exists()


def test_input_arguments_and_exit_status_are_the_programs(shell):
    done = shell.run("--", "sh", "-c", 'cat; echo "$@"; exit 7', "sh", "--config", "--", "-h", typed="typed\n")
    assert (done.returncode, done.stdout) == (7, "typed\n--config -- -h\n")
    assert "no request came through" in done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_a_signal_is_passed_on_and_gives_the_shells_status(shell, name):
    # Under `nohup` or `&` the signal is ignored, and a child would inherit that. It does not inherit a handler.
    before = signal.signal(signal.Signals[name], lambda *_: None)
    process = shell.start([*RUN, *python(WAIT)])
    signal.signal(signal.Signals[name], before)
    child = int(process.stdout.readline())
    process.send_signal(signal.Signals[name])
    assert process.wait(30) == 128 + signal.Signals[name]
    assert has_ended(child)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child that its parent was killed")
def test_killing_the_proxy_ends_the_program(shell):
    process = shell.start([*RUN, *python(WAIT)])
    child = int(process.stdout.readline())
    process.kill()
    eventually(lambda: has_ended(child))


def test_on_a_terminal_the_keys_reach_the_program_once_and_the_proxy_lives_on(shell):
    code = """
import signal, time
presses = []
signal.signal(signal.SIGINT, lambda *_: (presses.append(1), os.write(1, b"interrupted")))
print(f"terminal {[os.isatty(n) for n in range(3)]}", flush=True)
while not presses:  # a handler would not run if its signal came just before a blocking read
    time.sleep(0.01)
input()
chat(HELLO)
input("answered")
sys.exit(40 + len(presses))
"""
    keyboard, terminal = pty.openpty()
    # A session's leader takes the first terminal that it opens as its own.
    login = ["sh", "-c", f'exec "$@" <>{os.ttyname(terminal)} >&0 2>&0', "sh"]
    process = shell.start([*login, *RUN, *python(code)])
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    eventually(lambda: shows(b"terminal [True, True, True]"))
    os.write(keyboard, b"\x03")
    eventually(lambda: shows(b"interrupted"))
    os.write(keyboard, b"\n")
    eventually(lambda: shows(b"answered"))
    assert b"Understood." in screen
    assert b"chat 200" not in screen

    (child,) = psutil.Process(process.pid).children()
    child.suspend()  # as a full-screen program does to itself at Ctrl-Z
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    process.send_signal(signal.SIGCONT)
    os.write(keyboard, b"\n")
    assert process.wait(30) == 41
    assert shows(b"Net saving")
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, "Name a program"),
        (["--", "no-such-program"], 127, "There is no program 'no-such-program'"),
        (["--", "/dev/null"], 126, "not an executable file"),
        (["--", "broken"], 126, "Cannot run broken"),
        (["--config", "absent.yaml", "--", "true"], 1, "Cannot read the settings file"),
    ],
)
def test_a_failure_to_start_is_one_line(shell, arguments, status, message):
    shell.write("broken", "#!/no/such/interpreter\n")
    (shell.home / "broken").chmod(0o755)
    done = shell.run(*arguments)
    (line,) = done.stderr.splitlines()
    assert done.returncode == status
    assert message in line


def test_claude_codes_settings_file_is_followed_and_overridden(shell, provider):
    code = "post(json.loads(sys.argv[2])['env']['ANTHROPIC_BASE_URL'] + '/v1/messages', HELLO, {'x-api-key': 'own'})"
    shell.install("claude", code)
    with Provider() as gateway:
        settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": gateway.url}})
        shell.write(".claude/settings.json", settings)
        assert "1 request" in shell.run("claude").stderr
    assert (len(gateway.seen), len(provider.seen)) == (1, 0)
    (shell.project / ".claude").mkdir()
    (shell.project / ".claude/settings.json").write_text(settings)
    assert "would not call the proxy" in shell.run("claude").stderr


def test_codex_keeps_the_provider_that_its_flags_choose(shell, provider):
    code = """
assert sys.argv[1:4] == ["exec", "-c", "model_provider=mine"] and sys.argv[-1] == "task"
key, _, url = sys.argv[5].partition("=")
assert key == "model_providers.mine.base_url"
request = urllib.request.Request(json.loads(url) + "/responses", b'{"model": "m", "input": "Hello."}')
urllib.request.urlopen(request)
import http.client
connection = http.client.HTTPConnection(request.host)
connection.request("GET", "/v1/responses", headers={"connection": "Upgrade", "upgrade": "websocket"})
print(connection.getresponse().status)
"""
    shell.install("codex", code)
    with Provider() as mine:
        shell.write(".codex/config.toml", f'[model_providers.mine]\nbase_url = "{mine.url}"')
        done = shell.run("codex", "exec", "-c", "model_provider=mine", "task")
    assert "1 request" in done.stderr
    assert done.stdout == "426\n"
    assert (mine.last.protocol, provider.seen) == ("responses", [])


def test_opencode_keeps_its_inline_settings(shell, provider):
    code = """
inline = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])
if sys.argv[1:] == ["debug", "config"]:
    print(json.dumps(inline))
else:
    options = inline["provider"]["mine"]["options"]
    post(options["baseURL"] + "/chat/completions", HELLO, {"authorization": "Bearer " + options["apiKey"]})
"""
    shell.install("opencode", code)
    with Provider() as mine:
        inline = {"provider": {"mine": {"options": {"baseURL": mine.url, "apiKey": "inline-key"}}}}
        shell.environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(inline)
        assert "1 request" in shell.run("opencode").stderr
    assert (mine.last.headers["authorization"], provider.seen) == ("Bearer inline-key", [])


def test_opencode_on_a_chatgpt_login_gets_an_address_that_it_does_not_divert(shell, provider):
    code = """
if sys.argv[1:] == ["debug", "config"]:
    print("{}")
else:
    url = os.environ["OPENAI_BASE_URL"] + "/responses"
    assert "/v1/responses" not in url
    urllib.request.urlopen(url, b'{"model": "m", "input": "Hello."}')
"""
    shell.install("opencode", code)
    shell.write(".local/share/opencode/auth.json", '{"openai": {"type": "oauth"}}')
    with Recorder() as backend:
        shell.environment["OPENAI_BASE_URL"] = f"{backend.url}/codex"
        assert "1 request" in shell.run("opencode").stderr
    assert [post.path for post in backend.posts] == ["/codex/responses"]


@pytest.fixture
def pointed(shell, monkeypatch):
    """Gives the launch and its providers. Nothing is called, and the program only answers `run`'s questions."""
    monkeypatch.chdir(shell.project)
    monkeypatch.setenv("HOME", str(shell.home))
    environment = {"PATH": shell.environment["PATH"]}
    for name in ("opencode", "codex"):
        shell.write(name, "#!/bin/sh\necho {}")
        (shell.home / name).chmod(0o755)

    def point(command, files=None, **variables):
        for name, content in (files or {}).items():
            shell.write(name, json.dumps(content))
        bases = []
        launch = Launch(shlex.split(command), environment | variables)
        return point_at_proxy(launch, lambda upstream: bases.append(upstream.api_base) or "http://proxy"), bases

    return point


@pytest.mark.parametrize(
    ("command", "files", "warning"),
    [
        ("opencode run -m openrouter/some/model Go.", {}, "requests to openrouter will"),
        ("opencode run --model=openai/gpt-5 Go.", {".local/share/opencode/auth.json": {"groq": {}}}, None),
        ("opencode", {".local/share/opencode/auth.json": {"groq": {}, "openai": {}}}, "requests to groq will"),
        ("opencode", {".local/state/opencode/model.json": {"recent": [{"providerID": "xai"}]}}, "requests to xai will"),
        ("opencode", {}, "requests to opencode will"),
        ("codex --oss", {}, "With --oss"),
        ("codex", {}, None),
        ("npx -y @openai/codex@latest exec", {}, "Started by npx, codex may go past"),
        ("npx prettier", {}, None),
        ("gemini", {}, "will go past"),
    ],
)
def test_it_says_at_the_start_that_a_program_will_go_past_the_proxy(pointed, capsys, command, files, warning):
    pointed(command, files)
    said = capsys.readouterr().err
    assert warning in said if warning else not said


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("""claude --settings '{"env": {"ANTHROPIC_BASE_URL": "http://other"}}'""", {}),
        ("claude --settings '../my home/own.json'", {"own.json": {"env": {"CLAUDE_CODE_USE_MANTLE": "yes"}}}),
        ("claude --settings {}", {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": "http://other"}}}),
        ("claude", {"../project/.claude/settings.local.json": {"env": {"CLAUDE_CODE_USE_VERTEX": "1"}}}),
    ],
)
def test_claude_code_is_not_started_where_it_would_not_call_the_proxy(pointed, command, files):
    with pytest.raises(UsageError, match="would not call the proxy"):
        pointed(command, files)


def test_claude_code_keeps_the_tool_search_that_it_would_have(pointed):
    cases = ({}, {"ENABLE_TOOL_SEARCH": "false"}, {"ANTHROPIC_BASE_URL": "http://gateway"})
    found = [pointed("claude", **variables)[0].environment.get("ENABLE_TOOL_SEARCH") for variables in cases]
    assert found == ["true", "false", None]


def test_opencodes_chatgpt_token_goes_where_opencode_would_send_it(pointed):
    _, bases = pointed("opencode", {".local/share/opencode/auth.json": {"openai": {"type": "oauth"}}})
    assert bases == ["https://chatgpt.com/backend-api/codex", "https://api.anthropic.com"]
