"""`evaluate`, with a scripted model that answers only from its prompt."""

import json
import re
from itertools import takewhile

import pytest

from context_proxy.cli.main import main
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import assistant, system, turns, user
from tests.support.rig import settings_for

FACTS = {"vault": "quokka", "garage": "walrus", "cellar": "pelican"}
PRICES = {"input": 1.0, "output": 2.0}


def told(place):
    return [user(f"As it happens, the password of the {place} is {FACTS[place]} at the moment."), assistant("Noted.")]


HISTORY = [*told("vault"), *turns(10), *told("garage"), *turns(20, first=10), *told("cellar")]
QUESTIONS = [
    {"question": "What is the password of the vault?", "answer": "quokka"},
    {"question": "What is the password of the garage?", "answer": "walrus"},
    {"question": "What is the password of the cellar?", "answer": "pelican"},
    {"question": "What opens my strongroom?", "answer": "quokka"},
]


def model(seen):
    """It gets the garage wrong, whatever it is shown."""
    asked = seen.lines[-1].text.splitlines()[-1]
    if "Reply with yes or no" in asked:
        return Say("Yes." if seen.text.count("pelican") == 2 else "No.")
    if asked.startswith("Answer: "):
        fact = re.search(r"of the (\w+) is (\w+)", seen.text)
        return Say(f"Question: What is the password of the {fact[1]}?\nAnswer: {fact[2]}" if fact else "None.")
    place = re.search(r"of the (\w+)\?", asked)
    fact = place and place[1] != "garage" and re.search(rf"{place[1]} is (\w+)", seen.text)
    return Say(fact[1] if fact else "I do not know.")


@pytest.fixture
def evaluate(provider, tmp_path, capsys):
    provider.answer, provider.window = model, None
    lines = tmp_path / "questions.jsonl"
    lines.write_text(json.dumps({"messages": HISTORY, "questions": QUESTIONS}) + "\r\n\r\n", encoding="utf-8-sig")

    def evaluate(*flags, file=lines, **route):
        settings = settings_for(provider, f"sqlite:///{tmp_path / 'store.db'}", **{"prices": PRICES, **route})
        (tmp_path / "proxy.yaml").write_text(json.dumps(settings))
        main(
            [
                "evaluate",
                *([str(file)] if file else []),
                "--config",
                str(tmp_path / "proxy.yaml"),
                "--route",
                "chat",
                *flags,
            ]
        )
        out, evaluate.stderr = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out

    return evaluate


def test_each_arm_is_scored_and_a_wrong_answer_has_its_reason(evaluate, provider, tmp_path):
    report = evaluate("--yes", "--json", context_window=8000, compression={"max_tokens": 2000}, observe=1)
    counts = {name: (arm["asked"], arm["right"]) for name, arm in report["arms"].items()}
    assert counts == {"proxy": (4, 2), "summary": (4, 1), "truncation": (4, 1), "full": (4, 2)}
    assert [one["why_wrong"] for one in report["questions"]] == [None, "recalled and misread", None, "not recalled"]
    against = {(one["arm"], one["against"]): one for one in report["differences"]}
    assert against["proxy", "truncation"]["difference"] == 0.25 and against["proxy", "truncation"]["interval"][0] < 0
    full = [seen for seen in provider.chats if len(seen.lines) > len(HISTORY)]
    assert report["arms"]["full"]["cost_usd"] == pytest.approx(sum(seen.tokens for seen in full) / 1e6, rel=0.01)
    assert 1500 < max(seen.tokens for seen in provider.chats if seen not in full) <= 2000
    assert "may cost about $" in evaluate.stderr and not (tmp_path / "store.db").exists()


def test_a_run_goes_on_from_its_cache_and_reports_in_words(evaluate, provider, tmp_path):
    cache = ["--yes", "--cache", str(tmp_path / "replies")]
    provider.answer = lambda seen: error(429, "Slow down.") if len(provider.chats) == 5 else model(seen)
    with pytest.raises(SystemExit, match=r"429: .*Slow down.*\nRun it again"):
        evaluate(*cache)
    printed = " ".join(evaluate(*cache).split())
    answered = [json.dumps(seen.body) for seen in provider.seen if not seen.refused]
    assert len(answered) == len(set(answered))
    assert "proxy 2 of 4 (50%)" in printed and "No whole history fits" in printed and "which may be chance" in printed
    assert "What opens my strongroom? quokka I do not know. not recalled" in printed


@pytest.mark.parametrize("rejections", [1, 2])
def test_a_summary_that_is_rejected_is_asked_for_again_before_the_first_answer_counts(evaluate, provider, rejections):
    asked = []

    def empty_at_first(seen):
        asked.append(seen.text)
        return Say("They talked." if asked.count(seen.text) > rejections else "")

    provider.summarise = empty_at_first
    evaluate("--yes")
    first = [seen.text for seen in takewhile(lambda seen: seen.text.endswith("vault?"), provider.chats)][-1]
    assert "They talked." in first and "Quoted excerpts" not in first


def test_a_judges_verdicts_are_called_model_labelled_and_a_model_may_refuse_a_temperature(evaluate, provider):
    provider.answer = lambda seen: error(400, "Unsupported.") if "temperature" in seen.body else model(seen)
    report = evaluate("--yes", "--json", "--judge", "chat", prices={})
    assert report["scoring"] == "model-labelled, by chat" and report["arms"]["proxy"]["cost_usd"] is None
    assert [one["right"]["proxy"] for one in report["questions"]] == [False, False, True, False]


@pytest.mark.parametrize("protocol", ["chat", "messages", "responses"])
def test_questions_are_written_on_what_the_route_folds_of_its_stored_conversations(evaluate, start, protocol):
    rig = start(routes=[{"name": "private", "context_window": 2000}])
    rig.client(protocol=protocol).send([system("Be kind."), *HISTORY, user("Thanks.")])
    rig.client("other", model="private").send([*told("garage"), *turns(40), user("Thanks.")])
    rig.settle()
    before = rig.conversations()
    report = evaluate("--yes", "--json", "--sample", "30", file=None)
    assert {(one["conversation"], one["answer"]) for one in report["questions"]} == {
        ("talk", "quokka"),
        ("talk", "walrus"),
    }
    assert (report["arms"]["proxy"]["right"], report["arms"]["truncation"]["right"]) == (1, 0)
    assert rig.conversations() == before


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "Pass --yes"),
        ('{"messages": [], "questions": []}\n{"messages"', "Line 2 of .* is not JSON"),
        ('{"messages": []}', "lacks the field 'questions'"),
        ('{"messages": "hi", "questions": []}', "another shape"),
        ('{"messages": [], "questions": [{"question": "Why?"}]}', 'no question with an "answer"'),
        ('{"messages": [{"content": "hi"}], "questions": [{"question": "Why?", "answer": 3}]}', "no 'role'"),
    ],
)
def test_nothing_is_sent_without_consent_or_for_a_bad_file(evaluate, provider, tmp_path, content, problem):
    if content:
        (tmp_path / "questions.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=problem):
        evaluate()
    assert not provider.seen
