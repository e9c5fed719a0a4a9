"""A user's statements in their other conversations, spaces, and forgetting."""

import itertools
import json
import time

import pytest

from context_proxy import Engine
from context_proxy.cli.main import main
from testbed.replies import Say
from tests.support.clients import assistant, system, turns, user
from tests.support.rig import run_on_loop, settings_for

PEANUTS, PROFILE = "I am badly allergic to peanuts.", "/context/users/ann/profile"
ROUTE = {"recall": {"scope": "user"}, "context_window": 6000}


class People:
    """Their requests go to two replicas in turn."""

    def __init__(self, start, provider, store_url):
        self.provider, provider.window, self.idle = provider, None, 0
        self.replicas = [start({"store": store_url}, clock=lambda: time.time() + self.idle, **ROUTE) for _ in range(2)]
        self._turns = itertools.count()

    @property
    def http(self):
        return self.replicas[next(self._turns) % 2].http

    def say(self, *messages, chat=None, name="ann", space=None, protocol="chat"):
        number = next(self._turns)
        client = self.replicas[number % 2].client(chat or f"chat{number}", protocol)
        client.headers |= {"x-user-id": name} | ({"x-context-space": space} if space else {})
        client.send([user(one) if isinstance(one, str) else one for one in messages])
        return self.provider.last.text

    def rows(self, **query):
        return self.http.get(PROFILE, params=query).raise_for_status().json()["data"]

    def texts(self, **query):
        return [row["text"] for row in self.rows(**query)]


@pytest.fixture
def people(start, provider, store_url):
    return People(start, provider, store_url)


def test_it_holds_what_lasts_dated_and_in_order_and_only_for_that_user(people, provider):
    people.say(f"My biopsy is on Friday. {PEANUTS} For this chat, always answer in verse.", chat="first")
    people.say("I live in Porto.", protocol="messages")
    people.say("Big news: I moved to Lisbon!", protocol="responses")
    prompt = people.say("Give me a recipe for satay.")
    today = time.strftime("%Y-%m-%d", time.gmtime())
    assert f"- ({today}) {PEANUTS}\n- ({today}) I live in Porto.\n- ({today}) Big news: I moved to Lisbon!\n" in prompt
    assert [line.role for line in provider.last.lines] == ["user"]
    assert "biopsy" not in prompt and "verse" not in prompt
    assert people.rows()[0] | {"id": ""} == {"id": "", "text": PEANUTS, "date": today, "conversation": "first"}
    assert people.say("Give me a recipe for satay.", name="bob") == "Give me a recipe for satay."


def test_a_conversation_keeps_its_profile_until_its_cache_is_lost_anyway(people):
    people.say(PEANUTS)
    history = ["Hello.", assistant("Understood."), "Go on."]
    first = people.say(history[0], chat="long")
    people.say("I hate olives.")
    assert people.say(*history, chat="long").startswith(first)
    history += [assistant("Understood."), *turns(80), "And?"]
    assert ") I hate olives." in people.say(*history, chat="long")
    people.say("I hate capers.")
    history += [assistant("Understood."), "More."]
    assert ") I hate capers." not in people.say(*history, chat="long")
    people.idle = 700
    assert ") I hate capers." in people.say(*history, assistant("Understood."), "Back.", chat="long")


@pytest.mark.parametrize("how", ["delete", "edit", "withdraw", "forget"])
def test_a_statement_goes_at_once_from_a_running_conversation_too(people, provider, how):
    provider.answer = lambda _: Say("No peanuts, then.")
    people.say("Hello.", assistant("Hi."), PEANUTS, chat="source")
    provider.answer = lambda _: Say("Understood.")
    assert PEANUTS in people.say("Am I allergic to peanuts?", chat="running")
    if how == "delete":
        people.http.delete("/context/conversations/source").raise_for_status()
    elif how == "edit":
        people.say("Hello.", assistant("Hi."), "Nothing.", chat="source")
    elif how == "withdraw":
        people.http.delete(f"{PROFILE}/{people.rows()[0]['id']}").raise_for_status()
    else:
        people.say("Please forget what I said about being badly allergic.", chat="asking")
        people.http.delete("/context/conversations/asking").raise_for_status()
    for prompt in (
        people.say("Am I allergic to peanuts?", assistant("Understood."), "Peanuts?", chat="running"),
        people.say("Did I mention peanuts?"),
    ):
        assert "badly" not in prompt and "No peanuts" not in prompt
    assert people.texts() == []


def test_forgetting_covers_passages_and_the_request_and_can_be_undone(people, provider):
    people.say("My sister Carla has lupus.", chat="told")
    people.say("My brother plays the oboe.")
    assert "lupus" not in people.say("Please forget what I said about my sister's illness.")
    prompt = people.say("What did I say about my sister and my brother?")
    assert "oboe" in prompt and "lupus" not in prompt and "illness" not in prompt
    assert "lupus" in people.http.get("/context/conversations/told/export").text
    (row,) = [row for row in people.rows(withdrawn="true") if "lupus" in row["text"]]
    people.http.put(f"{PROFILE}/{row['id']}").raise_for_status()
    assert "lupus" in people.say("What did I say about my sister Carla?")


def test_a_withdrawal_outlasts_an_edit_of_an_earlier_message(people):
    rest = [assistant("Hi."), PEANUTS, assistant("Understood."), "Thanks."]
    people.say("Hello.", *rest, chat="source")
    people.http.delete(f"{PROFILE}/{people.rows()[0]['id']}").raise_for_status()
    people.say("Good day.", *rest, chat="source")
    assert people.texts() == []
    people.say(PEANUTS)
    assert people.texts() == [PEANUTS]


def test_forget_that_means_the_message_before(people):
    history = ["I hate olives.", assistant("Understood."), PEANUTS, assistant("Understood."), "Please forget that."]
    for end in 1, 3, 5:
        people.say(*history[:end], chat="one")
    assert people.texts() == ["I hate olives."]


def test_a_request_to_forget_is_not_carried_out_again_after_an_edit_before_it(people):
    rest = [assistant("Hi."), "Forget everything you know about me."]
    people.say("Hello.", *rest, chat="asking")
    people.say(PEANUTS)
    people.say("Good day.", *rest, assistant("Understood."), "Thanks.", chat="asking")
    assert people.texts() == [PEANUTS]


def test_a_statement_is_added_once_and_bad_input_is_named(people):
    for _ in range(2):
        added = people.http.post(PROFILE, json={"text": "Metric units,\nplease."}).raise_for_status().json()
    assert people.rows() == [added]
    assert ") Metric units, please.\n" in people.say("How tall is Everest?")
    for body in {}, {"text": " "}, {"text": 5}, {"text": "x" * 601}:
        assert "'text' must be" in people.http.post(PROFILE, json=body).json()["error"]["message"]
    assert [people.http.request(method, f"{PROFILE}/0").status_code for method in ("DELETE", "PUT")] == [404, 404]
    assert "Metric units" in people.http.get("/context/users/ann/export").text
    people.http.delete("/context/users/ann").raise_for_status()
    assert people.rows() == []


def test_spaces_are_apart_and_a_conversation_stays_in_its_own(people):
    people.say(f"{PEANUTS} The port is 6543.", chat="shop", space="shop")
    people.say(f"{PEANUTS} The port is 6543.", assistant("Understood."), "Thanks.", chat="shop")
    for space, is_known in (None, False), ("blog", False), ("shop", True):
        prompt = people.say("Which port did I mention?", space=space)
        assert ("6543" in prompt, "peanuts" in prompt) == (is_known, is_known)
    assert (people.texts(), people.texts(space="shop")) == ([], [PEANUTS])


def test_what_was_said_under_another_system_prompt_is_labelled_and_role_play_is_no_statement(people):
    people.say(system("You are a cook. It is Monday 3 May 2026, 9:14 am."), f"{PEANUTS} My oven is a Rangemaster.")
    people.say(system("You are Mira, in a role play."), "My name is Captain Flint.")
    people.say("Let's pretend that we are spies.", assistant("Understood."), "I live in Vienna.")
    assert people.texts() == [PEANUTS]
    question = "Which oven did I say I have?"
    same = people.say(system("You are a cook. It is Friday 12 September 2026, 10:02 pm."), question, chat="same")
    assert "Rangemaster" in same and "different assistant" not in same
    people.http.delete("/context/conversations/same")
    other = people.say(system("You are a tax adviser."), question)
    assert f"said to a different assistant) {PEANUTS}" in other and "USER, said to a different assistant\n" in other


def test_the_inspector_shows_it_and_keeps_no_copy(people, provider):
    people.say(PEANUTS, chat="source")
    people.say("Hello.", chat="later")
    address = "/context/conversations/later/requests/1/prompt"
    assert json.dumps(provider.last.text.removesuffix("Hello."))[1:-1] in json.dumps(people.http.get(address).json())
    people.http.delete("/context/conversations/source")
    assert "peanuts" not in people.http.get(address).text


def test_an_export_and_a_copy_keep_spaces_and_withdrawals(start, provider, tmp_path, monkeypatch):
    source = f"sqlite:///{tmp_path / 'source.db'}"
    people = People(start, provider, source)
    people.say(f"{PEANUTS} I hate olives.", space="home")
    people.http.delete(f"{PROFILE}/{people.rows(space='home')[0]['id']}?space=home").raise_for_status()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ann.json").write_text(people.http.get("/context/users/ann/export").text)
    main(["conversations", "import", "ann.json"])
    main(["copy-store", source, "sqlite:///copy.db"])
    for name in "context-proxy.db", "copy.db":
        assert People(start, provider, f"sqlite:///{tmp_path / name}").texts(space="home") == ["I hate olives."]


def test_it_works_in_the_library_and_can_be_turned_off(provider, tmp_path):
    async def second_prompt(name, space="home", **recall):
        settings = settings_for(provider, f"sqlite:///{tmp_path / name}", recall={"scope": "user", **recall})
        async with Engine.open(settings) as engine:
            for text, own in (PEANUTS, "home"), ("A recipe for satay?", space):
                async with engine.turn({"model": "chat", "messages": [user(text)]}, user="ann", space=own) as turn:
                    await turn.commit({"choices": [{"message": assistant("Yes."), "finish_reason": "stop"}]})
        return json.dumps(turn.request)

    assert PEANUTS in run_on_loop(second_prompt("a.db"))
    assert PEANUTS not in run_on_loop(second_prompt("b.db", space="work"))
    assert PEANUTS not in run_on_loop(second_prompt("c.db", profile_tokens=0))
