"""`Engine`, as a program uses it. The manual's examples run in tests/test_docs.py."""

import asyncio
import copy
import subprocess
import sys
from functools import wraps
from pathlib import Path

import anthropic
import openai
import pytest

import context_proxy
from context_proxy import ContextLengthError, Engine, ProxyError, UsageError
from testbed import replies
from testbed.replies import Say
from tests.support.clients import MARKER, PATHS, assistant, body_for, call, prose, result, turns, user
from tests.support.rig import settings_for

LONG = [user("The locker code is 90417."), assistant("Noted."), *turns(30), user("Locker code?")]
REPLY = replies.whole("chat", Say("Understood."), 0)


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def settings(provider, tmp_path):
    return settings_for(provider, f"sqlite:///{tmp_path}/store.db")


def chat(*messages):
    return {"model": "chat", "messages": list(messages)}


@pytest.mark.parametrize("protocol", PATHS)
@in_a_loop
async def test_a_turn_is_what_the_proxy_would_forward_and_the_main_model_is_never_called(
    settings, start, provider, protocol
):
    body = {"model": "chat", **body_for(protocol, LONG)}
    async with Engine.open(settings) as engine, engine.turn(body, conversation="talk", protocol=protocol) as turn:
        assert provider.chats == []
    headers = start().client(protocol=protocol).send(LONG).headers
    assert {**turn.request, "model": "mock"} == provider.last.body
    assert (turn.request["model"], turn.model) == ("chat", "openai/mock")
    assert [turn.action, str(turn.original_tokens), str(turn.forwarded_tokens)] == [
        headers[f"x-context-{name}"] for name in ("action", "original-tokens", "forwarded-tokens")
    ]
    assert all(text in provider.last.text for text in (MARKER, "90417"))


@in_a_loop
async def test_it_shares_a_store_with_a_running_proxy_as_the_caller_with_no_key(settings, start):
    rig = start()
    rig.client().send([user("One.")])
    async with Engine.open(settings) as engine:
        async with engine.turn(chat(user("Two.")), conversation="talk") as turn:
            await turn.commit(REPLY)
        async with engine.turn(chat(user("Mine.")), conversation="talk", tenant="other") as turn:
            assert turn.request["messages"] == [user("Mine.")]
    assert rig.export() == [user("One."), assistant("Understood."), user("Two."), assistant("Understood.")]


@in_a_loop
async def test_a_turn_that_fails_stores_nothing_and_frees_its_conversation(settings):
    async with Engine.open(settings) as engine:
        with pytest.raises(ZeroDivisionError):
            async with engine.turn(chat(user("Lost.")), conversation="talk") as failed:
                raise ZeroDivisionError
        with pytest.raises(UsageError, match="inside its"):
            await failed.commit(REPLY)
        async with engine.turn(chat(user("One.")), conversation="talk") as turn:
            assert turn.request["messages"] == [user("One.")]
            await turn.commit(REPLY)
            with pytest.raises(UsageError, match="once"):
                await turn.commit(REPLY)


@in_a_loop
async def test_a_commit_frees_the_conversation_and_stores_none_of_the_sdks_own_fields(settings, provider):
    provider.answer = lambda _: Say("", [("c1", "look", {"at": "it"})])
    tools = [{"type": "function", "function": {"name": "look", "strict": True, "parameters": {}}}]
    client = openai.AsyncOpenAI(base_url=provider.url, api_key="any")
    async with client, Engine.open(settings) as engine, engine.turn(chat(user("Look.")), conversation="talk") as turn:
        async with client.chat.completions.stream(**turn.request, tools=tools) as stream:
            await turn.commit((await stream.get_final_completion()).model_dump())
        async with asyncio.timeout(5), engine.turn(chat(result("c1", "Found.")), conversation="talk") as inner:
            assert inner.request["messages"][1] == call("c1")


@in_a_loop
async def test_neither_the_callers_body_nor_the_request_is_shared_with_the_engine(settings):
    body = chat(*copy.deepcopy(LONG))
    async with Engine.open(settings) as engine:
        async with engine.turn(body, conversation="talk") as turn:
            for message in turn.request["messages"]:
                message["content"] = "Changed by an SDK."
            assert body == chat(*LONG)
            await turn.commit(REPLY)
        async with engine.turn(chat(*LONG), conversation="talk") as turn:
            assert "Changed" not in str(turn.request)


@in_a_loop
async def test_content_never_joins_the_conversations_of_two_users(settings):
    async def name_for(person, *messages):
        async with engine.turn(chat(*messages), user=person) as turn:
            await turn.commit(REPLY)
        return turn.conversation

    async with Engine.open(settings) as engine:
        ann = await name_for("ann", *LONG)
        later = [*LONG, assistant("Understood."), user("More.")]
        assert await name_for("bob", *later) != ann
        assert await name_for("ann", *later) == ann
    async with Engine.open(settings) as engine:
        assert await name_for("ann", *later, assistant("Understood."), user("Again.")) == ann


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PATHS)
@in_a_loop
async def test_each_sdks_replies_and_events_are_committed_as_they_are(settings, provider, protocol, stream):
    provider.answer = lambda _: Say("Let me look.", [("c1", "look", {"at": "it"})])
    if protocol == "messages":
        client = anthropic.AsyncAnthropic(base_url=provider.url.removesuffix("/v1"), api_key="any")
        create = client.messages.create
    else:
        client = openai.AsyncOpenAI(base_url=provider.url, api_key="any")
        create = client.chat.completions.create if protocol == "chat" else client.responses.create
    body = {"model": "chat", **body_for(protocol, [user("Look.")], stream=stream)}
    async with client, Engine.open(settings) as engine:
        async with engine.turn(body, conversation="talk", protocol=protocol) as turn:
            reply = await create(**turn.request)
            await turn.commit([event async for event in reply] if stream else reply)
        body = {"model": "chat", **body_for(protocol, [result("c1", "Found.")])}
        async with engine.turn(body, conversation="talk", protocol=protocol) as turn:
            await create(**turn.request)
    assert [(line.text, line.calls) for line in provider.last.lines] == [
        ("Look.", []),
        ("Let me look.", ["c1"]),
        ("Found.", []),
    ]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (assistant("Only the message."), "not a whole response of the 'chat' protocol"),
        (replies.whole("messages", Say("Other protocol."), 9), "not a whole response"),
        ([{"choices": [{"index": 0, "delta": {"content": "Half"}}]}], "before the model had finished"),
        ({"choices": [{"message": {"content": 5}}]}, "valid message"),
        ({"choices": {1, 2}}, r"holds \{1, 2\}"),
    ],
)
@in_a_loop
async def test_what_is_not_a_reply_is_refused_by_name_and_the_turn_stays_open(settings, reply, message):
    async with Engine.open(settings) as engine, engine.turn(chat(user("One.")), conversation="talk") as turn:
        with pytest.raises(ProxyError, match=message):
            await turn.commit(reply)
        await turn.commit(REPLY)


@pytest.mark.parametrize(
    ("body", "options", "error", "message"),
    [
        (chat(user(prose(1, 5000))), {}, ContextLengthError, "window of 2000"),
        ({**chat(user("Hi.")), "model": "other"}, {}, ProxyError, "No route serves"),
        (chat(), {}, ProxyError, "'messages' must be"),
        (chat(user("Hi.")), {"protocol": "gemini"}, ProxyError, "'protocol' must be"),
        (chat(user("Hi.")), {"conversation": 7}, ProxyError, "'conversation' must be a string"),
    ],
)
@in_a_loop
async def test_a_bad_request_is_named(settings, body, options, error, message):
    async with Engine.open(settings) as engine:
        with pytest.raises(error, match=message):
            async with engine.turn(body, **options):
                pytest.fail("the turn was opened")


@in_a_loop
async def test_a_wrong_setting_is_named(settings):
    with pytest.raises(UsageError, match="Did you mean 'retention_days'"):
        async with Engine.open({**settings, "retention_day": 3}):
            pytest.fail("the engine was opened")


def test_it_imports_no_web_server_and_leaves_the_environment_alone(settings):
    program = f"""
import asyncio, logging, os, sys
before = dict(os.environ)
from context_proxy import Engine
async def main():
    async with Engine.open({settings!r}) as engine, engine.turn({chat(*LONG)!r}) as turn:
        print(turn.action)
asyncio.run(main())
print(os.environ == before, logging.root.handlers)
print([name for name in ("starlette", "uvicorn", "litellm", "prometheus_client") if name in sys.modules])
"""
    run = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (run.stdout.split("\n"), run.stderr) == (["compressed", "True []", "[]", ""], "")


def test_the_public_names_are_those_that_the_manual_promises():
    promises = (Path(__file__).parents[2] / "docs/promises.md").read_text()
    for name in context_proxy.__all__:
        assert getattr(context_proxy, name)
        assert f"`{name}`" in promises
