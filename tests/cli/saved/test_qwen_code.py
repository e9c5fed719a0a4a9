from tests.support.saved import iso, jsonl, outline, read


def test_a_log_is_read_with_its_calls_and_without_what_was_rewound(tmp_path):
    def row(uuid, parent, kind, *parts, **fields):
        message = {"message": {"role": "model" if kind == "assistant" else "user", "parts": parts}} if parts else {}
        return {
            "uuid": uuid,
            "parentUuid": parent,
            "sessionId": "s1",
            "timestamp": iso(5),
            "type": kind,
            **message,
            **fields,
        }

    calls = [{"functionCall": {"id": name, "name": "read_file", "args": {"path": name}}} for name in ("c1", "c2")]
    rows = [
        row("a", None, "user", {"text": "Fix it."}),
        row("b", "a", "system", subtype="ui_telemetry"),
        row(
            "c",
            "b",
            "assistant",
            {"text": "Hmm.", "thought": True},
            *calls,
            model="qwen",
            usageMetadata={"promptTokenCount": 900},
        ),
        row("d", "c", "tool_result", {"functionResponse": {"id": "c1", "response": {"output": "x = 1"}}}),
        row("e", "d", "tool_result", {"functionResponse": {"id": "c2", "response": {"error": "No such file."}}}),
        row("f", "e", "assistant", {"text": "Rewound."}),
        row("g", "e", "assistant", {"text": "Fixed."}),
    ]
    (one,), skipped = read(tmp_path, jsonl(rows))
    assert outline(one) == [
        "user: Fix it.",
        "assistant: c1 | c2",
        "tool: c1 | x = 1 | c2 | No such file.",
        "assistant: Fixed.",
    ]
    assert [block.get("is_error") for block in one.request.items[2]["content"]] == [None, True]
    assert (one.id, one.billing[:2], sum(skipped.values())) == ("s1", ("qwen", 900), 3)
