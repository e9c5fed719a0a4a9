import pytest

from context_proxy.cli.saved.conversation import EMPTY_MESSAGES, OTHER_BRANCHES, THINKING
from tests.support.saved import iso, may, outline, read

ROOT = "00000000-0000-4000-8000-000000000000"


def said(uuid, sender, text, day=5, **fields):
    return {"uuid": uuid, "sender": sender, "text": text, "created_at": iso(day), **fields}


def chat(*messages, **fields):
    return {"uuid": "c1", "name": "Gates", "chat_messages": messages, **fields}


@pytest.mark.parametrize(("current", "reply"), [(None, "Second."), ("c", "First.")])
def test_the_latest_branch_is_read_unless_another_is_named(tmp_path, current, reply):
    messages = [
        said("a", "human", "Well?", parent_message_uuid=ROOT),
        said("b", "assistant", "Second.", day=6, parent_message_uuid="a"),
        said("c", "assistant", "First.", parent_message_uuid="a"),
    ]
    (one,), skipped = read(tmp_path, chat(*messages, current_leaf_message_uuid=current))
    assert (outline(one), skipped) == (["user: Well?", f"assistant: {reply}"], {OTHER_BRANCHES: 1})


def test_a_reply_with_tools_becomes_several_messages_and_attachments_keep_their_text(tmp_path):
    blocks = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "Searching."},
        {"type": "tool_use", "id": None, "name": "web_search", "input": {"query": "gate"}},
        {"type": "tool_result", "content": [{"type": "knowledge", "title": "Gates", "text": "They swing."}]},
        {"type": "token_budget"},
        {"type": "text", "text": "It swings."},
    ]
    attached = [{"file_name": "note.txt", "extracted_content": "4817"}]
    files = [{"file_name": "note.txt"}, {"file_name": "gate.png"}]
    talk = chat(
        said("a", "human", "Look.", day=3, attachments=attached, files=files),
        said("b", "assistant", "", content=[{"type": "text", "text": ""}]),
        said("c", "human", "Well?", day=4, content=[]),
        said("d", "assistant", "Hm.Searching.It swings.", content=blocks),
    )
    (one,), skipped = read(tmp_path, [talk, chat()])
    assert outline(one) == [
        "user: [attached: note.txt]\n4817 | [gate.png left out] | Look. | Well?",
        "assistant: Searching. | toolu_3_2",
        "tool: toolu_3_2 | Gates\nThey swing.",
        "assistant: It swings.",
    ]
    assert (one.id, one.title, one.times) == ("c1", "Gates", [may(4), may(5), may(5), may(5)])
    once = ("parts of type token_budget", "empty conversations", "pictures and files, for which a note stands")
    assert skipped == dict.fromkeys((*once, EMPTY_MESSAGES, THINKING), 1)
