import pytest

from context_proxy.cli.saved.conversation import EMPTY_MESSAGES, LONE_RESULTS, OTHER_BRANCHES, THINKING
from tests.support.saved import chatgpt_chat, iso, jsonl, may, node, outline, read, sharegpt_chat

ROOT = "00000000-0000-4000-8000-000000000000"
TALK = sharegpt_chat("g1", ("human", "Well?"), ("gpt", "Yes."))


# ChatGPT


@pytest.mark.parametrize(("current", "reply"), [("2", "First."), ("retry", "Second."), (None, "Second.")])
def test_the_branch_that_was_shown_is_read_or_else_the_latest(tmp_path, current, reply):
    chat = chatgpt_chat("c1", node("user", "Well?"), node("assistant", "First."))
    chat["mapping"] = {"retry": {"parent": "1", "message": node("assistant", "Second.", day=6)}, **chat["mapping"]}
    (one,), skipped = read(tmp_path, {**chat, "current_node": current})
    assert (outline(one), skipped) == (["user: Well?", f"assistant: {reply}"], {OTHER_BRANCHES: 1})


def test_tools_media_and_hidden_messages(tmp_path):
    hidden = {"is_visually_hidden_from_conversation": True}
    parts = [
        {"content_type": "image_asset_pointer"},
        {"content_type": "audio_asset_pointer"},
        {"content_type": "audio_transcription", "text": "Where is this?"},
    ]
    attachments = [{"name": "gate.png", "width": 9}, {"name": "map.pdf"}]
    marked = 'In \ue200entity\ue202["city","Ghent",0]\ue201.\ue200cite\ue202turn0search1\ue201'
    chat = chatgpt_chat(
        "c1",
        node("system", "Secret.", metadata=hidden),
        node("user", {"content_type": "user_editable_context", "user_instructions": "Be brief."}, metadata=hidden),
        node("user", {"content_type": "multimodal_text", "parts": parts}, day=4, metadata={"attachments": attachments}),
        node("assistant", ""),
        node("tool", "The files are loaded."),
        node("assistant", {"content_type": "thoughts", "thoughts": []}),
        node("assistant", {"content_type": "code", "text": "find('gate')"}, recipient="web.run"),
        node("tool", {"content_type": "tether_browsing_display", "result": "A list."}),
        node("tool", {"content_type": "tether_quote", "text": "A page."}),
        node("assistant", {"content_type": "hologram"}),
        node("assistant", marked, day=None),
    )
    (one,), skipped = read(tmp_path, [chat])
    assert outline(one) == [
        "system: Be brief.",
        "user: [image left out]\nWhere is this?\n[map.pdf left out]",
        "assistant: call_2",
        "tool: call_2 | A list.\n\nA page.",
        "assistant: In Ghent.",
    ]
    assert one.request.items[1]["tool_calls"][0]["function"] == {
        "name": "web_run",
        "arguments": '{"input":"find(\'gate\')"}',
    }
    assert (one.id, one.title, one.times) == ("c1", "Gates", [may(4), may(5), may(5), may(5)])
    unknown = ("hidden messages", "parts of type audio_asset_pointer", "messages of type hologram")
    once = dict.fromkeys((*unknown, EMPTY_MESSAGES, LONE_RESULTS, THINKING), 1)
    assert skipped == {**once, "pictures and files, for which a note stands": 2}


# Claude's app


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


# ShareGPT


@pytest.mark.parametrize(
    "content",
    [
        [TALK],
        jsonl([TALK]),
        TALK["conversations"],
        {"items": TALK["conversations"]},
        sharegpt_chat(7, ("User", "Well?"), ("bard", "Yes.")),
        {"conversation": [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}]},
    ],
)
def test_each_spelling_is_read_alike(tmp_path, content):
    (one,), skipped = read(tmp_path, content)
    assert (outline(one), one.times, skipped) == (["user: Well?", "assistant: Yes."], [], {})


def test_system_prompts_tools_and_unknown_speakers(tmp_path):
    talk = sharegpt_chat(
        "g1",
        ("system", "Be brief."),
        ("human", "Open it."),
        ("narrator", "Night falls."),
        ("function_call", '{"name": "open", "arguments": {"gate": 1}}'),
        ("observation", "Open."),
        ("gpt", "<tool_call>shut</tool_call>"),
        ("tool", "<tool_response>Shut.</tool_response>"),
    )
    (one,), skipped = read(tmp_path, talk)
    expected = ["system: Be brief.", "user: Open it.", "assistant: call_3", "tool: call_3 | Open."]
    assert outline(one) == [
        *expected,
        "assistant: <tool_call>shut</tool_call>",
        "user: <tool_response>Shut.</tool_response>",
    ]
    assert skipped == {"messages of type narrator": 1}


def test_every_conversation_gets_an_id_of_its_own(tmp_path):
    chats = [TALK, TALK, {**TALK, "id": 0}, {**TALK, "id": None}, sharegpt_chat("g2"), "junk"]
    found, skipped = read(tmp_path, jsonl(chats))
    assert [one.id for one in found] == ["g1", "g1-2", "0", "saved-4"]
    assert skipped == {"empty conversations": 1, "entries that are not chats": 1}
    assert [one.id for one in read(tmp_path, chats, "x")[0]] == ["x-g1", "x-g1-2", "x-0", "x-4"]
