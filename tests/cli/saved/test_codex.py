from context_proxy.cli.saved.conversation import LONE_CALLS, LONE_RESULTS, OTHER_BRANCHES, SUMMARIES, THINKING
from tests.support.saved import iso, jsonl, may, outline, read

RULES = "# AGENTS.md instructions for /app"
CALL = {"type": "function_call", "call_id": "x", "name": "shell", "arguments": "{}"}


def row(kind, day=5, **payload):
    return {"timestamp": iso(day), "type": kind, "payload": payload}


def message(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def said(role, text, day=5):
    return row("response_item", day, **message(role, text))


def test_items_are_read_once_and_past_a_compaction_without_what_was_rolled_back(tmp_path):
    rows = [
        row("session_meta", id="t1", base_instructions={"text": "Edit code."}),
        row("session_meta", id="its parent"),
        said("developer", "No network."),
        said("user", RULES, day=3),
        said("user", "Open the gate.", day=4),
        row("event_msg", type="user_message", message="Open the gate."),
        row("response_item", **CALL, id=None, internal_metadata={}),
        row("response_item", type="ghost_snapshot"),
        row("response_item", type="function_call_output", call_id="x", output="Open."),
        {**said("assistant", "So far: a gate."), "metadata": {"compaction_output": True}},
        row("compacted", message="So far: a gate.", replacement_history=[message("user", "Open the gate.")]),
        said("user", "Burn it."),
        said("user", "<turn_aborted>Stopped.</turn_aborted>"),
        row("event_msg", type="thread_rolled_back", num_turns=1),
        row("response_item", type="function_call_output", call_id="y", output="Burnt."),
        row("response_item", type="reasoning", summary=[], encrypted_content="e"),
        row("response_item", **{**CALL, "call_id": "z"}),
    ]
    (one,), skipped = read(tmp_path, jsonl(rows))
    expected = ["system: Edit code.", "system: No network.", f"user: {RULES}", "user: Open the gate."]
    assert outline(one) == [*expected, "assistant: x", "tool: x | Open."]
    assert one.request.items[2] == CALL
    assert (one.id, one.title, one.times) == ("t1", "Open the gate.", [may(3), may(4), may(5), may(5)])
    once = ("rows of type session_meta", "rows of type event_msg", "items of type ghost_snapshot")
    assert skipped == {SUMMARIES: 2, OTHER_BRANCHES: 2, **dict.fromkeys((*once, LONE_RESULTS, LONE_CALLS, THINKING), 1)}


def test_joined_logs_are_several_conversations_and_one_may_open_with_a_compaction(tmp_path):
    rows = [row("session_meta", id="t1"), said("user", "Hi."), row("session_meta", id="t2")]
    found, _ = read(tmp_path, jsonl([*rows, row("compacted", message="So far: a gate.")]))
    assert {one.id: outline(one) for one in found} == {"t1": ["user: Hi."], "t2": ["user: So far: a gate."]}


def test_an_early_log_has_bare_items_and_one_time(tmp_path):
    rows = [
        {"id": "t0", "timestamp": iso(2), "instructions": None},
        {"record_type": "state"},
        message("user", "Open the gate."),
        CALL,
        {"type": "function_call_output", "call_id": "x", "output": [5]},
        {"type": "function_call_output", "call_id": "x", "output": {"content": "Open.", "success": True}},
    ]
    (one,), skipped = read(tmp_path, jsonl(rows))
    assert outline(one) == ["user: Open the gate.", "assistant: x", "tool: x | Open."]
    assert (one.id, one.times, skipped) == ("t0", [may(2)] * 3, {"rows of type state": 1, "malformed items": 1})
