"""What a reload takes from the file, and what it refuses."""

import logging
import os
import re
from itertools import count
from pathlib import Path

import pytest

from context_proxy.cli import reload
from context_proxy.cli.reload import Reloader, SettingsFile
from context_proxy.errors import UsageError
from context_proxy.telemetry import logs
from context_proxy.telemetry.metrics import ReloadOutcome

ROUTES = "routes:\n  - {name: chat, model: openai/mock, api_key: provider-secret}\n"
AUTH = "auth:\n  admin_key: admin-secret\n"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(reload, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(logs, "set_format", lambda _: None)  # the handlers are pytest's
    return tmp_path / "proxy.yaml"


def opened(path, text=ROUTES + AUTH, **flags):
    path.write_text(text)
    return SettingsFile(path, flags)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "No such file"),
        ("", "is empty"),
        ("# routes:\n", "is empty"),
        (ROUTES, "has no auth"),
        (AUTH, "has no routes"),
        (AUTH + "routes:\n", "has no routes"),
        (ROUTES[:-10], "not valid YAML"),
        (ROUTES + AUTH + "retention_day: 3\n", r":5: .*Did you mean 'retention_days'"),
        (ROUTES + AUTH + "defaults: {context_window: provider-secret, admin-secret: }\n", "key removed"),
        (ROUTES + AUTH + "passthrough: ${NEW_KEY}\n", "key removed"),
    ],
)
def test_a_file_with_a_fault_changes_nothing_and_is_logged(path, caplog, monkeypatch, text, problem):
    monkeypatch.setenv("NEW_KEY", "another-secret")
    file, revisions = opened(path), []
    before = file.settings
    path.unlink()
    if text is not None:
        path.write_text(text)
    Reloader(file, revisions.append).reload()
    assert revisions == [(before, {ReloadOutcome.REFUSED: 1})]
    assert file.settings is before
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert re.search(problem, record.getMessage())
    assert "-secret" not in record.getMessage()


def test_a_file_that_is_being_written_is_read_once_it_has_settled(path, monkeypatch):
    file = opened(path)
    lines = [ROUTES, "  - {name: last, model: openai/mock}\n"]
    path.write_text(AUTH)
    with path.open("a", buffering=1) as writer:
        monkeypatch.setattr(reload.time, "sleep", lambda _: lines and writer.write(lines.pop(0)))
        assert [route.name for route in file.read_again().settings.routes] == ["chat", "last"]
        numbers = count()
        monkeypatch.setattr(reload.time, "sleep", lambda _: writer.write(f"# {next(numbers)}\n"))
        with pytest.raises(UsageError, match="still being written"):
            file.read_again()


def test_a_pipe_is_not_read_again(path):
    file = opened(path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(UsageError, match="not a regular file"):
        file.read_again()


def test_the_default_file_is_read_once_there_is_one(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    file = SettingsFile(None, {})
    path.write_text(ROUTES)
    assert file.read_again().settings.routes[0].name == "chat"


def test_what_needs_a_restart_is_named_as_in_the_manual_and_the_rest_is_taken(path, caplog):
    file = opened(path)
    before = file.settings
    server = "host: '::1', port: 1, cache_mb: 1, user_memory_mb: 1, summary_concurrency: 1, drain_seconds: 1"
    path.write_text(f"{ROUTES}{AUTH}store: postgresql://me:db-secret@db/x\nserver: {{{server}}}\nretention_days: 3\n")
    reloader = Reloader(file, lambda _: None)
    reloader.reload()
    reloader.reload()  # they are named for as long as they differ
    assert file.settings.model_dump() == {**before.model_dump(), "retention_days": 3}

    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    marked = re.findall(r"^\| `([\w.]+)` .*Needs a restart", manual, re.MULTILINE)
    assert [sorted(record.fields["needs_restart"]) for record in caplog.records] == [sorted(marked)] * 2
    assert "db-secret" not in caplog.text


def test_flags_still_win(path):
    file = opened(path, port=9, allow_unauthenticated=True)
    path.write_text(ROUTES + "server: {port: 10, allow_unauthenticated: false}\n")
    version = file.read_again()
    assert (version.settings.server.port, version.settings.auth.enabled, version.awaiting_restart) == (9, False, [])


def test_a_provider_key_is_not_exposed_on_the_host_that_is_still_in_use(path):
    file = opened(path, "server: {host: 0.0.0.0}\n" + ROUTES.replace("provider-secret", "''"))
    path.write_text("server: {host: 127.0.0.1}\n" + ROUTES)
    with pytest.raises(UsageError, match=r"0\.0\.0\.0 with no auth"):
        file.read_again()
