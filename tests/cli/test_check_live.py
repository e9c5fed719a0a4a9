import json
import re

import pytest

from context_proxy.cli import check_live as samples
from context_proxy.cli.check_live import check_live
from context_proxy.cli.main import main
from context_proxy.errors import UsageError
from context_proxy.settings.schema import Settings
from testbed.profiles import PROFILES
from testbed.provider import Provider, error
from testbed.replies import Say
from testbed.templates import render
from tests.support.rig import run_on_loop

FACTS = samples.CODE, samples.TOWN, samples.MASCOT


def able(seen):
    """A model that calls the tool, and answers from what its prompt holds."""
    if "opening time" in seen.text and samples.TOOL_RESULT not in seen.text:
        return Say(calls=[("abcDEF123", "opening_time", {"place": "library"})])
    return Say(" ".join(["Hello.", *(fact for fact in FACTS if fact in seen.text)]))


@pytest.fixture
def check(capsys):
    def check(*routes, name=None):
        """The verdict of each line by its label, and all that was printed."""
        try:
            run_on_loop(check_live(Settings.model_validate({"routes": routes}), name))
        except UsageError as failure:
            print(failure)
        printed = capsys.readouterr().out
        return dict(re.findall(r"^  (\S+(?: call)?) +(ok|doubtful|FAILED) ", printed, re.MULTILINE)), printed

    return check


def route_to(provider, **changes):
    provider.answer = able
    return {"name": "chat", "model": "openai/gpt-4o-mini", "api_base": provider.url, "context_window": 2000, **changes}


@pytest.mark.parametrize("name", PROFILES)
def test_every_check_works_on_every_provider(check, name):
    with Provider(8000, PROFILES[name]) as provider:
        provider.answer = able
        verdicts, printed = check(provider.route())
    assert verdicts == dict.fromkeys(["plain", "stream", "tool call", "summary", "recall", "placement"], "ok"), printed


def test_the_cost_comes_first_and_is_not_passed(provider, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    routes = [route_to(provider, recall={"notes_route": "chat", "query_route": "chat"}), {"name": "*"}]
    (tmp_path / "proxy.yaml").write_text(json.dumps({"routes": routes}))
    main(["check", "--live"])
    printed = capsys.readouterr().out
    read, written = re.search(r"\A.*\n  chat: ([\d,]+) tokens in and ([\d,]+) out, or \$0\.0", printed).groups()
    assert sum(seen.tokens for seen in provider.seen) <= int(read.replace(",", ""))
    assert sum(seen.max_tokens for seen in provider.seen) <= int(written.replace(",", ""))
    assert "*: not checked" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["proxy.yaml"]


def test_a_bad_key_is_named_and_neither_a_fallback_nor_further_checks_hide_it(check, provider):
    with Provider(8000, PROFILES["openai"]) as strict:
        routes = strict.route(api_key="a-wrong-key", fallbacks=["other"]), route_to(provider, name="other")
        verdicts, printed = check(*routes, name="chat")
    assert verdicts == {"plain": "FAILED"}
    assert all(text in printed for text in ("Incorrect API key", "api_key", "Checks failed for chat."))
    assert not provider.seen


def test_a_summariser_that_fails_is_named_with_its_setting(check, provider):
    provider.summarise = lambda _: error(500, "Down.")
    verdicts, printed = check(route_to(provider))
    assert (verdicts["summary"], verdicts["recall"]) == ("FAILED", "ok")
    assert "summary.route" in printed and "it answered 500" in printed


def test_a_window_that_is_smaller_than_the_settings_say_is_learned(check, provider):
    provider.window = 800
    route = route_to(provider, context_window=1600)
    assert "it takes 800 tokens. Set the route's context_window" in check(route)[1]


@pytest.mark.parametrize(
    ("template", "placement", "verdict", "advice"),
    [
        ("first", "auto", "ok", ""),
        ("first", "system", "FAILED", "summary.placement: auto"),
        ("last", "system", "doubtful", "summary.placement: auto"),
        ("none", "auto", "FAILED", "summary.placement: user"),
    ],
)
def test_it_finds_out_whether_the_model_reads_the_summary(check, provider, template, placement, verdict, advice):
    route = route_to(provider, summary={"placement": placement})
    provider.answer = lambda seen: Say(" ".join(["Hi.", *(one for one in FACTS if one in render(seen.body, template))]))
    verdicts, printed = check(route)
    assert verdicts["placement"] == verdict and advice in " ".join(printed.split())


def test_an_embedding_route_and_a_globs_model_are_checked_as_what_they_are(check, provider):
    provider.embed = lambda texts: [[0.5] * 3 for _ in texts]
    route = route_to(provider, name="*", model="openai/*")
    assert check(route, name="text-embedding-3-small")[0] == {"embedding": "ok"}
    assert "Name one" in check(route)[1]


def test_a_route_that_forwards_keys_is_checked_with_the_usual_variable(check, provider, monkeypatch):
    route = route_to(provider, forward_key=True)
    assert "Set OPENAI_API_KEY" in check(route)[1]
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-key")
    assert "OPENAI_BASE_URL to its address" in check(route)[1]
    assert provider.seen == []
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    assert check(route)[0]["summary"] == "ok"
    assert {seen.headers["authorization"] for seen in provider.seen} == {"Bearer the-users-key"}
