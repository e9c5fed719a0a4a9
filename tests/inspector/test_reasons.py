import pytest

from context_proxy.history.conversation import ConversationKey, Note, NotedSpan, Spend
from context_proxy.inspector.reasons import Matches
from context_proxy.planning.checkpoint import Checkpoint, Clue, Passage, Recalled, decode_checkpoint, encode_checkpoint
from context_proxy.providers.upstream import ANONYMOUS
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import assistant, call, prose, result, turns, user
from tests.support.database import run_script
from tests.support.paths import path_of, reader_for
from tests.support.sdks import TOOLS

NOTE = Note("Her hobby is pottery.", (0,))
NOTES = [Note("She works late.", (0,)), NOTE]
HISTORY = [
    user("I threw two bowls."),
    assistant("Lovely."),
    user("The kiln is in the shed."),
    assistant("Noted."),
    call("c", arguments={"place": "shed"}),
    result("c", "Locked."),
    user("Is the kiln in the shed?"),
]


@pytest.mark.parametrize(
    ("index", "clues", "reason"),
    [
        (2, [], "It has the question's words “kiln”, “shed”."),
        (3, [], "It stands next to message 3, which matched."),
        (5, [], "It is the result of the call in message 5, which matched."),
        (0, [Clue(0, "notes", NOTE.key)], "The question matches a note on it: “Her hobby is pottery.”"),
        (1, [Clue(1, "notes", NOTE.key)], "The question matches a note on it."),
        (1, [Clue(0, "meaning")], "It stands next to message 1, which matched."),
        (0, [Clue(0, "meaning")], "It is close to the question in meaning."),
        (
            0,
            [Clue(0, "query words", "bowl")],
            "It matches “bowl”, which a model suggested as a search for the question.",
        ),
    ],
)
def test_the_reason_names_what_found_the_message(index, clues, reason):
    checkpoint = Checkpoint(cut=6).with_records(Recalled, {6: Recalled(tuple(map(Passage, range(6))), tuple(clues))})
    assert Matches(6, checkpoint, path_of(HISTORY), reader_for(), NOTES).reasons(index) == [reason]


def test_a_stored_clue_is_explained_with_the_stored_note(start):
    rig = start()
    history = [*HISTORY[:4], *turns(30), user("Her hobbies?")]
    rig.client().send(history)
    rig.settle()
    conversation = rig.run(rig.engine.cache.open(ConversationKey.of_user(ANONYMOUS, "talk", None)))
    rig.run(
        conversation.add_notes(
            [NotedSpan(0, 2, conversation.snapshot.branch[1].id, b"", tuple(NOTES))], Spend(), "chat"
        )
    )
    checkpoint = decode_checkpoint(conversation.snapshot.head_request.checkpoint)
    recalled = {len(history) - 1: Recalled((Passage(0),), (Clue(0, "notes", NOTE.key),), tokens=40)}
    stored = encode_checkpoint(checkpoint.with_records(Recalled, recalled))
    run_script(rig.settings.store, f"UPDATE cp_requests SET checkpoint = x'{stored.hex()}'")

    (row,) = rig.http.get("/context/conversations/talk/requests/1?fate=recalled").json()["data"]
    assert row["reason"].endswith(f"a note on it: “{NOTE.text}”")


def explain(rig, number=1):
    return rig.http.get(f"/context/conversations/talk/requests/{number}").raise_for_status().json()


@pytest.mark.parametrize(
    ("route", "history", "index", "setting"),
    [
        (
            {"pin": {"max_tokens": 20}},
            [user(f"# AGENTS.md instructions\n\n{prose(1)}"), *turns(30)],
            0,
            "pin.max_tokens",
        ),
        ({"compression": {"max_messages": 3}}, turns(4), 7, "compression.max_messages"),
        ({}, [user("Write."), assistant(prose(1, 3000))], 1, "compression.max_tokens"),
    ],
    ids=["rules", "exchange", "cut"],
)
def test_a_pin_that_found_no_room_names_its_limit_until_the_next_compression(start, route, history, index, setting):
    rig = start(**route)
    for _ in range(2):
        rig.client().send([*history, user("Yes.")])
    assert not explain(rig, 2)["request"]["compression"]
    for number in (1, 2):
        assert f"Raise {setting}" in explain(rig, number)["data"][index]["reason"]


@pytest.mark.parametrize(
    ("fields", "reply", "causes"),
    [
        ({}, Say("So.", prompt_tokens=50), ["count_too_low"]),
        ({"web_search_options": {}}, Say("So."), ["count_has_more"]),
        ({"tools": TOOLS["chat"], "n": 2}, Say("So."), ["tool_clashes"]),
        ({"tools": TOOLS["chat"]}, Say("So."), []),
    ],
)
def test_a_request_says_why_a_count_or_the_tool_was_not_used(start, provider, fields, reply, causes):
    provider.window, provider.answer = 4000, lambda _: reply
    rig = start(context_window=4000)
    rig.client().send([*turns(60), user(prose(1, 1000))], **fields)
    assert [one["cause"] for one in explain(rig)["causes"]] == causes


def test_a_tool_that_had_no_room_says_so(start):
    rig = start()
    rig.client().send([*turns(10), user(prose(1, 1500))], tools=TOOLS["chat"], max_tokens=300)
    assert [one["cause"] for one in explain(rig)["causes"]] == ["tool_has_no_room"]


def test_folded_reasoning_is_not_said_to_be_summarised(start):
    rig = start()
    items = [
        user("Hello."),
        {"type": "reasoning", "id": "r1", "summary": []},
        assistant("Hi."),
        *turns(30),
        user("So?"),
    ]
    rig.http.post("/v1/responses", json={"model": "chat", "input": items}, headers={"x-conversation-id": "talk"})
    _, reasoning, reply, *_ = explain(rig)["data"]
    assert (reasoning["status"], reasoning["thinking"], reply["status"]) == ("omitted", True, "summarised")
    assert "never summarised" in reasoning["reason"]


def test_thinking_that_the_provider_refused_is_not_said_to_have_gone(start, provider):
    rig = start(protocols=["messages"])
    refusal = error(400, "The block is bound to a different conversation.")
    provider.answer = lambda seen: refusal if "Hmm." in str(seen.body) else Say("So.")
    thought = assistant([{"type": "thinking", "thinking": "Hmm.", "signature": "s"}, {"type": "text", "text": "Hi."}])
    rig.client(protocol="messages").send([*turns(30), user("Hello."), thought, user("So?")])
    assert "Its thinking was left out" in explain(rig)["data"][-2]["reason"]
