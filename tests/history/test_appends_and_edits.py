"""Whose history is it? Each row of the table in docs/conversations.md, through the proxy."""

import json

import pytest

from testbed import replies
from testbed.prompts import count
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, call, prose, result, system, turns, user

OK = assistant("Understood.")


def forwarded(provider):
    return provider.last.body["messages"]


def test_new_messages_are_appended_and_the_system_prompt_is_kept(start, provider):
    rig = start()
    rig.client().send([system("Be brief."), user("One.")])
    rig.restart()
    rig.client().send([user("Two.")], stream=True)
    assert forwarded(provider) == [system("Be brief."), user("One."), OK, user("Two.")]
    assert rig.export() == [*forwarded(provider), OK]


def test_repeating_the_only_turn_regenerates_it(start, provider):
    rig = start()
    rig.client().send([user("One.")])
    provider.answer = lambda _: Say("Another take.")
    rig.client().send([user("One.")])
    assert rig.export() == [user("One."), assistant("Another take.")]


def test_dropped_messages_are_restored_in_front(start, provider):
    rig, history = start(), []
    for number in range(6):
        history.append(user(f"Turn {number}."))
        rig.client().send([system("Be brief."), *history[-3:]])
        assert forwarded(provider) == [system("Be brief."), *history]
        history.append(OK)


def test_full_mode_restores_nothing_and_append_mode_appends_anything(start, provider):
    rig = start(history="full")
    rig.client().send([*turns(3), user("Next.")])
    rig.client().send([*turns(3)[2:], user("Next.")])
    assert len(forwarded(provider)) == 5
    rig.client(history="append").send([user("Aside."), assistant("Prefilled."), user("More.")])
    assert len(forwarded(provider)) == 9
    assert rig.client(history="sideways").post([user("x")]).status_code == 400


@pytest.mark.parametrize(
    "side", [[user("Write a title for this chat.")], [user("Side task."), assistant("On it."), user("Go.")]]
)
def test_a_side_request_goes_alone_and_leaves_the_chat_as_it_was(start, provider, side):
    rig = start()
    client = rig.client()
    client.say("One.")
    client.say("Two.")
    client.send(side)
    assert forwarded(provider) == side
    assert rig.export() == client.messages


def test_an_edit_of_the_first_message_is_put_right_by_the_next_resent_history(start, provider):
    rig = start()
    rig.client().send([user("Frist.")])
    rig.client().send([user("First.")])
    rig.client().send([user("First."), OK, user("Second.")])
    assert forwarded(provider) == [user("First."), OK, user("Second.")]
    assert rig.export() == [*forwarded(provider), OK]


def test_a_respelt_history_is_the_same_conversation_and_is_forwarded_as_respelt(start, provider):
    rig, history = start(), [*turns(30), user("Next.")]
    rig.client(None).send([system("It is 10:00."), *history])
    rig.settle()
    calls = len(provider.summaries)
    history += [assistant("Understood."), user("More.")]  # with no ID, only a relayed reply shows whose chat it is
    mark = {"cache_control": {"type": "ephemeral"}}
    respelt = [{**m, "name": None, "content": [{"type": "text", "text": m["content"] + "\n", **mark}]} for m in history]
    rig.client(None).send([system("It is 10:01."), *respelt])
    assert (len(provider.summaries), len(rig.conversations())) == (calls, 1)
    assert forwarded(provider)[0]["content"].startswith(f"It is 10:01.\n\n{MARKER}")
    assert forwarded(provider)[-1] == respelt[-1]


@pytest.mark.parametrize("restarts", [False, True])
def test_with_no_id_a_conversation_is_found_by_its_content(start, restarts):
    rig = start()
    ann, bob, names = rig.client(None), rig.client(None), []
    for client, text in (
        (ann, "hi"),
        (bob, "hi"),
        (ann, "I am Ann."),
        (bob, "I am Bob."),
        (ann, "Bye."),
        (bob, "Bye."),
    ):
        names.append(client.say(text).headers["x-conversation-id"])
        if restarts:
            rig.restart()
    assert len(set(names)) == 4  # either "hi" could be either person's, so neither goes on
    assert names[2:4] == names[4:]
    assert (rig.export(names[4]), rig.export(names[5])) == (ann.messages, bob.messages)


@pytest.mark.parametrize("header", ["X-OpenWebUI-Chat-Id", "x-claude-code-session-id", "session-id", "X-Session-Id"])
def test_an_id_that_the_client_already_sends_names_the_conversation_and_never_appends(start, provider, header):
    client = start().client(None)
    client.headers[header] = "theirs"
    client.send([user("One.")])
    assert client.send([user("Write a title.")]).headers["x-conversation-id"] == "theirs"
    assert forwarded(provider) == [user("Write a title.")]


def test_a_subagent_has_a_conversation_of_its_own(start):
    client = start().client(None, "messages")
    client.headers |= {"x-claude-code-session-id": "main", "x-claude-code-agent-id": "scout"}
    assert client.send([user("Look around.")]).headers["x-conversation-id"] == "main:scout"


def test_a_later_system_message_keeps_its_force_once_folded(start, provider):
    leading = [system("First."), {"role": "developer", "content": "Second."}]
    start().client().send(
        [*leading, *turns(2), system("From now on, answer in Dutch."), *turns(30, first=2), user("So?")]
    )
    assert forwarded(provider)[0]["content"].startswith(f"First.\n\nSecond.\n\n{MARKER}")
    assert forwarded(provider)[0]["content"].endswith("From now on, answer in Dutch.")


def test_messages_of_another_protocol_cannot_be_appended(start):
    rig = start()
    rig.client().send([user("One.")])
    assert rig.client(protocol="messages").post([user("Two.")]).json()["error"]["code"] == "protocol_mismatch"


def test_a_greeting_or_an_echoed_call_does_not_make_later_turns_side_requests(start, provider):
    client = start().client()
    client.send([assistant("Welcome."), user("One.")])
    provider.answer = lambda _: Say("", [("c", "look", {"at": "it"})])
    client.send([user("Two.")])
    provider.answer = lambda _: Say("Understood.")
    client.send([call("c"), result("c", "Found.")])
    client.send([user("Three.")])
    assert len(forwarded(provider)) == 8


def test_a_long_side_task_changes_neither_the_export_nor_the_chats_prefix(start, provider):
    rig, task = start(recall={"max_tokens": 0}), [user("Side task.")]
    client = rig.client()
    client.messages = turns(30)
    client.say("One.")
    before = forwarded(provider)
    for step in range(18):
        provider.answer = lambda _, step=step: Say("", [(f"c{step}", "look", {"at": "it"})])
        client.send(task)
        task += [call(f"c{step}"), result(f"c{step}", "Found.")]
    assert rig.export() == client.messages
    client.send([*client.messages[-4:], user("Two.")])
    assert forwarded(provider)[: len(before)] == before


def test_a_window_that_opens_on_the_first_messages_words_is_still_restored(start, provider):
    rig, history = start(), []
    for number, text in enumerate(["Continue.", "A.", "B.", "Continue.", "C.", "D.", "E."]):
        provider.answer = lambda _, number=number: Say(f"Reply {number}.")
        rig.client().send([*history[-4:], user(text)])
        history += [user(text), assistant(f"Reply {number}.")]
    assert rig.export() == history


def test_restored_messages_lose_their_cache_marks(start, provider):
    client = start().client(protocol="messages")
    for number in range(6):
        client.send([user([{"type": "text", "text": f"Turn {number}.", "cache_control": {"type": "ephemeral"}}])])
    assert ["cache_control" in str(message) for message in forwarded(provider)] == [False] * 10 + [True]


def test_a_long_window_that_opens_on_a_reply_said_many_times_is_restored_once(start):
    rig, history = start(), [message for number in range(150) for message in (user(f"Turn {number}."), OK)]
    rig.client().send(history[:-1])
    rig.client().send([*history[21:], user("Next.")])
    assert rig.export() == [*history, user("Next."), OK]


@pytest.mark.parametrize(
    ("age", "counted"),
    [
        ("latest", "forwarded"),
        ("latest", "original"),
        ("older", "forwarded"),
        ("older", "original"),
    ],
)
@pytest.mark.parametrize("change", ["added", "dropped"])
def test_a_reply_resent_with_its_thinking_changed_is_counted_as_sent(start, provider, change, age, counted):
    thoughtful = {**OK, "reasoning_content": prose(1, 400)}
    stored, resent = (OK, thoughtful) if change == "added" else (thoughtful, OK)
    provider.answer = lambda _: Raw(200, {"choices": [{"index": 0, "message": stored, "finish_reason": "stop"}]})
    rig = start()
    rig.client().send([user("One.")])
    provider.answer = lambda _: Say("Understood.")
    history = [user("One."), resent, user("Two.")]
    if age == "older":
        rig.client().send([user("One."), stored, user("Two.")])
        history += [OK, user("Three.")]
    header = f"x-context-{counted}-tokens"
    assert rig.client().send(history).headers[header] == rig.client("fresh").send(history).headers[header]


def test_thinking_added_to_an_older_reply_is_kept_within_the_window(start, provider):
    client = start().client()
    client.send([user("One."), OK, user("Two.")])
    client.send([user("One."), {**OK, "reasoning_content": prose(1, 3000)}, user("Two."), OK, user("Three.")])
    assert count(json.dumps(forwarded(provider))) < 2000


def thinks(seen):
    reply = replies.whole("chat", Say(f"Reply to {seen.lines[-1].text[-8:]}"), 0)
    reply["choices"][0]["message"]["reasoning_content"] = prose(seen.tokens, 400)
    return Raw(200, reply)


def size_with_thinking(messages):
    return sum(count(message["content"]) + count(message.get("reasoning_content", "")) for message in messages)


def test_a_restored_reply_is_counted_with_the_thinking_that_the_client_had_dropped(start, provider):
    provider.answer, client, history = thinks, start().client(), []
    for number in range(12):
        history.append(user(f"Turn {number:02}."))
        response = client.send(history[-5:])
        history.append(assistant(response.json()["choices"][0]["message"]["content"]))
        assert size_with_thinking(forwarded(provider)) <= int(response.headers["x-context-forwarded-tokens"]) < 2000


def test_a_preview_without_the_thinking_changes_no_count(start, provider):
    provider.answer, rig = thinks, start()
    reply = rig.client().send([user("Turn 01.")]).json()["choices"][0]["message"]["content"]
    body = {"model": "chat", "messages": [user("Turn 01."), assistant(reply), user("Two.")]}
    preview = rig.http.post("/context/preview", json=body, headers={"x-conversation-id": "talk"})
    appended = rig.client(history="append").send([user("Two.")])
    assert int(preview.headers["x-context-forwarded-tokens"]) < 50
    assert int(appended.headers["x-context-forwarded-tokens"]) >= size_with_thinking(forwarded(provider)) > 400


def test_a_shortened_reply_is_measured_again_when_it_comes_back_with_signed_thinking(start, provider):
    giant, client = assistant(prose(1, 3000)), start(recall={"max_tokens": 0}).client()
    before = client.send([user("Write."), giant, user("Thanks.")])
    assert "characters left out" in provider.last.text
    signed = {**giant, "thinking_blocks": [{"type": "thinking", "thinking": "word " * 400, "signature": "S"}]}
    after = client.send([user("Write."), signed, user("Thanks.")])
    assert int(after.headers["x-context-forwarded-tokens"]) > int(before.headers["x-context-forwarded-tokens"]) + 300


def test_a_reply_that_is_resent_trimmed_is_recalled_as_it_was_counted(start, provider):
    padded = assistant("The zeppelin leaves at dawn." + " \n\t" * 600)
    client = start().client()
    client.send([user("When?"), padded, user("Thanks.")])
    response = client.send([user("When?"), assistant(padded["content"].strip()), *turns(30), user("The zeppelin?")])
    assert "at dawn" in provider.last.lines[-1].text
    assert provider.last.tokens <= int(response.headers["x-context-forwarded-tokens"])
