"""Clients that prune, drop or compact what they sent, as the engine resolves it."""

import json

import pytest

from context_proxy.engine import resolve
from context_proxy.history.appends_and_edits import Case
from context_proxy.history.incoming import IncomingMessages
from context_proxy.protocols import READERS
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, call, prose, result, system, turns, user

SUMMARY = f"Progress so far:\n\n{prose(7, 30)}\n\n\n{prose(8, 30)}"
ASK = user("Recap where we stand.")
OK = assistant("Understood.")

every_protocol = pytest.mark.parametrize("protocol", PATHS)
warm_and_cold = pytest.mark.parametrize("cold", [False, True], ids=["warm", "cold"])


@pytest.fixture
def agent(start, provider, monkeypatch):
    """Makes a client with an ID of its own. Its `send` returns the history as it was resolved."""
    resolved = []
    resolve_history = resolve.resolve_history

    def recorded(*arguments):
        resolved.append(resolve_history(*arguments))
        return resolved[-1]

    monkeypatch.setattr(resolve, "resolve_history", recorded)
    provider.window = 100_000

    class Agent:
        def __init__(self, protocol="chat", cold=False, own_id="talk"):
            self.rig, self.protocol, self.cold, self.own_id = start(context_window=100_000), protocol, cold, own_id

        def send(self, messages, reply="Understood.", history=None, name=None):
            if self.cold:
                self.rig.restart()
            provider.answer = lambda _: reply if isinstance(reply, Say) else Say(reply)
            client = self.rig.client(name, self.protocol, history=history)
            if self.own_id:
                client.headers["session-id"] = self.own_id
            self.name = client.send(messages).headers["x-conversation-id"]
            return resolved[-1]

        def export(self):
            return self.rig.http.get(f"/context/conversations/{self.name}/export").raise_for_status().text

    return Agent


def text_of(path):
    return b"".join(message.payload for message in path).decode()


def ids(path):
    return [message.id for message in path]


def steps(count, pruned=0, placeholder="[cleared]"):
    history = [user("Audit the parts.")]
    for step in range(count):
        history += [call(f"c{step}"), result(f"c{step}", placeholder if step < pruned else f"#r{step}- {prose(step)}")]
    return history


def next_call(step):
    return Say("", [(f"c{step}", "look", {"at": "it"})])


@every_protocol
@warm_and_cold
def test_a_pruned_result_is_the_stored_message_as_sent(agent, provider, protocol, cold):
    client, before = agent(protocol, cold), ()
    for count in range(5):
        history = client.send(steps(count, pruned=count - 2), next_call(count))
        assert ids(history.path[: len(before)]) == ids(before)
        before = history.path
    assert history.pruned == (2, 4)
    assert "#r0-" not in text_of(history.path) + provider.last.text
    assert history.path[2].tokens < 20 < history.unpruned_path[2].tokens
    assert "[cleared]" not in text_of(history.unpruned_path) + client.export()
    assert len(client.rig.conversations()) == 1


def test_some_results_of_one_message_are_pruned_and_then_the_rest(agent):
    client = agent("messages")

    def send(first, second):
        return client.send([user("Go."), call("a", "b"), result("a", first), result("b", second), OK, user("On.")])

    whole = send("Alpha.", "Beta.")
    for results in (("[cleared]", "Beta."), ("[cleared]", "[cleared]")):
        history = send(*results)
        assert (ids(history.path), history.pruned) == (ids(whole.path), (2,))
    assert send("Alpha.", "Beta.").pruned == ()
    assert "Alpha." not in text_of(send("[cleared]", "Gamma.").unpruned_path)


def test_a_result_is_pruned_on_a_branch_that_is_not_the_newest(agent):
    client = agent()
    client.send([*turns(2), user("Chat.")])
    side_task = client.send(steps(2), next_call(2))
    history = client.send(steps(3, pruned=1))
    assert (ids(history.path[:5]), history.pruned, history.becomes_head) == (ids(side_task.path), (2,), False)


@every_protocol
@warm_and_cold
def test_a_pruned_result_keeps_its_text_when_an_earlier_message_is_edited(agent, provider, protocol, cold):
    client = agent(protocol, cold)
    for count in range(5):
        history = client.send([user(f"Audit, take {count}."), *steps(count, pruned=count - 2)[1:]], next_call(count))
    assert history.pruned == (2, 4)
    assert "#r0-" not in provider.last.text
    for text in (text_of(history.unpruned_path), client.export()):
        assert "#r0-" in text
        assert "[cleared]" not in text
        assert "take 3" not in text
    assert ids(client.send([user("Audit, take 4."), *steps(4)[1:]]).path) == ids(history.path)


def test_a_pruned_result_of_an_edited_call_takes_no_text_from_the_old_one(agent):
    client = agent()
    client.send(steps(2), next_call(2))
    edited = steps(3, pruned=1)
    edited[1] = call("c0", arguments={"at": "another"})
    assert "#r0-" not in text_of(client.send(edited).unpruned_path) + client.export()


@pytest.mark.parametrize(
    ("placeholder", "mode"),
    [("[redacted]", None), ("[tool output omitted]", None), ("[Cleared]", None), ("[cleared]", "full")],
)
def test_a_redaction_is_an_edit_and_so_is_any_placeholder_in_full_mode(agent, placeholder, mode):
    client = agent()
    client.send(steps(2), next_call(2))
    client.send(steps(3, pruned=1), next_call(3))
    history = client.send(steps(4, pruned=1, placeholder=placeholder), history=mode)
    assert history.pruned == ()
    assert "#r0-" not in text_of(history.unpruned_path) + client.export()


@warm_and_cold
def test_with_no_id_a_client_that_prunes_has_one_conversation_and_gets_no_text_back(agent, cold):
    client = agent(cold=cold, own_id=None)
    for count in range(5):
        history = client.send(steps(count, pruned=count - 2), next_call(count))
    assert "#r0-" not in text_of(history.unpruned_path)
    assert len(client.rig.conversations()) == 1


@every_protocol
@warm_and_cold
@pytest.mark.parametrize("own_id", ["talk", None])
@pytest.mark.parametrize("history", [None, "window"])
def test_without_the_proxys_id_dropped_messages_are_restored_only_under_history_window(
    agent, provider, protocol, cold, own_id, history
):
    client, chat = agent(protocol, cold, own_id), turns(6)
    for end in range(1, len(chat), 2):
        client.send(chat[:end][-5:], chat[end]["content"], history=history)
    expected = chat[:-1] if history else chat[-6:-1]
    assert [line.text for line in provider.last.lines] == [message["content"] for message in expected]
    assert ("#u0-" in client.export(), "#a5-" in client.export()) == (bool(history), True)
    assert len(client.rig.conversations()) == 1


def in_a_user_message(summary):
    return [user(f"This continues earlier work.\nSummary: {summary.replace(chr(10) * 3, chr(10))[17:]}\nGo on.")]


def after_kept_messages(summary):
    return [turns(1)[0], user("Keep to the rules."), user(f"Another model wrote:\n{summary}")]


def as_a_reply(summary):
    return [user("What did we do so far?"), assistant(summary)]


@every_protocol
@warm_and_cold
@pytest.mark.parametrize("opening", [in_a_user_message, after_kept_messages, as_a_reply])
def test_a_compacted_history_follows_the_old_branch_however_it_is_sent(agent, protocol, cold, opening):
    client = agent(protocol, cold)
    client.send([*turns(3), ASK], SUMMARY)
    fresh = [*opening(SUMMARY), user("Carry on.")]
    first = client.send(fresh, "First.")
    assert (first.restored, first.superseded, len(first.path)) == (8, 8, 8 + len(fresh))
    assert "#u2-" in client.export()
    assert "Carry on." in client.export()
    assert ids(client.send(fresh, "First.").path) == ids(first.path)

    later = [*fresh, assistant("First."), user("Two."), assistant("Second."), user("Three.")]
    for messages in (later[:-2], [*later[:-3], user("Edited.")], later):
        history = client.send(messages, "Second.")
        assert (history.restored, history.superseded, history.becomes_head) == (8, 8, True)
        assert ids(history.path[: len(first.path)]) == ids(first.path)
    windowed = client.send([*later[-3:], assistant("Second."), user("Four.")], history="window")
    assert (windowed.case, windowed.superseded, len(windowed.path)) == (Case.WINDOW, 8, 8 + len(later) + 2)
    appended = client.send([ASK], second := f"Progress so far:\n\n{prose(9, 60)}", history="append")
    assert appended.superseded == 8

    again = [*opening(second), user("Carry on.")]
    for messages in (again, [*again, OK, user("More.")]):
        history = client.send(messages)
        assert history.restored == history.superseded == len(appended.path) + 1
    assert len(client.rig.conversations()) == 1


def note(text):
    return f"<system-reminder>{text}</system-reminder>"


def parts(*texts):
    return user([{"type": "text", "text": text} for text in texts])


@warm_and_cold
@pytest.mark.parametrize(
    "opening",
    [
        lambda turn, summary: [parts(summary, *[note("Plan mode is on.")][turn:])],
        lambda turn, summary: [parts(note(f"It is day {turn}."), summary)],
        lambda turn, summary: [*[user(note("It is late."))] * turn, user(summary)],
    ],
    ids=["reminder withdrawn", "note rewritten", "notes added"],
)
def test_a_compaction_holds_when_only_the_notes_in_its_opening_change(agent, cold, opening):
    client, later = agent("messages", cold), []
    client.send([*turns(3), user("Summarise this conversation.")], SUMMARY)
    for turn in range(3):
        history = client.send([*opening(turn, SUMMARY), *later], f"Reply {turn}.")
        assert (history.superseded, history.becomes_head) == (8, True)
        later += [assistant(f"Reply {turn}."), user(f"Question {turn}.")]
    assert all(text in client.export() for text in ("#u2-", "Reply 2."))

    edited = client.send([*opening(3, SUMMARY.replace("Progress", "Work")), *later])
    assert "#u2-" not in text_of(edited.path) + client.export()


def test_a_second_summary_after_the_first_is_a_compaction_though_a_note_has_changed(agent):
    client, ask, second = agent(), user("Summarise this conversation."), prose(9, 60)
    client.send([*turns(3), ask], SUMMARY)
    before = client.send([user(note("Day 1.")), user(SUMMARY), OK, ask], second)
    history = client.send([user(note("Day 2.")), user(SUMMARY), user(second)])
    assert history.superseded == len(before.path) + 1


@every_protocol
def test_a_client_may_keep_its_first_turn_before_the_summary(agent, protocol):
    client, history, superseded = agent(protocol), turns(3), 0
    for summary in (SUMMARY, prose(9, 60)):
        superseded = len(client.send([*history, user("Summarise this conversation.")], summary).path) + 1
        history = [*turns(1), user(f"Earlier work: {summary}")]
        for _ in range(2):
            resolved = client.send(history)
            assert (resolved.superseded, resolved.becomes_head) == (superseded, True)
            history = [*history, OK, user("More.")]
        history = history[:-1]


@pytest.mark.parametrize(
    ("question", "kept"),
    [("Write a letter.", 2), ("Summarise this conversation.", 6)],
    ids=["no summary was asked for", "the request for it is edited"],
)
def test_a_later_message_that_is_edited_to_quote_the_reply_is_an_edit(agent, question, kept):
    client = agent()
    client.send([*turns(3), user(f"{question} Sign it marmot.")], SUMMARY)
    history = client.send([*turns(3)[:kept], user(f"Shorten this: {SUMMARY}")])
    assert "marmot" not in text_of(history.path) + client.export()


def test_the_summary_may_be_asked_for_in_a_side_request(agent):
    client, chat = agent(), turns(3)
    client.send(chat[:-1], chat[-1]["content"])
    client.send([user(f"Condense this: {json.dumps(chat)}")], SUMMARY)
    history = client.send([*as_a_reply(SUMMARY), *chat[-2:], user("Carry on.")])
    assert (history.superseded, history.becomes_head) == (6, True)
    assert "Condense" not in text_of(history.path)


def test_the_work_is_superseded_and_not_a_title_that_came_before_it(agent):
    client = agent()
    client.send([user("Write a title.")])
    for count in range(3):
        client.send(steps(count), next_call(count))
    client.send(steps(3))
    client.send([user(f"Condense this: {json.dumps(steps(3))}")], SUMMARY)
    history = client.send([*as_a_reply(SUMMARY), user("Carry on.")])
    assert "#r1-" in text_of(history.path[: history.superseded])


def test_with_no_id_a_compacted_history_has_nothing_before_it(agent):
    client = agent(own_id=None)
    client.send([*turns(3), ASK], SUMMARY)
    assert client.send([*as_a_reply(SUMMARY), user("Carry on.")]).restored == 0


@pytest.mark.parametrize(
    ("question", "is_compaction"),
    [
        ("Recap where we stand.", True),
        ("Summarise.", True),
        ("Write a hand-over note on this session.", True),
        ("Draft a letter.", False),
        ("Summarise the article that I pasted.", False),
    ],
)
def test_a_quoted_reply_is_a_compaction_only_if_it_answered_a_request_for_a_summary(agent, question, is_compaction):
    client, fresh = agent(), in_a_user_message(SUMMARY)
    client.send([*turns(3), user(question)], SUMMARY)
    for messages in (fresh, [*fresh, OK, user("More.")]):
        assert client.send(messages).superseded == (8 if is_compaction else 0)
    assert ("#u0-" in client.export()) is is_compaction


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("### Task:\nGenerate a title.\n<chat_history>\nUSER: {}\n</chat_history>", None),
        ("### Task:\nGenerate a title.\n<chat_history>\nUSER: {}\n</chat_history>", "talk"),
        ("Name this chat: {}", None),
    ],
)
def test_a_title_request_that_comes_first_gives_way_to_the_chat(agent, provider, title, name):
    client, words = agent(), "My locker code is 5521."
    for text in (title.format(words), words, title.format(words)):
        client.send([user(text)], name=name)
        assert len(provider.last.lines) == 1
    assert json.loads(client.export())["messages"] == [user(words), OK]


def test_an_edit_of_the_first_message_with_a_regeneration_is_the_newest_branch(agent):
    client, chat = agent(), turns(2)
    for end in (1, 3):
        client.send(chat[:end], chat[end]["content"])
    client.send([user("Edited."), *chat[1:3]])
    assert "#u0-" not in client.export()


def document(**fields):
    return user([{"type": "document", "source": {"type": "text", "data": "A memo."}, **fields}])


def failed(**fields):
    return user([{"type": "tool_result", "tool_use_id": "c", "content": "No.", **fields}])


@pytest.mark.parametrize(
    ("protocol", "one", "other"),
    [
        ("messages", document(context="PIN 7431"), document(context="Nothing")),
        ("messages", document(title="PIN 7431"), document()),
        ("messages", failed(is_error=True), failed(is_error=False)),
        ("messages", system("Hm.") | {"output_config": {"effort": "low"}}, system("Hm.")),
        ("chat", assistant(None) | {"audio": {"id": "a1"}}, assistant(None) | {"audio": {"id": "a2"}}),
        ("responses", *({"type": "additional_tools", "role": "developer", "tools": [{"name": n}]} for n in "ab")),
        ("responses", *({"type": "function_call", "call_id": "c", "name": "f", "namespace": n} for n in "ab")),
    ],
)
def test_every_field_that_the_model_is_shown_tells_two_messages_apart(protocol, one, other):
    assert READERS[protocol](one).normal_form() != READERS[protocol](other).normal_form()


def test_a_documents_context_is_counted():
    plain, with_context = (READERS["messages"](one).tokens(len) for one in (document(), document(context="x" * 500)))
    assert with_context > plain + 500


@pytest.mark.parametrize(
    "messages",
    [
        [user(f"Write a title.\nUSER: {ASK['content']}\nASSISTANT: {SUMMARY}")],
        [user(f"Summary: {SUMMARY[:190]}"), user("Carry on.")],
        [user("Edited."), *turns(3)[1:], ASK, assistant(SUMMARY), user("More.")],
        [turns(1)[0], assistant(SUMMARY), user("More.")],
    ],
    ids=["title", "short quote", "first message edited", "middle deleted"],
)
def test_what_is_no_compaction_is_forwarded_alone(agent, provider, messages):
    client = agent()
    client.send([*turns(3), ASK], SUMMARY)
    assert client.send(messages).restored == 0
    assert provider.last.body["messages"] == messages


@pytest.mark.parametrize("rest", [[], [user("And be brief.")], [assistant(SUMMARY), user("More.")]])
def test_an_edit_of_a_first_message_that_the_reply_quoted_leaves_no_trace(agent, rest):
    client = agent()
    client.send([user(f"Proofread for marmot: {SUMMARY} Thanks, from the marmot team.")], SUMMARY)
    assert "marmot" not in text_of(client.send([user(f"Proofread: {SUMMARY}"), *rest]).path)


def test_deleting_the_first_turn_and_editing_the_next_question_is_no_compaction(agent):
    client, instructions = agent(), prose(5, 60)
    client.send([*turns(1), user("Set up staging. The passphrase is marmot.")], instructions)
    history = client.send([user("Please configure staging."), assistant(instructions), user("More.")])
    assert "marmot" not in text_of(history.path) + client.export()


def test_full_mode_and_an_edit_before_the_quote_leave_the_old_branch_out(agent):
    client, fresh = agent(), [*after_kept_messages(SUMMARY), user("Carry on.")]
    client.send([*turns(3), ASK], SUMMARY)
    assert client.send(fresh).superseded == 8
    assert client.send([fresh[0], user("Other rules."), *fresh[2:], OK, user("More.")]).restored == 0
    assert client.send([*fresh, OK, user("More.")], history="full").restored == 0


def test_a_client_that_appends_may_quote_the_reply(agent):
    client = agent(own_id=None)
    client.send([user("Explain.")], SUMMARY, name="talk")
    history = client.send([user(f"You wrote: {SUMMARY}")], name="talk")
    assert (history.case, history.superseded) == (Case.APPENDED, 0)


def test_a_compacted_history_inherits_no_system_prompt(agent, provider):
    client = agent()
    client.send([system("You write summaries."), *turns(3), ASK], SUMMARY)
    assert client.send([*in_a_user_message(SUMMARY), user("Carry on.")]).superseded == 8
    assert "You write summaries." not in provider.last.text


@pytest.mark.parametrize("compacts", [False, True])
def test_a_turn_of_a_client_that_prunes_reads_only_what_has_changed(agent, monkeypatch, compacts):
    client, opening = agent(), []
    if compacts:
        client.send([*turns(3), ASK], SUMMARY)
        opening = in_a_user_message(SUMMARY)
    client.send([*opening, *steps(40)], next_call(40))
    client.send([*opening, *steps(41, pruned=30)], next_call(41))
    read, content = set(), IncomingMessages.content
    monkeypatch.setattr(IncomingMessages, "content", lambda self, index: read.add(index) or content(self, index))
    assert len(client.send([*opening, *steps(42, pruned=31)]).pruned) == 31
    assert len(read) <= 4
