"""Recall tells old from new, finds a message by its place, and leaves out what no person said."""

import base64
import io

import pytest
from PIL import Image

from tests.prompt.test_profile import People
from tests.prompt.test_statements import said, steps, used
from tests.support.clients import assistant, turns, user


@pytest.fixture
def quoted(start, provider):
    """The record in front of the question, after a long chat has folded the history."""
    provider.window = None
    client = start(context_window=4000, recall={"max_tokens": 300}, pin={"statements_tokens": 0}).client()

    def quoted(history, *ending):
        client.send([*history, *turns(60), *(user(one) if isinstance(one, str) else one for one in ending)])
        return provider.last.text.partition("quoted word for word")[2].partition("END OF RECORD")[0]

    return quoted


@pytest.fixture
def people(start, provider, tmp_path):
    return People(start, provider, f"sqlite:///{tmp_path / 'people.db'}")


def test_a_hit_brings_the_persons_later_message_on_the_same_names(quoted):
    old, new = "The workshop is on 14 March in the Linden room.", "Not 14 March after all: Linden is free on 2 April."
    record = quoted([*said(old), *turns(30, first=100), *said(new)], "When is the workshop?")
    assert record.index(old) < record.index(new)


@pytest.mark.parametrize(("name", "is_labelled"), [("edit", True), ("view", False)])
def test_a_file_that_was_edited_since_is_labelled(quoted, name, is_labelled):
    read = used("read", "def retry_delay(attempt):\n    return 17 * attempt", path="net/backoff.py")
    history = [user("Tune it."), *read, *steps(8), *used(name, "ok", path="net/backoff.py"), assistant("Done.")]
    record = quoted(history, "What does retry_delay return?")
    assert "17 * attempt" in record
    assert ("edited since" in record) == is_labelled


def test_a_picture_is_said_to_be_missing(quoted):
    Image.new("RGB", (8, 8)).save(data := io.BytesIO(), "PNG")
    picture = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"},
    }
    photo = user([{"type": "text", "text": "Here is the wiring photo."}, picture])
    assert "you cannot see it\nHere is the wiring" in quoted(
        [photo, assistant("I see.")], "What is in the wiring photo?"
    )


@pytest.mark.parametrize("question", ["What was my very first question?", "¿Cuál fue mi primera pregunta?"])
def test_the_first_question_is_found_by_its_place(quoted, question):
    assert "Is basalt porous?" in quoted(said("Is basalt porous?"), question)


def test_last_time_and_about_me_are_answered_from_memory(people):
    people.say("My dog is called Biscuit.")
    people.say("Help me choose tiles.")
    last_time = people.say("What did we talk about last time?")
    assert "tiles" in last_time and "Biscuit" not in last_time
    about_me = people.say("What do you know about me?")
    assert "Biscuit" in about_me and "tiles" not in about_me
    assert "Biscuit" in people.say("¿Qué sabes de mí?")
    assert "Biscuit" not in people.say("¿Qué sabes de Microsoft?")


def test_a_fixed_message_after_the_persons_is_not_the_question(quoted):
    history, fixed = said("I hid the brass key in the hollow elm."), "Write two paragraphs, and be vivid."
    assert "hollow elm" in quoted(history, "Where is the brass key?", "[Stay in character.]")
    quoted(history, "Hello again.", fixed)
    assert "hollow elm" in quoted(history, "Hello again.", assistant("Understood."), "Where is the brass key?", fixed)


def test_a_wrapping_is_no_part_of_the_query(people):
    def wrapped(number, words):
        return f'Chat details (untrusted metadata):\n{{"id": "{900 + number}", "channel": "telegram"}}\n\n{words}'

    people.say(wrapped(1, "My biopsy is on Friday."))
    people.say(wrapped(2, "The spare key is under the blue pot."))
    assert "other conversations" not in people.say(wrapped(3, "How tall is Everest?"))
    assert "blue pot" in people.say(wrapped(4, "Where is my spare key?"))


def test_denials_nudges_and_heartbeats_are_left_out(quoted):
    history = [user("What is my locker number?"), assistant("I don't have any record of your locker number.")]
    history += [user("Read HEARTBEAT.md about the locker."), assistant("HEARTBEAT_OK")]
    history += said("<system-reminder>Mind the locker number.</system-reminder>", "My locker number is 482.")
    record = quoted(history, "Which locker number is mine?")
    assert "482" in record
    assert not [noise for noise in ("any record", "HEARTBEAT", "Mind the") if noise in record]


def test_a_task_does_not_recall_its_own_later_steps(quoted, provider):
    run = [*used("read", "The heron importer is in the public domain."), *steps(80)]
    assert "public domain" not in quoted([], "Fix the heron importer.", *run)
    assert "public domain" not in provider.last.text
