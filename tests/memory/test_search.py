"""`recall.scope: user`, as the provider sees it."""

import base64
import random
import re
import time
from datetime import UTC, datetime

import pytest

from context_proxy.errors import StoreError
from context_proxy.memory import cache
from context_proxy.recall.quotes import MEMORY_OPENING
from testbed.replies import Say
from tests.support.clients import MARKER, PATHS, assistant, call, prose, result, turns, user

FACT = "My dog is called Biscuit, and she hates the vacuum."
QUESTION = "What is my dog called?"
ROUTE = {"recall": {"scope": "user"}}
OTHERS = [
    {"name": "private", "model": "openai/mock"},
    {"name": "group", "model": "openai/mock", "shared_conversations": True, **ROUTE},
]
SMALL = [{"name": "small", "model": "openai/small", "context_window": 2000}]


def client(rig, name, who="ann", **options):
    made = rig.client(name, **options)
    made.headers |= {"x-user-id": who} if who else {}
    return made


def prompt_for(rig, name, question=QUESTION, **options):
    client(rig, name, **options).say(question)
    return rig.provider.last.text


@pytest.mark.parametrize(("told", "asked"), [("chat", "messages"), ("messages", "responses"), ("responses", "chat")])
def test_a_new_conversation_has_the_users_words_from_its_first_turn(start, told, asked):
    rig = start(**ROUTE)
    history = [user("Look it up."), call("c1"), result("c1", "The vet of the dog is Dr Okafor."), user(FACT)]
    client(rig, "old", protocol=told).send(history)
    text = prompt_for(rig, "new", protocol=asked)
    assert text.startswith(MEMORY_OPENING) and text.endswith(f"END OF RECORD\n\n{QUESTION}")
    assert f"{datetime.now(UTC):%Y-%m-%d}, today" in text
    assert f"<<< USER\n{FACT}" in text
    assert '<<< TOOL (look "it")\nThe vet' in text
    assert FACT not in str(rig.export("new"))


def test_it_is_off_by_default(start):
    rig = start()
    client(rig, "old").say(FACT)
    assert prompt_for(rig, "new") == QUESTION


@pytest.mark.parametrize("other", [{"who": "bob"}, {"who": None}, {"key": "another-tenant"}])
def test_nobody_else_has_them(start, other):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)
    client(rig, "nameless", who=None).say(FACT)
    assert prompt_for(rig, "new", **other) == QUESTION


@pytest.mark.parametrize(
    "question", ["What is the capital of Peru?", "Why do stars twinkle in the vacuum of deep space?"]
)
def test_an_unrelated_question_is_forwarded_as_it_came(start, provider, question):
    rig = start(**ROUTE)
    client(rig, "old").send([*turns(60, words=4), user(FACT)])
    response = client(rig, "new").say(question)
    assert provider.last.body["messages"] == [user(question)]
    assert response.headers["x-context-action"] == "none"


@pytest.mark.parametrize(
    "question", ["Which toy would suit Biscuit on long rainy walks?", "Which toy suits my old dog?"]
)
def test_one_word_is_enough_with_a_name_or_a_personal_question(start, question):
    rig = start(**ROUTE)
    client(rig, "old").send([*turns(200, words=4), user(FACT)])
    assert FACT in prompt_for(rig, "new", question)


def test_a_later_turn_elsewhere_is_found_on_every_replica(start, store_url):
    first, second = (start({"store": store_url}, **ROUTE) for _ in range(2))
    old = client(first, "old")
    old.say("Good morning.")
    asking = client(second, "new")
    asking.say("Where is my kayak?")
    old.say(FACT)
    asking.say(QUESTION)
    assert FACT in second.provider.last.text


def test_the_prefix_changes_only_where_passages_are_withdrawn(start, provider):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)
    run = [user("Hello."), assistant("Hello."), user(QUESTION)]
    asking = client(rig, "new")
    asking.send(run)
    before = provider.last.body["messages"]
    client(rig, "newer").say("My dog has a brother, called Crumb.")
    rig.restart()
    asking = client(rig, "new")
    asking.send([*run, call("c1"), result("c1", "ok")])
    assert provider.last.body["messages"][:3] == before and FACT in before[2]["content"]
    asking.send([*run, assistant("Biscuit."), user("Thanks!")])
    assert provider.last.body["messages"] == [*run, assistant("Biscuit."), user("Thanks!")]


def delete(rig, **_):
    rig.http.delete("/context/conversations/old").raise_for_status()


def edit(rig, **options):
    client(rig, "old", history="full", **options).send([user("I have no pets.")])


def edit_the_first_message(rig):
    """It may be a side request, so it does not become the newest branch."""
    asking = client(rig, None)
    asking.headers["x-openwebui-chat-id"] = "old"
    asking.send([user("I have no pets.")])


def go_on_where_there_is_no_memory(rig):
    client(rig, "old", model="private").send([user(FACT), assistant("Understood."), user("Hello.")])


@pytest.mark.parametrize("change", [delete, edit, edit_the_first_message, go_on_where_there_is_no_memory])
def test_passages_leave_a_running_conversation_with_their_source(start, provider, change):
    rig, other_replica = start(routes=OTHERS, **ROUTE), start(routes=OTHERS, **ROUTE)
    client(rig, "old").say(FACT)
    client(rig, "kept").say("My dog sleeps in the laundry.")
    assert FACT in prompt_for(rig, "new")
    change(other_replica)
    client(rig, "new").send([user(QUESTION), call("c1"), result("c1", "ok")])
    assert "Biscuit" not in provider.last.text and "laundry" in provider.last.text
    assert "Biscuit" not in prompt_for(rig, "newest")


def test_a_group_chat_and_a_route_with_no_memory_neither_get_passages_nor_give_any(start, provider):
    rig = start(routes=OTHERS, **ROUTE)
    client(rig, "old").say(FACT)
    for model in ("group", "private"):
        client(rig, model, model=model).say(f"My other dog is called Rex. {QUESTION}")
        assert "Biscuit" not in provider.last.text
    prompt = prompt_for(rig, "new")
    assert FACT in prompt and "Rex" not in prompt


def test_a_lone_message_takes_a_chat_out_of_memory_until_it_is_resent_unless_it_is_about_the_chat(start, provider):
    rig = start(**ROUTE)
    chat = client(rig, None)
    chat.headers["session-id"] = "old"
    chat.say(FACT)
    for about in (f"Name this chat.\nUser: {FACT}", "### Task:\nGenerate tags.\n<chat_history>\n...\n</chat_history>"):
        chat.send([user(about)])
        assert FACT in prompt_for(rig, about[:3])
    chat.send([user("Something else.")])
    assert "Biscuit" not in prompt_for(rig, "meanwhile")
    chat.say("Thanks.")
    assert FACT in prompt_for(rig, "afterwards")


def test_a_title_request_feeds_no_memory(start, provider):
    rig = start(**ROUTE)
    client(rig, None).send([user(f"### Task:\nGenerate a title.\n<chat_history>\nUSER: {FACT}\n</chat_history>")])
    assert "Biscuit" not in prompt_for(rig, "new")


def test_they_are_never_summarised_and_share_the_room_with_what_is_folded(start, provider):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)
    asking = client(rig, "new")
    asking.say("The dog trainer is called Imre.")
    for number in range(24):
        asking.say(f"{prose(number, 60)}. {QUESTION}" if number < 23 else QUESTION)
    rig.settle()
    assert MARKER in provider.last.text and FACT in provider.last.text and "USER\nThe dog trainer" in provider.last.text
    assert provider.summaries and not any("Biscuit" in seen.text for seen in provider.summaries)
    assert not any(seen.refused for seen in provider.seen)


@pytest.mark.parametrize(("ending", "least"), [("", 0.9), ("<<<", 0.5)])  # a long fence is counted at its worst
def test_what_is_counted_is_no_less_than_what_is_sent(start, provider, monkeypatch, ending, least):
    rig, now, chance = start(**ROUTE), time.time(), random.Random(3)
    for number in range(30):
        then = now - chance.choice([0, 40, 200, 600]) * 86400
        monkeypatch.setattr(time, "time", lambda then=then: then)
        client(rig, f"old-{number}").say(f"The dog {prose(number, 6)} {ending * (number == 7)}")
    monkeypatch.undo()
    response = client(rig, "new").say(QUESTION)
    assert provider.last.text.count("Another conversation") > 10 and "40 days ago" in provider.last.text
    assert time.strftime("%B %Y\n", time.gmtime(now - 600 * 86400)) in provider.last.text
    assert least < provider.last.tokens / int(response.headers["x-context-forwarded-tokens"]) <= 1


def test_a_day_that_is_named_is_found(start, monkeypatch):
    rig, now = start(**ROUTE), time.time()
    for days_ago, text in ((9, "Kayaks tip over."), (1, "Quinces ripen late.")):
        monkeypatch.setattr(time, "time", lambda then=now - days_ago * 86400: then)
        client(rig, f"old-{days_ago}").say(text)
    monkeypatch.undo()
    text = prompt_for(rig, "new", "What did we discuss yesterday?")
    assert "yesterday\n<<< USER\nQuinces" in text and "Kayaks" not in text


def test_an_opening_that_every_conversation_has_is_not_quoted_into_one(start, provider):
    rig = start(**ROUTE)
    examples = [user("What is my dog called? Example."), assistant("I cannot know your dog.")]
    for number in range(3):
        client(rig, f"old-{number}").send([*examples, user(f"{FACT} ({number})")])
    client(rig, "new").send([*examples, user(QUESTION)])
    assert provider.last.text.count("Example.") == 1 and provider.last.text.count(FACT) == 3
    assert prompt_for(rig, "bare").count("Example.") == 1


def test_an_opening_is_still_found_when_its_first_holder_is_edited(start):
    rig = start(**ROUTE)
    for name in ("old", "twin"):
        client(rig, name).say(FACT)
        prompt_for(rig, f"after-{name}")
    edit(rig)
    assert FACT in prompt_for(rig, "new")


def test_the_bound_keeps_the_latest_conversations(start, monkeypatch):
    monkeypatch.setattr(cache, "BOUND", cache.BOUND._replace(conversations=4))
    rig = start(**ROUTE)
    for number in range(12):
        client(rig, f"old-{number}").say(f"My dog learned trick-{number}.")
    warm = re.findall(r"trick-(\d+)", prompt_for(rig, "warm"))
    assert {"8", "9", "10", "11"} <= set(warm) <= {"7", "8", "9", "10", "11"}
    rig.restart()
    assert re.findall(r"trick-(\d+)", prompt_for(rig, "cold")) == ["9", "10", "11"]


def test_pictures_are_not_held(start):
    rig = start(**ROUTE)
    picture = "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(500_000)).decode()
    parts = [{"type": "text", "text": FACT}, {"type": "image_url", "image_url": {"url": picture}}]
    client(rig, "old").send([user(parts)])
    assert FACT in prompt_for(rig, "new")
    memory = rig.run(rig.engine.memories.open(cache.Owner(rig.conversations()[0]["tenant"], "ann"), but=0))
    assert 0 < memory.size.text_bytes < 2000


def test_a_request_goes_on_if_the_memory_cannot_be_read(start, monkeypatch):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)

    async def fail(*_):
        raise StoreError("down")

    monkeypatch.setattr(cache.recall, "checksum", fail)
    assert prompt_for(rig, "new") == QUESTION
    assert rig.metric('troubles_total{kind="store_failure"') == 1


def test_notes_on_a_short_conversation_find_it(start, provider):
    rig = start(routes=SMALL, recall={"scope": "user", "notes_route": "small"})
    provider.write_notes = lambda seen: Say("1: The user keeps bees (hobby)" if "beehive" in seen.text else "none")
    client(rig, "old").say("I got a first beehive.")
    rig.settle()
    text = prompt_for(rig, "new", "Which hobby?")
    assert "I got a first beehive." in text and "keeps bees" not in text
    rig.settle()
    assert len(provider.notes) == 2  # one for each turn


def test_conversations_that_lack_notes_and_vectors_catch_up(start, provider):
    client(start(), "old").send([*turns(20, words=4), user("I got a first beehive."), assistant("A schooner, too.")])
    provider.write_notes = lambda seen: Say(
        "\n".join(f"{n}: The user keeps bees (hobby)" for n, text in seen.entries.items() if "beehive" in text)
    )
    provider.embed = lambda texts: [[1, 0] if re.search("schooner|boat", text) else [0, 1] for text in texts]
    rig = start(routes=SMALL, recall={"scope": "user", "notes_route": "small", "embedding_route": "small"})
    prompt_for(rig, "first", "Hello there, stranger.")
    rig.settle()
    assert "beehive" in prompt_for(rig, "second", "Which hobby?")
    assert "schooner" in prompt_for(rig, "third", "Any boat?")


def test_query_words_find_it(start, provider):
    rig = start(routes=SMALL, recall={"scope": "user", "query_route": "small"})
    provider.write_query_words = lambda _: Say("beehive, garden")
    client(rig, "old").say("I got a first beehive.")
    assert not provider.queries
    assert "beehive" in prompt_for(rig, "new", "Which hobby?")


def test_the_inspector_shows_what_was_sent_until_its_source_is_deleted(start, provider):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)
    sent = prompt_for(rig, "new")

    def row():
        return rig.http.get("/context/conversations/new/requests/1").raise_for_status().json()["data"][0]

    edit(rig)
    assert row()["recalled_text"] + QUESTION == sent
    assert row()["remembered_from"] == [{"conversation": "old", "passages": 2}]
    delete(rig)
    assert (row()["recalled_text"], row()["remembered_from"]) == ("", [{"conversation": None, "passages": 2}])


@pytest.mark.parametrize("protocol", PATHS)
def test_a_preview_shows_the_same_passages(start, protocol):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)
    request = client(rig, "new", protocol=protocol).request([user(QUESTION)])
    preview = rig.http.request(**{**request, "url": "/context/preview", "params": {"protocol": protocol}})
    assert FACT in preview.raise_for_status().text
