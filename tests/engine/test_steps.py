"""A new step needs only its own code and a place in the list. These stand for the kinds that one can write."""

import pytest

from context_proxy.engine import pipeline
from context_proxy.history.message import Role
from context_proxy.planning.checkpoint import Edit, Insert, Text
from context_proxy.prompt.render import edited, words_of
from tests.inspector.test_prompt import fields_of, joined, received
from tests.support.clients import MARKER, PATHS, assistant, prose, turns, user

LINE = "Answer in one sentence."


class Reminder(Text):
    kind = "test_reminder"


class Echo(Insert):
    """The words of an earlier message, by reference."""

    kind = "test_echo"
    message: int


class Shout(Edit):
    kind = "test_shout"

    def reason(self, message):
        return "It was put into capitals."


@words_of.register
def _echoed(echo: Echo, checkpoint, sources):
    return f"You were told: {sources.reader.text(sources.path[echo.message])}\n\n"


@edited.register
def _shouted(shout: Shout, item, adapter):
    return {**item, "content": item["content"].upper()}


@pytest.fixture
def add_step(monkeypatch):
    def add(step, place=0):
        steps = list(pipeline.STEPS)
        steps.insert(place, step)
        monkeypatch.setattr(pipeline, "STEPS", steps)

    return add


def reminding(text):
    async def remind(draft):
        draft.insert(Reminder(text))

    return remind


def forwarded_tokens(response):
    return int(response.headers["x-context-forwarded-tokens"])


def shown(rig, part=""):
    return rig.http.get(f"/context/conversations/talk/requests/{len(rig.ledger())}{part}").raise_for_status().json()


@pytest.mark.parametrize("place", [0, len(pipeline.STEPS)], ids=["first", "last"])
@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("length", [1, 60], ids=["whole", "folded"])
def test_a_line_of_text_is_sent_counted_stored_and_shown(start, provider, add_step, protocol, place, length):
    rig, history = (
        start(recall={"max_tokens": 0}, summary={"route": "none", "max_tokens": 100}),
        [*turns(length), user("And now?")],
    )
    without = rig.client("plain", protocol).send(history)
    add_step(reminding(LINE), place)
    response = rig.client(protocol=protocol).send(history)
    assert provider.last.text.count(LINE) == 1
    assert (MARKER in provider.last.text) == (length > 1)
    assert forwarded_tokens(response) == forwarded_tokens(without) + 5

    rig.restart()
    entries = shown(rig, "/prompt?limit=500")["data"]
    assert [list(map(joined, fields_of(entry["blocks"]))) for entry in entries] == received(provider.last.body)
    (entry,) = [entry for entry in entries if LINE in str(entry)]
    assert entry["sources"][0] == {"origin": "insert", "kind": "test_reminder", "tokens": 5}
    assert {"text": f"{LINE}\n\n", "via": "insert"} in fields_of(entry["blocks"])[0]


def test_room_is_made_for_an_insert_before_the_fold_and_it_ends_with_its_step(start, provider, add_step, monkeypatch):
    rig, history, text = start(), [*turns(10), user("And now?")], prose(99, 700)
    assert rig.client("plain").send(history).headers["x-context-action"] == "none"
    add_step(reminding(text))
    rig.client().send(history)
    assert MARKER in provider.last.text
    assert text in provider.last.text
    monkeypatch.undo()
    rig.client().send([*history, assistant("Understood."), user("Go on.")])
    assert text not in provider.last.text


def test_an_insert_after_the_fold_cannot_overflow_the_window(start, provider, add_step):
    add_step(reminding(prose(99, 1200)), len(pipeline.STEPS))
    response = start().client().post([*turns(10), user("And now?")])
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert not provider.seen


def test_an_edit_and_an_insert_by_reference_are_made_again_for_the_inspector(start, provider, add_step):
    async def step(draft):
        question = draft.focus.question
        draft.insert(Echo(0, tokens=9), question)
        replies = {message.index: Shout() for message in draft.path if message.role is Role.ASSISTANT}
        draft.checkpoint = draft.checkpoint.with_records(Shout, replies)

    add_step(step)
    rig = start()
    rig.client().send([user("Be brief."), assistant("Very well."), user("Why?")])
    sent = [["Be brief."], ["VERY WELL."], ["You were told: Be brief.\n\nWhy?"]]
    assert received(provider.last.body) == sent
    assert [list(map(joined, fields_of(entry["blocks"]))) for entry in shown(rig, "/prompt")["data"]] == sent
    assert shown(rig)["data"][1]["reason"] == "It was put into capitals."
