"""The provider's key never reaches the client."""

import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.providers.redaction import without_keys
from context_proxy.providers.routes import resolve
from context_proxy.providers.upstream import Caller, UpstreamResponse
from context_proxy.settings.schema import Route
from testbed import replies
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import PATHS, body_for, user
from tests.support.recorder import Recorder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own models

KEY = "op-op-Zq7x/K2m9Lw4T"
BYPASS = {"x-context-bypass": "true"}


def post(rig, protocol, headers=None, words="Hi.", **fields):
    body = {"model": "chat", **body_for(protocol, [user(words)], **fields)}
    return rig.http.post(PATHS[protocol], json=body, headers=headers)


@pytest.mark.parametrize("headers", [{}, BYPASS], ids=["turn", "bypass"])
@pytest.mark.parametrize("transport", ["direct", "litellm"])
@pytest.mark.parametrize("protocol", PATHS)
def test_it_is_removed_from_a_body_a_header_and_a_split_event(start, provider, protocol, transport, headers):
    rig = start(api_key=KEY, transport=transport, protocols=[protocol])
    whole = replies.whole(protocol, Say(KEY), 1)
    provider.answer = lambda _: Raw(200, whole, {"x-ratelimit-key": f"Bearer {KEY}"})
    response = post(rig, protocol, headers)
    assert "[key removed]" in response.text
    assert "K2m9" not in f"{response.text} {response.headers}"

    events = b"".join(replies.events(protocol, replies.whole(protocol, Say("Q"), 1)))
    first, *rest = events.replace(b'"Q"', json.dumps(KEY).encode()).split(b"K2m9")
    provider.answer = lambda _: Raw(200, [first, *(b"K2m9" + piece for piece in rest)])
    response = post(rig, protocol, headers, stream=True)
    assert "[key removed]" in response.text
    assert "K2m9" not in response.text


@pytest.mark.parametrize("path", ["embeddings", "moderations", "files"])
def test_it_is_removed_from_replies_that_are_no_conversation(start, path):
    with Recorder({f"/v1/{path}": {"error": f"Bad key {KEY}"}}) as server:
        rig = start({"passthrough": "chat"}, api_key=KEY, api_base=f"{server.url}/v1")
        response = rig.http.post(f"/v1/{path}", json={"model": "chat", "input": "Hi."})
    assert response.json() == {"error": "Bad key [key removed]"}


def test_so_is_a_key_in_the_settings_or_the_address_and_one_that_json_escapes(start, provider):
    provider.answer = lambda _: Raw(200, json.dumps({"error": f"{KEY} in-query-7781"}).replace("/", "\\/"))
    rig = start(api_key=KEY, api_base=f"{provider.url}?key=in-query-7781")
    assert post(rig, "chat", BYPASS).json() == {"error": "[key removed] [key removed]"}
    target = resolve(Route(name="chat", model="gemini/m"), "chat", {"GEMINI_API_KEY": "from-env-1234"})
    assert target.secrets == (b"from-env-1234",)


def test_a_key_in_the_address_is_removed_from_litellms_errors(start, provider):
    provider.answer = lambda _: Raw(400, {"error": {"message": "Bad key in-query-7781"}})
    rig = start(api_base=f"{provider.url}/chat/completions?key=in-query-7781", protocols=["chat"])
    assert "Bad key [key removed]" in post(rig, "messages").text


@pytest.mark.parametrize("key", ["lm-studio", "not-needed", "sk-no-key-required", "EMPTY", "password"])
def test_a_placeholder_stays(start, provider, key):
    provider.answer = lambda _: Say(f"Set the key to {key}.")
    assert key in post(start(api_key=key), "chat").text


def test_a_key_that_the_request_holds_stays_and_so_does_a_callers_own_outside_errors(start, provider):
    provider.answer = lambda _: Say(f"Writing {KEY} back.")
    rig = start(api_key=KEY, routes=[{"name": "own", "model": "openai/m", "forward_key": True, "api_key": None}])
    assert KEY in post(rig, "chat", words=f"My .env has {KEY}").text
    own = {"authorization": f"Bearer {KEY}"}
    assert KEY in post(rig, "chat", own, model="own").text
    provider.answer = lambda _: Raw(401, {"error": {"message": KEY}})
    assert KEY not in post(rig, "chat", own, model="own").text


PIECES = st.sampled_from([KEY.encode(), b"op-", b"op-op-Zq", b"o", b"data: ", b"\n\n", b"\xff"])


@given(st.lists(PIECES).map(b"".join), st.lists(st.integers(0, 200)))
def test_however_a_stream_is_cut_only_the_key_goes_and_no_whole_event_waits(data, cuts):
    target = resolve(Route(name="chat", model="openai/m", api_key=KEY), "chat", {})
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    received = []

    def clean(sent):
        return sent.replace(KEY.encode(), b"[key removed]")

    async def chunks():
        for start, end in pairwise(edges):
            yield data[start:end]
            if data[:end].endswith(b"\n"):
                assert b"".join(received) == clean(data[:end])

    async def read():
        async for chunk in without_keys(UpstreamResponse(200, [], chunks=chunks()), target, Caller(""), {}).chunks:
            received.append(chunk)

    asyncio.run(read())
    assert b"".join(received) == clean(data)
