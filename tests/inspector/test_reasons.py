import pytest

from context_proxy.history.conversation import ConversationKey, Note, NotedSpan, Spend
from context_proxy.inspector.reasons import Matches
from context_proxy.planning.checkpoint import Checkpoint, Clue, Passage, Recalled, decode_checkpoint, encode_checkpoint
from context_proxy.providers.upstream import ANONYMOUS
from tests.support.clients import assistant, call, result, turns, user
from tests.support.database import run_script
from tests.support.paths import path_of, reader_for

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
