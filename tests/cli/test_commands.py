import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from itertools import takewhile

import pytest

from context_proxy import __version__
from context_proxy.cli import tables
from context_proxy.cli.main import main
from context_proxy.store import copy, schema
from testbed.process import ProxyProcess, answers, eventually
from tests.support.clients import Client, assistant, call, prose, result, system, turns, user
from tests.support.rig import http_client, settings_for

TALK = [system("Be brief."), user("Look é \u2028."), call("c"), result("c", "Found."), assistant("Here."), *turns(40)]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


def test_version_and_check(run, capsys, tmp_path, provider):
    with pytest.raises(SystemExit):
        run("--version")
    assert capsys.readouterr().out == f"context-proxy {__version__}\n"
    assert "built-in defaults" in run("check")
    provider.models = [{"id": "m", "meta": {"n_ctx": 2048}}]
    routes = [{"name": "local", "api_base": provider.url, "api_key": "hidden-key", "summary": {"route": "mini"}}]
    routes[0]["recall"] = {"notes_route": "mini", "query_route": "local"}
    (tmp_path / "proxy.yaml").write_text(json.dumps({"routes": [*routes, {"name": "mini", "model": "gpt-4o-mini"}]}))
    report = run("check")
    assert all(
        text in report for text in ("2048 tokens (/v1/models)", "128000 tokens (LiteLLM's table)", "summariser  mini")
    )
    assert "index notes written by mini\n  query words written by local" in report
    assert "hidden-key" not in report
    with pytest.raises(SystemExit, match=r"Cannot read the settings file other\.yaml"):
        run("check", "--config", "other.yaml")


def test_check_shows_an_empty_key_and_a_globs_address(run, tmp_path, provider):
    routes = [{"name": "local", "api_base": provider.url, "api_key": ""}, {"name": "*", "api_base": provider.url}]
    (tmp_path / "proxy.yaml").write_text(json.dumps({"routes": routes}))
    report = run("check")
    assert "none (api_key is empty)" in report
    assert f"the client's own at {provider.url}" in report


def test_check_shows_the_summarys_size_as_the_window_limits_it(run, tmp_path, provider):
    route = {"name": "local", "api_base": provider.url, "api_key": "", "context_window": 4096}
    (tmp_path / "proxy.yaml").write_text(json.dumps({"routes": [route | {"summary": {"max_tokens": 8000}}]}))
    report = run("check")
    assert "up to 1612 tokens" in report


def test_a_heading_is_no_markup(capsys):
    tables.show(["[hard]", "a[/b]"], [])
    assert capsys.readouterr().out.split()[:2] == ["[hard]", "a[/b]"]


def test_a_taken_port_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="already in use"):
        run("serve", "--port", taken.getsockname()[1])


def test_a_direct_route_never_imports_litellm_and_logs_can_be_json(provider, tmp_path):
    settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db", {"server": {"log_format": "json"}})
    with ProxyProcess(tmp_path, settings, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as proxy:
        response = Client(http_client(proxy.url)).send([*turns(30), user("Private words.")])
    imports = [line.rpartition("|")[2].strip() for line in proxy.log.splitlines() if line.startswith("import time")]
    assert ("aiohttp" in imports, "litellm" in imports, "numpy" in imports) == (True, False, False)
    *_, line = (json.loads(line) for line in proxy.log.splitlines() if not line.startswith("import time"))
    assert (line["request_id"], line["status"], line["action"]) == (response.headers["x-request-id"], 200, "compressed")
    assert "Private" not in proxy.log


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def test_replay_reads_every_shape_of_file_alike(run, tmp_path):
    shapes = [json.dumps({"messages": TALK}, indent=2), json.dumps(TALK), lines(TALK), lines([TALK])]
    files = [*(shape.encode() for shape in shapes), ("\ufeff" + lines(TALK).replace("\n", "\r\n\r\n")).encode()]
    reports = []
    for content in [*files, lines(TALK).encode("utf-16"), lines([{"messages": TALK}] * 2).encode()]:
        (tmp_path / "saved").write_bytes(content)
        reports.append(json.loads(run("replay", "saved", "--window", "2k", "--json")))
    *same, double = reports
    assert all(report == same[0] for report in same)
    assert (same[0]["requests"], same[0]["refused"], double["requests"]) == (42, 0, 84)
    assert same[0]["largest_forwarded_tokens"] < 2000 < same[0]["largest_original_tokens"]
    assert "Summary sizes are estimated" in run("replay", "saved", "--window", "2k")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved"]


def agents_log(agent, steps, pause=5, usage=None):
    """Its first request took 12,453 tokens, nearly all of them for instructions and tools that it does not hold."""
    rows = []

    def add(seconds, claude_code, *codex):
        stamp = {"timestamp": datetime.fromtimestamp(1.8e9 + seconds, UTC).isoformat()}
        if agent == "codex":
            rows.extend({"type": kind, "payload": payload, **stamp} for kind, payload in codex)
        else:
            link = {"uuid": str(len(rows)), "parentUuid": str(len(rows) - 1) if rows else None}
            rows.append({"type": claude_code["role"], "message": claude_code, **link, **stamp})

    task = user("Audit the parts list.")
    add(0, task, ("turn_context", {"model": "gpt-5.5"}), ("response_item", {"type": "message", **task}))
    for step in range(steps):
        name, output = f"c{step}", prose(step, 1000)
        reply = assistant([{"type": "tool_use", "id": name, "name": "Read", "input": {}}])
        counted = {"input_tokens": 3, "cache_creation_input_tokens": 12_450, **(usage or {})}
        add(
            step * pause + 1,
            reply | {"id": name, "model": "claude-sonnet-4-6", "usage": counted},
            ("response_item", {"type": "function_call", "call_id": name, "name": "read", "arguments": "{}"}),
            ("event_msg", {"type": "token_count", "info": {"last_token_usage": {"input_tokens": 12_453}}}),
        )
        answer = user([{"type": "tool_result", "tool_use_id": name, "content": output}])
        item = {"type": "function_call_output", "call_id": name, "output": output}
        add((step + 1) * pause, answer, ("response_item", item))
    return lines(rows)


@pytest.mark.parametrize(("agent", "model"), [("claude", "claude-sonnet-4-6"), ("codex", "gpt-5.5")])
def test_replay_of_an_agents_log_has_its_model_and_the_tokens_that_it_does_not_hold(run, tmp_path, agent, model):
    (tmp_path / "log").write_text(agents_log(agent, 1))
    report = json.loads(run("replay", "log", "--json"))
    assert (report["model"], report["window"], report["requests"], report["saved_usd"]) == (model, None, 2, 0)
    assert report["original_tokens"] - report["largest_original_tokens"] == pytest.approx(12_453, abs=15)


def test_replay_takes_the_usual_model_for_a_gateways_alias(run, tmp_path):
    (tmp_path / "log").write_text(agents_log("claude", 1).replace("claude-sonnet", "team/claude-sonnet"))
    assert json.loads(run("replay", "log", "--json"))["model"] == "gpt-4o-mini"


def test_replay_counts_a_logs_own_copy_of_its_instructions_and_tools(run, tmp_path):
    rows = list(map(json.loads, agents_log("claude", 1, usage={"cache_creation_input_tokens": 0}).splitlines()))
    snapshot = {"type": "prompt_snapshot", "systemPrompt": [prose(1, 2000)], "tools": [{"description": prose(2, 5000)}]}
    rows[0]["parentUuid"] = "s"
    (tmp_path / "log").write_text(
        lines([{"type": "attachment", "uuid": "s", "parentUuid": None, "attachment": snapshot}, *rows])
    )
    assert 8000 < json.loads(run("replay", "log", "--json"))["largest_original_tokens"] < 8200


def test_replay_says_what_auto_would_have_saved_and_counts_the_pauses(run, tmp_path):
    def report(**manner):
        (tmp_path / "log").write_text(agents_log("claude", 60, **manner))
        return json.loads(run("replay", "log", "--json"))

    warm, cold = report(), report(pause=400)
    for_an_hour = report(pause=400, usage={"cache_creation": {"ephemeral_1h_input_tokens": 12_450}})
    assert 0 < warm["saved_usd"] < cold["saved_usd"] / 5
    assert warm["original_cost_usd"] < for_an_hour["original_cost_usd"] < cold["original_cost_usd"] / 5
    assert "under max_tokens: auto" in run("replay", "log")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (lines(TALK)[:-20], "saved:85: not valid JSON .Unterminated string"),
        (lines(TALK[:2]) + "oops\n", "saved:3: not valid JSON"),
        ("// saved\n" + lines(TALK), "saved:1: not valid JSON"),
        ('[{"role": "user", "content": "a"},\n]', "saved:[12]: not valid JSON"),  # the line depends on Python's version
        (lines(TALK).encode("cp1252", "ignore"), "saved:2: .*encoding is not UTF-8"),
        (lines(TALK[:2]).encode("utf-16") + b"{", "saved:3: .*encoding is not UTF-16"),
        (lines([TALK]) + "\n" + json.dumps(TALK[:1], indent=1) + "\n5", "saved:9: this is not a conversation"),
        ('{"mapping": {}}', "no 'messages'"),
        (json.dumps([user("a"), {"role": "user", "content": 5}]), "message 2 is not valid"),
    ],
)
def test_a_file_that_cannot_be_read_is_explained(run, tmp_path, content, message):
    (tmp_path / "saved").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SystemExit, match=message):
        run("replay", "saved", "--window", "2000")


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_an_export_imports_whole_and_replays(run, start, provider, tmp_path, protocol):
    rig = start({"store": f"sqlite:///{tmp_path}/context-proxy.db"})
    rig.client(protocol=protocol).send([*TALK, user("half \ud83d nul \0")])
    (tmp_path / "copy.json").write_text(exported := run("conversations", "export", "talk"))
    assert "as copy" in run("conversations", "import", "copy.json")
    assert run("conversations", "export", "copy") == exported
    assert json.loads(run("replay", "copy.json", "--window", "2000", "--json"))["requests"] == 43
    with pytest.raises(SystemExit, match="already a conversation"):
        run("conversations", "import", "copy.json")
    rig.client("copy", protocol).send([user("Go on.")])
    assert provider.last.lines[-3].text.endswith("half \ud83d nul \0")
    assert "1 requests, 1 compressions" in run("conversations", "show", "talk")
    run("conversations", "delete", "talk")
    assert [row["id"] for row in json.loads(run("conversations", "list", "--json"))] == ["copy"]
    assert re.search(r"copy +\(anonymous\)", run("conversations", "list"))


def test_copy_store_leaves_no_column_out(run, tmp_path):
    (tmp_path / "talk.json").write_text(json.dumps(TALK))
    run("conversations", "import", "talk.json")
    assert "1 copied" in run("copy-store", "sqlite:///context-proxy.db", "sqlite:///copy.db")
    with closing(sqlite3.connect(tmp_path / "copy.db")) as database:
        for table in ("cp_conversations", *schema.OWNED_TABLES):
            columns = {name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", (table,))}
            assert set(copy.COLUMNS[table].split(", ")) == columns - {"uid", "conversation"}


def test_the_demo_answers_its_own_example_from_what_was_folded(tmp_path):
    command = [sys.executable, "-m", "context_proxy", "demo", "--port", "0"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            port = int(re.search(r":(\d+)/ui/", said)[1])
            eventually(lambda: answers(port, "/readyz"))
            http, path = http_client(f"http://127.0.0.1:{port}"), "/context/conversations/demo"
            latest = http.get(f"{path}/requests/{http.get(path).json()['requests']}").json()
            body = json.loads(re.search(r"-d '(.*)'", said)[1])
            reply = Client(http, "demo", history="append", model="demo").send(body["messages"])
        finally:
            demo.send_signal(signal.SIGHUP)  # as when its terminal closes
    assert list(tmp_path.glob("context-proxy-demo-*")) == []
    assert all(word in reply.text for word in ("Stand-in", "sesame"))
    (lookup,) = latest["rounds"][0]["lookups"]
    assert "40 for delivery" in lookup["result"]
    assert not any("40 for delivery" in f"{row['forwarded_text']}{row['recalled_text']}" for row in latest["data"])
    assert list(tmp_path.iterdir()) == []
