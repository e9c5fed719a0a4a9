import pytest

from context_proxy.cli.saved.conversation import EMPTY_MESSAGES, LONE_RESULTS, OTHER_BRANCHES, THINKING
from tests.support.saved import chatgpt_chat, may, node, outline, read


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
