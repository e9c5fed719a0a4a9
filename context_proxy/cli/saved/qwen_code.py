"""A session log of Qwen Code. Its rows are linked as Claude Code's are, and hold the parts of Gemini's API."""

from context_proxy.cli.saved import claude_code
from context_proxy.cli.saved.conversation import (
    THINKING,
    Saved,
    Skipped,
    call_block,
    left_out,
    result_block,
    text_blocks,
)
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text


def is_row(row: Object) -> bool:
    return claude_code.is_row(row) and "parts" in as_object(row.get("message"))


def read(rows: list[Object], skipped: Skipped) -> list[Saved | None]:
    return claude_code.read([_as_claude_codes(row, skipped) if is_row(row) else row for row in rows], skipped)


def _as_claude_codes(row: Object, skipped: Skipped) -> Object:
    message = {
        "content": [block for part in as_objects(row["message"]["parts"]) for block in _blocks(part, skipped)],
        "model": row.get("model"),
        "usage": {"input_tokens": as_object(row.get("usageMetadata")).get("promptTokenCount")},
    }
    return {**row, "type": "user" if row["type"] == "tool_result" else row["type"], "message": message}


def _blocks(part: Object, skipped: Skipped) -> list[Object]:
    if part.get("thought"):
        skipped[THINKING] += 1
        return []
    if call := as_object(part.get("functionCall")):
        return [call_block(_id_of(call), call.get("name"), call.get("args"))]
    if result := as_object(part.get("functionResponse")):
        response = as_object(result.get("response"))
        text = as_text(response.get("error") or response.get("output", jsonio.dumps(response).decode()))
        return [result_block(_id_of(result), text) | ({"is_error": True} if response.get("error") else {})]
    return text_blocks(part["text"] if "text" in part else left_out("file", skipped))


def _id_of(call_or_result: Object) -> str:
    return as_text(call_or_result.get("id") or call_or_result.get("name"))
