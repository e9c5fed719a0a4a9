"""The recall tool in the library, and behind `previous_response_id`."""

import asyncio
import json
import re

import pytest

from context_proxy import Engine, UsageError
from testbed import replies
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, body_for, call, events, prose, result, turns, user
from tests.support.rig import settings_for
from tests.support.sdks import TOOLS, SdkAgent

NAME = "context_recall"
LONG = [user("The locker code is 90417."), assistant("Noted."), *turns(30), user("Open it.")]
LOOK_UP = Say("Wait.", [("own1", NAME, {"query": "locker code"})])


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_callers_own_loop_has_the_engine_answer_the_tool(provider, tmp_path, protocol, stream):
    settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db", recall={"max_tokens": 0})
    body = {"model": "chat", **body_for(protocol, LONG, tools=TOOLS[protocol])}
    field = "input" if protocol == "responses" else "messages"

    def reply(say):
        whole = replies.whole(protocol, say, 900)
        lines = b"".join(replies.events(protocol, whole)).splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")] if stream else whole

    async def converse(engine):
        async with engine.turn(body, conversation="talk", protocol=protocol) as turn:
            assert NAME not in json.dumps(turn.request)
        async with engine.turn(body, conversation="talk", protocol=protocol, recall_tool=True) as turn:
            assert "90417" not in json.dumps(turn.request)
            with pytest.raises(UsageError, match="look_up"):
                await turn.commit(reply(LOOK_UP))
            assert await turn.look_up(reply(LOOK_UP))
            assert "90417" in json.dumps(turn.request[field][-1])
            assert not await turn.look_up(reply(Say("It is open.")))
            await turn.commit(reply(Say("It is open.")))
        assert [text in json.dumps(turn.messages) for text in ("Wait.", "It is open.", NAME)] == [True, True, False]

        following = {**body, field: [*body[field], *turn.messages, user("Thanks.")]}
        async with engine.turn(following, conversation="talk", protocol=protocol, recall_tool=True) as later:
            assert later.request[field][: len(turn.request[field])] == turn.request[field]

    async def main():
        async with Engine.open(settings) as engine:
            await converse(engine)

    asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
def test_a_joined_response_is_stored_and_followed_under_the_id_that_the_client_saw(start, provider, stream):
    rig = start(recall={"max_tokens": 0})
    client = rig.client(None, "responses", tools=TOOLS["responses"])
    script = [LOOK_UP, Say("It is open."), Say("Good.")]
    provider.answer = lambda _: script.pop(0)
    sent = client.send(LONG, stream=stream)
    response = events(sent)[-1]["response"] if stream else sent.json()
    assert rig.http.get(f"/v1/responses/{response['id']}").json() == response

    before = provider.last.body["input"]
    client.send([user("Thanks.")], previous_response_id=response["id"])
    assert provider.last.body["input"][: len(before)] == before
    assert [provider.last.text.count(text) for text in ("90417", "Wait.", "It is open.")] == [1, 1, 1]


def test_it_is_not_offered_where_several_replies_are_asked_for(start, provider):
    start().client().send(LONG, tools=TOOLS["chat"], n=2)
    assert provider.last.body["tools"] == TOOLS["chat"]


@pytest.mark.parametrize("event", ["pinned", "pruned", "compacted"])
def test_reasoning_that_led_to_a_look_up_is_never_sent_without_its_call(start, provider, event):
    client = SdkAgent(start(recall={"max_tokens": 0}), "responses", stream=False)
    script = [Say("", LOOK_UP.calls, thinking="one"), Say("Shall I?", thinking="two")]
    provider.answer = lambda _: script.pop(0) if script else Say("Done.")
    steps = [message for n in range(24) for message in (call(f"c{n}"), result(f"c{n}", prose(n, 150)))]
    client.send(user("Audit the parts."), *steps[:24])
    if event == "pinned":
        client.send(user("Yes."), *steps[24:])
    elif event == "pruned":
        client.history = [item | {"output": "[cleared]"} if "output" in item else item for item in client.history]
        client.send(user("Go on."))
    else:
        client.send(user("Write a summary of this conversation."))
    assert re.findall(r"signed:\w+|own1", json.dumps(provider.last.body)) == ["signed:two"]
