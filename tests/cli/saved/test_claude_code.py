import pytest

from context_proxy.cli.saved.conversation import LONE_CALLS, LONE_RESULTS, OTHER_BRANCHES, SUMMARIES, THINKING
from tests.support.saved import code_row as row
from tests.support.saved import iso, jsonl, may, outline, read

OPENING = [row("a", None, "user", "Open the gate."), row("b", "a", "assistant", "It is open.")]
OPENED = ["user: Open the gate.", "assistant: It is open."]


def use(call_id):
    return [{"type": "tool_use", "id": call_id, "name": "Read", "input": {}}]


def result(call_id):
    return [{"type": "tool_result", "tool_use_id": call_id, "content": call_id.upper()}]


def link(uuid, parent, kind, **fields):
    return {"type": kind, "uuid": uuid, "parentUuid": parent, "sessionId": "s1", **fields}


def test_a_reply_over_several_rows_is_one_message_and_its_results_are_the_next(tmp_path):
    rows = [
        {"type": "queue-operation", "content": "Read them."},
        row("a", None, "user", "Read them.", timestamp=iso(4)),
        row("b", "a", "assistant", [{"type": "text", "text": "Reading."}, {"type": "hologram"}], reply="m"),
        row("c", "b", "assistant", use("x"), reply="m"),
        row("d", "c", "user", result("x")),
        row("e", "d", "user", "A skill.", isMeta=True),
        row("f", "c", "assistant", use("y"), reply="m"),
        row("g", "f", "assistant", use("z"), reply="m"),
        link("h", "g", "progress"),
        row("i", "h", "user", result("z")),
        row("j", "f", "user", result("y")),
        link("k", "j", "attachment", attachment={"type": "queued_command", "prompt": "Hurry."}),
        link("l", "k", "attachment", rendered=[{"content": "A rule."}], renderedRole="user"),
        row("m", "l", "assistant", "Done.", timestamp=iso(6)),
        {"type": "ai-title", "aiTitle": "Three\nfi\u200cles\0", "sessionId": "s1"},
    ]
    (one,), skipped = read(tmp_path, jsonl(rows))
    assert outline(one) == [
        "user: Read them.",
        "assistant: Reading. | x | y | z",
        "mixed: x | X | z | Z | y | Y | A skill. | Hurry. | A rule.",
        "assistant: Done.",
    ]
    assert (one.id, one.title, one.times) == ("s1", "Three fi\u200cles", [may(4), may(5), may(5), may(6)])
    kinds = ("rows of type queue-operation", "rows of type ai-title", "rows of type progress", "parts of type hologram")
    assert skipped == dict.fromkeys(kinds, 1)


def test_rewound_turns_subagents_and_the_clients_own_messages_are_left_out(tmp_path):
    rows = [
        *OPENING,
        row("c", "b", "user", "Burn it."),
        row("d", "c", "assistant", "Burnt."),
        row("e", "b", "user", "<command-name>/cost</command-name>"),
        row("f", "e", "user", "Shut it."),
        row("g", "f", "assistant", "API Error: 529", isApiErrorMessage=True),
        row("h", "g", "assistant", "Shut."),
        OPENING[1],
        row("i", None, "user", "Look around.", isSidechain=True, agentId="7"),
    ]
    (one,), skipped = read(tmp_path, jsonl(rows))
    assert outline(one) == [*OPENED, "user: Shut it.", "assistant: Shut."]
    assert (one.title, skipped[OTHER_BRANCHES], sum(skipped.values())) == ("Open the gate.", 2, 6)
    (subagent,), _ = read(tmp_path, jsonl(rows[-1:]))
    assert (subagent.id, outline(subagent)) == ("s1-7", ["user: Look around."])


@pytest.mark.parametrize("before", ["b", "never written", "e"])
def test_the_history_goes_on_past_a_compaction(tmp_path, before):
    later = [
        link("c", None, "system", subtype="compact_boundary", logicalParentUuid=before),
        row("d", "c", "user", "So far: a gate.", isCompactSummary=True),
        row("e", "d", "user", "Shut it."),
        row("f", "never written", "assistant", "Shut."),
    ]
    (one,), skipped = read(tmp_path, jsonl([*OPENING, *later]))
    assert (outline(one), skipped[SUMMARIES]) == ([*OPENED, "user: Shut it.", "assistant: Shut."], 1)
    (alone,), _ = read(tmp_path, jsonl(later))
    assert outline(alone)[0] == "user: So far: a gate. | Shut it."


def test_a_log_that_lacks_both_ends_is_still_a_valid_sequence(tmp_path):
    rows = [
        row("b", "a", "user", [*result("x"), {"type": "tool_result", "content": 5}]),
        row("c", "b", "assistant", "Found."),
        row("d", "c", "user", "Again."),
        row("e", "d", "assistant", [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, *use("y")]),
    ]
    cut_in_a_character = jsonl([*rows, row("f", "e", "user", "é")]).encode().rpartition(b"\xa9")[0]
    (one,), skipped = read(tmp_path, cut_in_a_character)
    assert outline(one) == ["user: [the start of this conversation was not saved]", "assistant: Found.", "user: Again."]
    broken = ("malformed parts", "lines that are cut off or are not JSON")
    assert skipped == dict.fromkeys((LONE_RESULTS, LONE_CALLS, THINKING, *broken), 1)


def test_joined_logs_are_several_conversations_but_a_resumed_one_is_one(tmp_path):
    rows = [*OPENING, row("c", "b", "user", "Thanks.", sessionId="s2"), row("d", None, "user", "Hi.", sessionId="s3")]
    found, _ = read(tmp_path, jsonl(rows))
    assert {one.id: outline(one) for one in found} == {"s2": [*OPENED, "user: Thanks."], "s3": ["user: Hi."]}
