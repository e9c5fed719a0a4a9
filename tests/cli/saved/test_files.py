import io
import json
import zipfile

import pytest

from context_proxy.cli.saved.files import read_saved
from context_proxy.errors import UsageError
from tests.support.saved import chatgpt_chat, code_row, jsonl, node, outline, read


def chats(chat_id):
    return json.dumps([chatgpt_chat(chat_id, node("user", "Well?"))])


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


EXPORT = zipped(
    {
        "export/conversations-001.json": chats("b"),
        "export/conversations-000.json": chats("a"),
        "export/conversations-002.zip": zipped({"conversations.json": chats("c")}),
        "export/shared_conversations.json": "[5]",
        "__MACOSX/export/._conversations-000.json": b"\0\5",
    }
)


def test_an_export_is_read_as_a_zip_and_as_a_folder(tmp_path):
    zipfile.ZipFile(io.BytesIO(EXPORT)).extractall(tmp_path / "unpacked")
    for found, skipped in (read(tmp_path, EXPORT), read_saved(tmp_path / "unpacked")):
        assert ([one.id for one in found], skipped) == (["a", "b", "c"], {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_from_windows_with_a_broken_line(tmp_path, encoding):
    first, second = jsonl([code_row("a", None, "user", "Olé\u2028.")]), jsonl([code_row("b", "a", "assistant", "Sí.")])
    (one,), skipped = read(tmp_path, f"{first}{second[:30]}\n{second}".replace("\n", "\r\n").encode(encoding))
    assert (outline(one), sum(skipped.values())) == (["user: Olé\u2028.", "assistant: Sí."], 1)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (EXPORT[:-40], "Cannot unpack .*saved"),
        (zipped({"chat.html": ""}), "saved is not an export"),
        (zipped({"conversations.json": chats("a")[:-9]}), "saved/conversations.json:1: not valid JSON"),
        (jsonl([{"type": "turn.started", "turn": 1}] * 2), "saved:1: this is not a conv.* fields here are: type, turn"),
        ({"sessionId": "s", "messages": [{"type": "gemini", "content": "Hi."}]}, "nothing has a 'role'"),
        ([{"header": "Gemini Apps", "time": ""}], "fields here are: header, time. It must be .* ChatGPT"),
        ({"type": "summary", "leafUuid": "a"}, "saved holds no messages.\nSkipped:\n +1  rows of type summary"),
    ],
    ids=["cut zip", "other zip", "cut export", "other log", "other session", "other export", "no messages"],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(tmp_path, content, problem):
    with pytest.raises(UsageError, match=problem):
        read(tmp_path, content)
