"""When the proxy's own calls are made, how many at once, and how long each may take."""

import asyncio
import time
from contextlib import suppress
from email.utils import formatdate

import pytest
from aiohttp import web

from context_proxy.concurrency import tasks
from context_proxy.providers.helper_model import HelperModels, ModelDownError, Purpose
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from context_proxy.telemetry.logs import DegradedMode, LogObserver
from testbed.provider import error, note_tags
from tests.support.clients import turns, user

LONG = [*turns(30), user("Next.")]
TOKEN = "sk-ant-oat01-dummy"


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    """So that only what the provider has said keeps a call from being made."""
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0)


def action(rig, name, key, **headers):
    headers |= {"x-conversation-id": name, "authorization": "Bearer team-key-12345678", "x-provider-key": key}
    reply = rig.http.post("/v1/chat/completions", json={"model": "chat", "messages": LONG}, headers=headers)
    rig.settle()
    return reply.raise_for_status().headers["x-context-action"]


@pytest.mark.parametrize(
    ("refusal", "key", "headers", "rests", "advises"),
    [
        (error(401, "No."), "sk-one", {}, True, True),
        (error(403, "No."), "sk-one", {}, True, True),
        (error(429, "Error"), TOKEN, {}, True, True),
        (error(429, "Error"), "eyJ.dummy", {"chatgpt-account-id": "1"}, True, True),
        (error(429, "Slow down."), "sk-one", {}, False, False),
        (error(429, "Slow down.", retry_after="0"), TOKEN, {}, False, False),
        (error(403, "Your input was flagged."), "sk-one", {}, False, False),
        (error(503, "Later.", retry_after=formatdate(time.time() + 86400, usegmt=True)), "sk-one", {}, True, False),
    ],
    ids=["401", "403", "claude", "chatgpt", "a key's 429", "with retry-after", "moderation", "a date"],
)
def test_a_refused_credential_is_not_used_again_and_others_are(
    start, provider, caplog, refusal, key, headers, rests, advises
):
    auth = {"keys": [{"name": "team", "key": "team-key-12345678"}]}
    rig = start({"auth": auth}, api_key=None, forward_key=True)
    provider.summarise = lambda _: refusal
    assert action(rig, "one", key, **headers) == "degraded"
    provider.summarise = note_tags
    assert action(rig, "two", key, **headers) == ("degraded" if rests else "compressed")
    assert action(rig, "three", "sk-another") == "compressed"
    assert "summariser_failure" in caplog.text
    assert ("summary.route" in caplog.text) == advises


def test_the_embedding_route_is_left_alone_for_as_long_as_it_asks(start, provider, monkeypatch):
    asked = []

    async def limited(texts):
        asked.append(texts)
        return web.json_response({}, status=429, headers={"Retry-After": "600"})

    monkeypatch.setattr(provider, "_embeddings", limited)
    rig = start(routes=[{"name": "embed", "model": "openai/embed"}], recall={"embedding_route": "embed"})
    for name in ("one", "two", "three"):
        rig.client(name).send(LONG)
        rig.settle()
    assert len(asked) == 1


class Clock(asyncio.SelectorEventLoop):
    """A loop on which waiting takes no time."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._selector.select = self._skip

    def _skip(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


def play(scenario):
    route = Route(name="local", model="openai/local", api_base="http://127.0.0.1:9/v1", timeout=300)
    helpers = HelperModels(Providers([route], {}), profiles=None, observer=LogObserver(), concurrency=8)
    purpose = Purpose(DegradedMode.SUMMARISER, warning="", remedy="", slot_share=1)
    with asyncio.Runner(loop_factory=Clock) as runner:
        return runner.run(scenario(helpers.available(purpose, "local", Caller("team"))))


def test_the_time_allowed_doubles_up_to_the_routes_timeout():
    async def scenario(model):
        ends = []
        for _ in range(6):
            with suppress(ModelDownError):
                async with model.timed(60):
                    await asyncio.sleep(10_000)
            ends.append(asyncio.get_running_loop().time())
        return ends

    assert play(scenario) == [60, 180, 420, 720, 1020, 1320]


@pytest.mark.parametrize(("server_slots", "most"), [(1, range(1, 4)), (100, [8])])
def test_a_server_is_sent_as_many_calls_as_it_keeps_up_with_and_none_times_out(server_slots, most):
    async def scenario(model):
        server, sent, counts = asyncio.Semaphore(server_slots), set(), []

        async def one(number):
            async with model.slot(), model.timed(60):
                sent.add(number)
                counts.append(len(sent))
                async with server:
                    await asyncio.sleep(40)
                sent.remove(number)

        await asyncio.gather(*map(one, range(40)))
        return max(counts)

    assert play(scenario) in most
