import pytest

from tests.support.saved import jsonl, outline, read, sharegpt_chat

TALK = sharegpt_chat("g1", ("human", "Well?"), ("gpt", "Yes."))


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
