import pytest

from context_proxy.engine.commit import title_of
from context_proxy.history.message import MessageReader
from context_proxy.protocols import READERS
from tests.support.clients import assistant, turns, user
from tests.support.database import run_script

TASK = "Fix the <b> tag."
REMINDER = f"<system-reminder>\n{'Rules from CLAUDE.md. ' * 2000}</system-reminder>"


def parts(*texts):
    return user([{"type": "text", "text": text} for text in texts])


@pytest.mark.parametrize(
    "messages",
    [
        [user("Fix the\n<b> tag.")],
        [parts(REMINDER, REMINDER, TASK)],
        [user(f"{REMINDER}\n{TASK}\n{REMINDER}")],
        [
            user("# AGENTS.md instructions\n\nUse tabs."),
            user("<environment_context>/app</environment_context>"),
            user(TASK),
        ],
        [parts(f"<task>\n{TASK}\n</task>", "<environment_details>Open tabs</environment_details>")],
        [user("<command-name>/clear</command-name>"), user("/model"), user(TASK)],
    ],
    ids=["plain", "reminders as parts", "reminders in the text", "Codex", "Cline", "a local command"],
)
def test_the_title_is_the_task(messages):
    assert title_of(MessageReader("chat", READERS["chat"], len).extended((), messages)) == TASK


def test_a_credential_is_masked_although_the_title_cuts_it():
    words = "word " * 22
    message = {"role": "user", "content": f"{words}ghp_{'Zq7xK2m9Lw4T' * 3}"}
    assert title_of(MessageReader("chat", READERS["chat"], len).extended((), [message])) == f"{words}ghp_******"


def test_a_title_stays_while_a_chat_grows_and_follows_an_edit_of_its_opening(start):
    rig = start()
    client = rig.client()
    client.messages = [user("Plan a trip."), assistant("Where to?"), *turns(4)]
    for opening in ("Plan a trip.", "Plan a party."):
        client.messages[0] = user(opening)
        for text in ("More.", "And more."):
            client.say(text)
            assert [one["title"] for one in rig.conversations()] == [opening]


def test_the_title_that_an_earlier_release_stored_is_replaced_at_the_next_turn(start):
    rig = start()
    history = [user("Plan a trip."), assistant("Where to?"), *turns(4), user("More.")]
    rig.client().send(history)
    run_script(rig.settings.store, "UPDATE cp_conversations SET title = 'Notes of a client'")
    rig.restart()
    rig.client().send([*history, assistant("Understood."), user("And more.")])
    assert [one["title"] for one in rig.conversations()] == ["Plan a trip."]
