"""A model that copies the proxy's notes into its calls."""

import asyncio
import json
import re

import pytest

from context_proxy import Engine, ProxyError
from testbed import replies
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, call, events, prose, result, user
from tests.support.rig import settings_for
from tests.support.sdks import CLIENT_KEY, TOOLS, SdkAgent

FILE = f"{prose(1, 400)} The middle of it. {prose(2, 400)}"
STEPS = [message for n in range(7) for message in (call(f"c{n}"), result(f"c{n}", prose(n, 300)))]
RUN = [user("Copy the file."), call("w", arguments={"content": prose(3, 9000)}), result("w", "Written.")]
NOTE = r"\[\.\.\. \d+ characters left out \.\.\.\]"
TOLD = "was run or shown"

every_protocol = pytest.mark.parametrize("protocol", PATHS)


@pytest.fixture
def rig(start, provider):
    provider.window = 8000
    return start(context_window=8000, recall={"max_tokens": 0})


def marker_in(seen):
    return re.search(NOTE, json.dumps(seen.body))[0]


def writing(text, **manner):
    return Say("Writing.", [("copy", "look", {"content": f"start\n{text}\nend"})], **manner)


def copying_until_told(seen):
    return writing("all of it") if TOLD in seen.lines[-1].text else writing(marker_in(seen), pace=0.002)


@every_protocol
def test_the_model_is_asked_again_with_the_way_to_the_text(rig, provider, protocol):
    def answer(seen):
        if way := re.search(r'Read the whole text with (\w+)\(ref="(\w+)"', seen.lines[-1].text):
            return Say("", [("own", way[1], {"ref": way[2]})])
        return writing("all of it") if TOLD in seen.text else writing(marker_in(seen))

    provider.answer, client = answer, SdkAgent(rig, protocol, False)
    got = client.send(*RUN)
    assert (got.text, got.calls, len(provider.chats)) == ("Writing.", ["copy"], 3)
    assert prose(3, 100) in provider.last.lines[-1].text
    assert "left out" not in json.dumps([got.whole, rig.export()])
    client.send(result("copy", "Written."))
    assert not any(seen.refused for seen in provider.seen)


@every_protocol
def test_a_stream_ends_before_the_call_does_and_its_retry_is_put_right(rig, provider, protocol):
    provider.answer = copying_until_told
    plain = rig.client(protocol=protocol, key=CLIENT_KEY)
    response = plain.send(RUN, tools=TOOLS[protocol], stream=True)
    assert "start" in response.text and "error" in events(response)[-1]
    assert not re.search(r'nend|"finish_reason": ?"|message_stop|response.completed', response.text)
    assert rig.conversations() == []

    client = SdkAgent(rig, protocol, True)
    got = client.send(*RUN)
    assert (got.text, got.calls, "left out" in json.dumps(got.whole)) == ("Writing.", ["copy"], False)

    provider.answer = lambda _: Say("Live " * 500, pace=0.02)
    request = plain.request([*RUN, assistant("Ok."), user("On.")], stream=True)
    with rig.http.stream(**request) as response:
        assert any("Live" in line for line in response.iter_lines())
        assert len(rig.ledger()) == 1


@every_protocol
def test_a_stream_of_which_the_client_has_nothing_is_taken_back(rig, provider, protocol):
    def at_once(seen):
        return Raw(200, [b"".join(replies.events(protocol, replies.whole(protocol, copying_until_told(seen), 9)))])

    provider.answer = at_once
    got = SdkAgent(rig, protocol, True).send(*RUN)
    assert (got.text, "all of it" in json.dumps(got.whole)) == ("Writing.", True)


@every_protocol
@pytest.mark.parametrize("fits", [True, False])
def test_without_the_tool_it_gets_the_text_if_that_fits(start, provider, protocol, fits):
    provider.window, provider.answer = 3000, copying_until_told
    rig = start(context_window=3000, recall={"max_tokens": 0, "tool": "never"})
    run = [user("Copy the file."), call("r"), result("r", FILE), *STEPS] if fits else RUN
    assert "left out" not in json.dumps(SdkAgent(rig, protocol, False).send(*run).whole)
    told = provider.last.lines[-1].text
    assert (FILE in told, "from its source" in told, "context_recall" in told) == (fits, not fits, False)
    shown = rig.http.get("/context/conversations/talk/requests/1/prompt")
    assert TOLD in shown.text
    assert not any(seen.refused for seen in provider.seen)


@every_protocol
def test_a_model_that_goes_on_copying_gets_no_call_through(rig, provider, protocol):
    provider.answer = lambda _: writing("[... 12 characters left out ...]")
    response = rig.client(protocol=protocol).post(RUN, tools=TOOLS[protocol])
    assert (response.status_code, len(provider.chats), rig.conversations()) == (502, 3, [])


@every_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_own_words_are_no_marker(rig, provider, protocol, stream):
    source = "[... 12 characters left out ...] [image left out]"
    run = [*RUN, assistant("[Details left out.]"), user("Edit the tests."), call("r"), result("r", source)]
    written = f"{source} [... 13 characters left out ...] [Details left out.] [file left out]"
    provider.answer = lambda seen: Say(marker_in(seen), writing(written).calls)
    assert SdkAgent(rig, protocol, stream).send(*run).calls == ["copy"]
    assert len(provider.chats) == 1

    provider.answer = copying_until_told
    SdkAgent(rig, protocol, False).send(*run, assistant(f"I see {marker_in(provider.last)}."), user("Go on."))
    assert TOLD in provider.last.text


@every_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_in_plain_text_is_guarded_too(rig, provider, protocol, stream):
    def answer(seen):
        return Say(f"<write>{'all of it' if TOLD in seen.text else marker_in(seen)}</write>", pace=0.002)

    provider.answer = answer
    run = [user("Copy it."), assistant("<read>a</read>"), user(f"[read for 'a'] Result:\n{prose(3, 9000)}")]
    text = rig.client(protocol=protocol).send(run, stream=stream).text
    assert ("</write>" in text, "all of it" in text) == (not stream, not stream)


def test_the_library_asks_again_and_commits_no_copy(provider, tmp_path):
    async def play():
        async with (
            Engine.open(settings_for(provider, f"sqlite:///{tmp_path}/store.db")) as engine,
            engine.turn({"model": "chat", "messages": RUN, "tools": TOOLS["chat"]}) as turn,
        ):
            copy = replies.whole("chat", writing(re.search(NOTE, json.dumps(turn.request))[0]), 0)
            with pytest.raises(ProxyError, match="look_up"):
                await turn.commit(copy)
            assert await turn.look_up(copy)
            assert TOLD in turn.request["messages"][-1]["content"]
            await turn.commit(replies.whole("chat", Say("Done."), 0))
            return turn.messages

    assert asyncio.run(play()) == [assistant("Done.")]
