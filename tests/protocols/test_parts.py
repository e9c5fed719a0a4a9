"""JSON whose size nothing has checked yet."""

import json
import tracemalloc

import pytest

from context_proxy import size_limits
from context_proxy.history.message import Kind, Part
from context_proxy.protocols import base
from context_proxy.protocols.clip import WHOLE_ARGUMENTS, Clip, shorten_arguments
from context_proxy.protocols.parts import arguments_of, read_call
from context_proxy.protocols.responses.compaction import pack
from testbed import replies
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import events, user

DENSE = json.dumps({"rows": [[[[]]]] * 5000})


@pytest.mark.parametrize(
    "read",
    [
        lambda text: read_call(call_id="c1", name="load", arguments=text),
        lambda text: shorten_arguments(text, Clip(100)),
        lambda text: arguments_of(Part(Kind.CALL, text)),
    ],
)
def test_dense_arguments_take_little_more_memory_than_their_text(monkeypatch, read):
    monkeypatch.setattr(size_limits, "MAX_ARGUMENT_VALUES", 1000)
    tracemalloc.start()
    try:
        read(DENSE)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(DENSE)


def test_dense_arguments_are_still_an_object_once_shortened(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_ARGUMENT_VALUES", 1000)
    assert json.loads(shorten_arguments(DENSE, Clip(100)))[WHOLE_ARGUMENTS].startswith('{"rows"')


def test_compaction_items_share_the_limits_on_values_and_on_messages(start, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_VALUES", 100)
    monkeypatch.setattr(base, "MAX_MESSAGES", 25)
    rig = start()

    def post(*lengths):
        items = [pack("cmp_1", [], [user("Go.")] * length) for length in lengths]
        return rig.http.post("/v1/responses", json={"model": "chat", "input": items})

    assert post(20).status_code == 200
    assert post(20, 20).json()["error"]["code"] == "too_many_values"
    assert "holds 26 messages" in post(26).json()["error"]["message"]


def test_a_streamed_call_with_too_many_values_ends_in_an_error_event(start, provider, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_REPLY_VALUES", 1000)
    whole = replies.whole("messages", Say("Go."), 9)
    whole["content"] = [{"type": "tool_use", "id": "c1", "name": "load", "input": {"rows": [0] * 2000}}]
    provider.answer = lambda _: Raw(200, list(replies.events("messages", whole)))
    rig = start()
    last = events(rig.client(protocol="messages").send([user("Go.")], stream=True))[-1]
    assert "over 1,000 JSON values" in last["error"]["message"]
    assert rig.conversations() == []
