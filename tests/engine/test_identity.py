"""Which conversation a request belongs to: by its content if it has no ID, and by its ID for each user."""

import asyncio
import json
import logging
import re

import pytest

from context_proxy import Engine
from context_proxy.cli.main import main
from testbed import replies
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, body_for, call, prose, result, system, turns, user
from tests.support.database import rows_of
from tests.support.rig import settings_for

LONG = prose(1)
SECRET = "My PIN is 7431."
LONG_CHAT = [user(SECRET), assistant("Noted."), *turns(30), user("Go on.")]
GROUP = {"name": "group", "model": "openai/mock", "context_window": 2000, "shared_conversations": True}


def name_of(rig, provider, messages, reply="Understood.", protocol="chat", key=None):
    provider.answer = lambda _: Say(reply)
    return rig.client(None, protocol, key=key).send(messages).headers["x-conversation-id"]


def with_documents(chat):
    return [*chat[:-1], user(f"Context: {prose(len(chat) + 100)}\n\n{chat[-1]['content']}")]


def with_a_reminder(chat):
    return [*chat, user("<reminder>Be brief.</reminder>")]


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("change", [with_documents, with_a_reminder])
def test_a_client_that_does_not_resend_the_end_of_its_request_has_one_conversation(start, provider, protocol, change):
    rig, chat, names = start(), turns(4), set()
    chat[3] = assistant("Yes.")  # too short to go by, so the reply before it decides
    for end in range(1, len(chat), 2):
        names.add(name_of(rig, provider, change(chat[:end]), chat[end]["content"], protocol))
        rig.restart()
    assert len(names) == 1
    exported = rig.http.get(f"/context/conversations/{names.pop()}/export").text
    assert all(message["content"] in exported for message in chat)
    assert exported.count("Context:") + exported.count("<reminder>") == 1


def test_a_relayed_reply_is_looked_up_on_either_store(start, provider, store_url):
    rig = start({"store": store_url})
    first = name_of(rig, provider, [user("One, with documents.")], LONG)
    assert name_of(rig, provider, [user("One."), assistant(LONG), user("Two.")]) == first


@pytest.mark.parametrize("why", ["short", "said twice", "another tenant", "only sent", "an example"])
def test_a_reply_that_may_be_someone_elses_joins_nothing(start, provider, why):
    rig, reply = start(), "Hello! How can I help you today?" if why == "short" else LONG
    example = [user("Example."), assistant(LONG)] if why in ("only sent", "an example") else []
    names = [name_of(rig, provider, [*example, user("I am Ann.")], "Hello." if why == "only sent" else reply)]
    if why == "said twice":
        names.append(name_of(rig, provider, [user("I am Cy.")], reply))
    key = "bobs-key" if why == "another tenant" else None
    assert name_of(rig, provider, [user("Example."), assistant(reply), user("I am Bob.")], key=key) not in names


def test_a_relayed_reply_joins_only_its_own_users_requests(provider, tmp_path):
    async def names():
        async with Engine.open(settings_for(provider, f"sqlite:///{tmp_path}/store.db")) as engine:
            async with engine.turn({"model": "chat", "messages": [user("One, with documents.")]}, user="ann") as turn:
                await turn.commit(replies.whole("chat", Say(LONG), 0))
            found = [turn.conversation]
            for who in ("ann", "bob"):
                body = {"model": "chat", "messages": [user("One."), assistant(LONG), user("Two.")]}
                async with engine.turn(body, user=who) as turn:
                    found.append(turn.conversation)
            return found

    first, anns, bobs = asyncio.run(names())
    assert first == anns != bobs


def test_a_reply_that_is_in_another_place_joins_nothing(start, provider):
    rig = start()
    ann = name_of(rig, provider, [user("My PIN is 7431."), assistant("Noted."), user("When are you open?")], LONG)
    assert name_of(rig, provider, [user("When are you open?"), assistant(LONG), user("And my PIN?")]) != ann


@pytest.mark.parametrize("history", [None, "window"])
def test_a_window_is_restored_only_if_asked_for_and_found_by_two_replies(start, provider, history):
    rig, chat = start(), [user("My PIN is 7431."), assistant("Noted."), user("Ready?"), assistant("Yes.")]
    names = {name_of(rig, provider, chat[:end], chat[end]["content"]) for end in (1, 3)}
    client = rig.client(None, history=history)
    assert client.send([*chat[2:], user("Go.")]).headers["x-conversation-id"] not in names
    assert "7431" not in provider.last.text
    response = client.send([*chat[1:], user("Go on.")])
    assert {response.headers["x-conversation-id"]} == names
    assert (response.headers["x-context-restored"], "7431" in provider.last.text) == (
        ("1", True) if history else ("0", False)
    )


def test_a_regeneration_after_short_replies_stays_in_its_conversation(start, provider):
    rig, chat = start(), [user("My PIN is 7431."), assistant("Noted."), user("Yes or no?")]
    names = {name_of(rig, provider, chat[:end], reply) for end, reply in ((1, "Noted."), (3, "Yes."), (3, "No."))}
    assert len(names) == len(rig.conversations()) == 1


def test_a_chat_that_is_played_twice_is_kept_apart_and_summarised_once(start, provider):
    rig, chat, names = start(), turns(24), []
    for _ in range(2):
        provider.seen.clear()
        names.append(set())
        for end in range(1, len(chat), 2):
            names[-1].add(name_of(rig, provider, chat[:end], chat[end]["content"]))
            rig.settle()
    assert len(names[0]) == 1 and names[0].isdisjoint(names[1])
    assert "#u0-" in provider.last.text and not any("#u0- " + prose(0) in seen.text for seen in provider.summaries)


def test_people_who_share_a_long_opening_each_get_their_own_conversation(start, provider):
    rig = start()
    for who in ("first", "second", "third"):
        client = rig.client(None)
        client.messages = turns(30)
        for number in range(2):
            reply = f"Answer {number} for the {who}."
            provider.answer = lambda _, reply=reply: Say(reply)
            name = client.say(f"Question {number} of the {who}.", reply).headers["x-conversation-id"]
            rig.settle()
        assert rig.export(name) == client.messages
    assert [row["requests"] for row in rig.conversations()] == [2, 2, 2]


def test_a_chosen_id_that_starts_like_a_generated_one_is_not_found_by_content(start):
    rig = start()
    rig.client("auto-repair-7").say("Hi.")
    other = rig.client(None).send([user("Hi."), assistant("Understood."), user("I am somebody else.")])
    assert other.headers["x-conversation-id"] != "auto-repair-7"


def test_the_same_words_of_two_users_are_two_conversations(start):
    rig = start()
    first = rig.client(None, user="ann").say("Hi.").headers["x-conversation-id"]
    history = [user("Hi."), assistant("Understood."), user("Go on.")]
    assert rig.client(None, user="bob").send(history).headers["x-conversation-id"] != first
    assert rig.client(None, user="ann").send(history).headers["x-conversation-id"] == first


def test_an_id_is_found_by_content_only_if_the_proxy_made_it(start, store_url):
    rig, chosen = start({"store": store_url}), "auto-" + "0a" * 10
    rig.client(chosen).say("Hi.")
    other = rig.client(None).send([user("Hi."), assistant("Understood."), user("I am somebody else.")])
    assert other.headers["x-conversation-id"] != chosen

    client = rig.client(None)
    made = client.headers["x-conversation-id"] = client.say("Hello.").headers["x-conversation-id"]
    client.say("With the ID that I was given.")
    del client.headers["x-conversation-id"]
    assert client.say("And without it.").headers["x-conversation-id"] == made


def test_the_retry_of_a_failed_first_request_gets_its_summaries_and_not_its_conversation(start, provider, store_url):
    one, two = start({"store": store_url}), start({"store": store_url})
    history = [*turns(30), user("Go on.")]
    provider.answer = lambda _: error(500, "Down.")
    failed = one.client(None, user="ann").post(history).headers["x-conversation-id"]
    one.settle()
    provider.answer = lambda _: Say("Understood.")

    def is_summarised(messages, **caller):
        provider.seen.clear()
        response = two.client(None, **caller).send(messages)
        assert (response.headers["x-context-action"], "#u0-" in provider.last.text) == ("compressed", True)
        assert response.headers["x-conversation-id"] != failed
        two.settle()
        return any("#u0-" in seen.text for seen in provider.summaries)

    assert not is_summarised(history, user="ann")
    assert is_summarised(history, user="bob")
    assert is_summarised(history, user="ann", key="another tenant")
    # Of one that shares only the opening, no summary of the rest is copied.
    assert not is_summarised([*history[:40], *turns(15, first=100), user("Go on.")], user="ann")
    export = two.http.get(f"/context/conversations/{two.conversations()[0]['id']}/export?branches=all")
    assert not re.search(r"#[ua]2\d-", export.text)


THINKING = "<think>The person seems to be called Ann.</think>\n"
REMINDER = "<system-reminder>Be brief.</system-reminder>"


def _replies(change):
    return lambda chat: [change(one) if one["role"] == "assistant" else one for one in chat]


# What the model says before each reply, and the request that the client makes of its chat.
RESENDINGS = {
    "no thinking": (THINKING, list),
    "no thinking, opened by the template": ("Let me see.</think>", list),
    "a speaker": ("", _replies(lambda one: assistant(f"Dr. Lee: {one['content']}"))),
    "a speaker for the thinking": (THINKING, _replies(lambda one: assistant(f"**Bot:** {one['content']}"))),
    "a name field": ("", _replies(lambda one: {**one, "name": "Lee"})),
    "a reminder": ("", lambda chat: [*chat, user(REMINDER)]),
    "a system reminder": (THINKING, lambda chat: [*chat, system("Be brief.")]),
    "a reminder before the question": ("", lambda chat: [*chat[:-1], user(REMINDER), chat[-1]]),
    "a reminder in the question": ("", lambda chat: [*chat[:-1], user(f"{chat[-1]['content']}\n\n{REMINDER}")]),
}


@pytest.mark.parametrize("protocol", PATHS)
def test_a_turn_that_is_resent_in_another_spelling_stays_in_its_conversation_and_branch(start, provider, protocol):
    rig = start()
    for number, (why, (thinking, change)) in enumerate(RESENDINGS.items()):
        chat, names = turns(4, first=10 * number, words=25), set()
        chat[1] = chat[3] = assistant("Yes.")
        for end in range(1, len(chat), 2):
            names.add(name_of(rig, provider, change(chat[:end]), thinking + chat[end]["content"], protocol))
            assert "called Ann" not in provider.last.text
        assert len(names) == 1, why
        branches = rig.http.get(f"/context/conversations/{names.pop()}/branches").json()["data"]
        assert [branch["requests"] for branch in branches] == [[1, 2, 3, 4]], why


@pytest.mark.parametrize("why", ["no thinking", "a speaker"])
def test_such_a_client_pays_for_summaries_as_a_steady_one_does(start, provider, why):
    rig, spent = start(), []
    for first, (thinking, change) in ((0, ("", list)), (100, RESENDINGS[why])):
        provider.seen.clear()
        chat = turns(30, first)
        for end in range(1, len(chat), 2):
            name_of(rig, provider, change(chat[:end]), thinking + chat[end]["content"])
            rig.settle()
        spent.append(sum(seen.tokens for seen in provider.summaries))
    assert 0 < spent[1] < 1.3 * spent[0]
    assert not any("called Ann" in seen.text for seen in provider.seen)


def test_another_spelling_joins_no_stranger(start, provider):
    rig = start()
    ann = name_of(rig, provider, [user("I am Ann.")], f"Dear Ann: {LONG}")
    assert name_of(rig, provider, [user("I am Bob."), assistant(f"Dear Bob: {LONG}"), user("Go on.")]) != ann

    names = [name_of(rig, provider, [user("hi")], reply) for reply in (f"{THINKING}Hello.", "Bot: Hello.")]
    assert name_of(rig, provider, [user("hi"), assistant("Bot: Hello."), user("Go on.")]) not in names

    names = [name_of(rig, provider, [user("Ready?"), user(f"<about>{who}</about>")], "Yes.") for who in "AB"]
    assert name_of(rig, provider, [user("Ready?"), assistant("Yes."), user("Go on.")]) not in names
    assert (
        name_of(rig, provider, [user("Ready?"), user("<about>B</about>"), assistant("Yes."), user("On.")]) == names[1]
    )


def test_an_edited_question_with_the_same_reply_is_still_a_branch(start):
    rig = start()
    for chat in ([user("One.")], [user("Two.")], [user("Two."), assistant("Understood."), user("Three.")]):
        rig.client().send([*turns(1), *chat])
    assert len(rig.http.get("/context/conversations/talk/branches").json()["data"]) == 2


@pytest.mark.parametrize("protocol", PATHS)
def test_an_agent_with_a_reminder_after_its_latest_result_has_one_conversation(start, provider, protocol):
    rig, run, names = start(), [user("Go.")], set()
    for number in range(4):
        provider.answer = lambda _, number=number: Say("", [(f"c{number}", "look", {"at": "it"})])
        body = body_for(protocol, run)
        if protocol == "messages" and number:
            body["messages"][-1]["content"].append({"type": "text", "text": REMINDER})
        elif number:
            body = body_for(protocol, [*run[:-1], result(f"c{number - 1}", f"Fine.\n\n{REMINDER}")])
        names.add(rig.http.post(PATHS[protocol], json={"model": "chat", **body}).headers["x-conversation-id"])
        run += [call(f"c{number}"), result(f"c{number}", "Fine.")]
    assert len(names) == 1
    assert len(rig.http.get(f"/context/conversations/{names.pop()}/branches").json()["data"]) == 1


def client_of(rig, who, name="1", protocol="chat", **options):
    client = rig.client(name, protocol, **options)
    client.headers |= {"x-user-id": who} if who else {}
    return client


def test_each_user_has_their_own_conversation_under_one_id(start, provider, store_url):
    rig, people = start({"store": store_url}), ("ann", "bob", "")
    for text in ("I am {}.", "Go on."):
        for who in people:
            client_of(rig, who).send([user(text.format(who))])
            assert {line.text for line in provider.last.lines} <= {f"I am {who}.", "Understood.", "Go on."}
    path = "/context/conversations/1"
    for method in ("GET", "DELETE"):
        assert rig.http.request(method, path).json()["error"]["code"] == "ambiguous_conversation"
    for who in people:
        export = rig.http.get(f"{path}/export", params={"user": who}).json()["messages"]
        assert export == [user(f"I am {who}."), assistant("Understood."), user("Go on."), assistant("Understood.")]
    assert rig.http.delete(path, params={"user": "cy"}).status_code == 404
    rig.http.delete(path, params={"user": ""}).raise_for_status()
    rig.http.delete(path, headers={"x-user-id": "bob"}).raise_for_status()
    assert rig.http.delete(path, headers={"x-user-id": "bob"}).status_code == 404
    assert rig.http.get(path).json()["user"] == "ann"


def test_a_group_chat_is_one_history_beside_its_members_own(start, provider, store_url):
    rig = start({"store": store_url}, routes=[GROUP])
    client_of(rig, "ann").send([user(SECRET)])
    for who in ("ann", "bob"):
        response = client_of(rig, who, model="group").send([user(f"I am {who}.")])
    assert [line.text for line in provider.last.lines] == ["I am ann.", "Understood.", "I am bob."]
    assert response.headers["x-context-restored"] == "2"
    shown = [
        rig.http.get(f"/context/conversations/1?{query}").json() for query in ("user=ann", "shared=true", "user=bob")
    ]
    assert [(one["messages"], one["shared"]) for one in shown] == [(2, False), (4, True), (4, True)]


@pytest.mark.parametrize("first", ["ann", "bob"])
def test_a_failed_request_does_not_make_a_member_of_a_group(start, provider, store_url, first):
    rig = start({"store": store_url}, routes=[GROUP])
    for who in sorted(("ann", "bob"), key=first.__ne__):
        provider.answer = lambda _, who=who: Say("Understood.") if who == "ann" else error(500, "Down.")
        client_of(rig, who, model="group").post(LONG_CHAT if who == "bob" else [user("Keep this.")])
        rig.settle()
    assert any("7431" in seen.text for seen in provider.summaries)
    erased = rig.http.delete("/context/users/bob").json()
    assert (erased["deleted"], erased["conversations"], "Nothing was stored" in erased["message"]) == (False, 0, True)
    assert rig.export("1")[0] == user("Keep this.")
    assert rows_of(store_url, "SELECT count(*) FROM cp_summaries") == [(0,)]


def test_a_new_members_summaries_are_kept_once_they_are_answered(start, provider):
    rig = start(routes=[GROUP])
    client_of(rig, "ann", model="group").send(LONG_CHAT)
    rig.settle()
    rig.restart()
    provider.seen.clear()
    response = client_of(rig, "bob", model="group").send([*LONG_CHAT, assistant("Understood."), user("Me too.")])
    assert response.headers["x-context-action"] == "compressed"
    assert not any(SECRET in seen.text for seen in provider.summaries)
    assert (
        rig.conversations()[0]["summariser_input_tokens"]
        <= rig.http.get("/context/usage").json()["total"]["summariser_input_tokens"]
        > 0
    )


def test_an_id_that_the_proxy_made_is_refused_to_another_user(start, provider, store_url):
    rig = start({"store": store_url})
    response = client_of(rig, "ann", None, "responses").send([user(SECRET)])
    made, stored = response.headers["x-conversation-id"], response.json()
    managed = rig.http.post("/v1/conversations", json={"items": [user(SECRET)]}, headers={"x-user-id": "ann"}).json()[
        "id"
    ]
    item = {"type": "item_reference", "id": stored["output"][0]["id"]}

    def statuses(who):
        def post(**body):
            return rig.http.post(PATHS["responses"], json={"model": "chat", "input": "Hi.", **body}, headers=headers)

        headers = {"x-user-id": who}
        answers = [
            client_of(rig, who, made, "responses").post([user("Hi.")]),
            *(post(conversation=managed), post(previous_response_id=stored["id"]), post(input=[item, user("Hi.")])),
            *(
                rig.http.get(f"/v1/{path}", headers=headers)
                for path in (f"responses/{stored['id']}", f"conversations/{managed}/items")
            ),
        ]
        return [answer.status_code for answer in answers]

    provider.seen.clear()
    assert (statuses("bob"), provider.seen) == ([403, 403, 400, 400, 404, 404], [])
    assert statuses("ann") == [200] * 6
    assert rig.http.delete("/context/users/bob").json()["conversations"] == 0


def test_one_that_has_no_user_goes_to_the_first_who_is_answered_in_it(start, provider):
    rig = start()
    made = rig.client(None).say("Hi.").headers["x-conversation-id"]
    provider.answer = lambda _: error(500, "Down.")
    assert client_of(rig, "bob", made).post([user("Mine.")]).status_code == 500
    provider.answer = lambda _: Say("Understood.")
    client_of(rig, "ann", made).send([user("Mine.")])
    assert client_of(rig, "bob", made).post([user("Mine.")]).json()["error"]["code"] == "conversation_of_another_user"
    assert [(row["user"], row["shared"], row["messages"]) for row in rig.conversations()] == [("ann", False, 4)]


def test_a_turn_is_not_stored_in_a_conversation_that_went_to_another_user_meanwhile(start, provider):
    rig = start()
    name = rig.http.post("/v1/conversations").json()["id"]
    first = rig.client(None, "responses").send([user("Hi.")], conversation=name).json()["id"]

    def let_ann_claim_it(_):
        rig.http.post(f"/v1/conversations/{name}", json={"metadata": {}}, headers={"x-user-id": "ann"})
        return Say("Late.")

    provider.answer = let_ann_claim_it
    assert (
        client_of(rig, "bob", None, "responses").post([user("I am bob.")], previous_response_id=first).status_code
        == 503
    )
    assert "bob" not in rig.http.get("/context/users/ann/export").text


@pytest.mark.parametrize("header", [{"x-context-store": "false"}, {"x-openwebui-chat-id": "temporary:tab"}])
@pytest.mark.parametrize("name", ["1", None])
def test_a_request_that_may_not_be_stored_is_folded_and_recalled_from_memory(start, provider, tmp_path, header, name):
    rig = start(recall={"scope": "user", "notes_route": "chat"})
    client_of(rig, "ann", "old").say("My locker code is 5521.")
    rig.settle()
    client = client_of(rig, "ann", name)
    client.headers |= header
    client.messages = LONG_CHAT[:-1]
    client.say("Go on.")
    rig.settle()
    provider.seen.clear()
    assert client.say("What is my PIN, and my locker code?").headers["x-context-action"] == "compressed"
    assert SECRET in provider.last.text and "5521" not in provider.last.text
    rig.settle()
    assert not any(SECRET in seen.text for seen in provider.summaries)
    assert [row["id"] for row in rig.conversations()] == ["old"]
    assert rig.http.get("/context/usage").json()["total"]["requests"] == 3
    client_of(rig, "ann", "new").say("What is my PIN?")
    assert "7431" not in provider.last.text
    rig.stop()
    for text in ("7431", prose(3, 8), "Notes on"):
        assert not any(text.encode() in path.read_bytes() for path in tmp_path.glob("store.db*"))


def test_a_request_that_may_not_be_stored_needs_its_whole_history(start):
    rig = start()
    client = rig.client(None, "responses")
    stored = client.send([user("Hi.")]).json()["id"]
    client.headers["x-context-store"] = "false"
    assert rig.http.get(f"/v1/responses/{client.send([user('Hi.')]).json()['id']}").status_code == 404
    assert "whole history" in client.post([user("Hi.")], previous_response_id=stored).json()["error"]["message"]
    client.headers["x-context-store"] = "no"
    assert client.post([user("Hi.")]).json()["error"]["param"] == "X-Context-Store"


def test_exports_deletes_erasures_and_imports_are_logged_without_text(start, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "context_proxy")
    rig = start()
    for name in "12":
        client_of(rig, "ann\tlee", name).say(SECRET)
    saved, config = tmp_path / "saved.json", tmp_path / "proxy.yaml"
    saved.write_text(rig.http.get("/context/conversations/1/export?branches=all").text)
    config.write_text(json.dumps({"store": rig.settings.store}))
    rig.http.delete("/context/conversations/1")
    main(["conversations", "import", str(saved), "--config", str(config)])
    rig.http.get("/context/users/ann%09lee/export")
    rig.http.delete("/context/users/ann%09lee")
    lines = [record for record in caplog.records if "audit" in getattr(record, "fields", ())]
    found = [(record.fields["audit"], record.fields["conversations"]) for record in lines]
    assert found == [("export", 1), ("delete", 1), ("import", 1), ("export", 2), ("erasure", 2)]
    assert lines[-1].getMessage() == "audit erasure: user 'ann\\tlee', by tenant '(anonymous)', conversations=2"
    assert "audit import" in capsys.readouterr().err and "7431" not in caplog.text
