"""The windows that servers list, and the limits that replicas share."""

import pytest

from context_proxy.errors import ProxyError
from context_proxy.providers import discovery
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from testbed.provider import error
from tests.support.clients import turns, user
from tests.support.recorder import Recorder
from tests.support.rig import run_on_loop

NAMES_ONLY = {"/v1/models": {"data": [{"id": "llama3.1"}, {"id": "other"}]}}
LOADED_IN_OLLAMA = {"/api/ps": {"models": [{"name": "llama3.1:latest", "context_length": 4096}]}}
IDLE_OLLAMA = {"/api/ps": {"models": []}}


def in_lm_studio(*sizes):
    instances = [{"id": "llama3.1", "config": {"context_length": size}} for size in sizes]
    models = [{"key": "other", "max_context_length": 512}, {"key": "llama3.1", "max_context_length": 131072}]
    return {"/api/v1/models": {"models": [models[0], models[1] | {"loaded_instances": instances}]}, **NAMES_ONLY}


def windows(*states, path="/v1", **route):
    """The window that is found in each state of the server, one after the other."""

    async def find(server):
        providers = Providers([Route(name="chat", api_base=server.url + path, **route)], {})
        found = []
        for server.pages in states:
            found.append(await providers.windows.of(providers.resolve("chat")))
        await providers.close()
        return [window and window.tokens for window in found]

    with Recorder() as server:
        return run_on_loop(find(server))


@pytest.mark.parametrize("model", ["lm_studio/llama3.1", "llama3.1"])
def test_lm_studio_gives_the_size_that_it_loaded(model):
    assert windows(in_lm_studio(), in_lm_studio(8192), model=model) == [131072, 8192]


@pytest.mark.parametrize(
    ("model", "path"), [("ollama_chat/llama3.1", ""), ("ollama/llama3.1", ""), ("llama3.1", "/v1")]
)
def test_ollama_is_asked_again_until_it_has_loaded_the_model(model, path):
    before, after = windows(IDLE_OLLAMA | NAMES_ONLY, LOADED_IN_OLLAMA | NAMES_ONLY, model=model, path=path)
    assert before != after == 4096


def test_an_idle_ollama_gives_the_size_in_the_models_file():
    shown = {"/api/show": {"parameters": 'stop    "<end>"\nnum_ctx    16384'}}
    assert windows(IDLE_OLLAMA | shown, model="ollama_chat/llama3.1", path="") == [16384]


def test_the_servers_figure_wins_over_the_table_and_the_settings_win_over_both():
    listing = {"/v1/models": {"data": [{"id": "gpt-4o", "max_model_len": 9000}]}}
    assert windows({}, model="openai/gpt-4o") == [128000]
    assert windows(listing, model="openai/gpt-4o") == [9000]
    assert windows(listing, model="openai/gpt-4o", context_window=5000) == [5000]
    assert windows(LOADED_IN_OLLAMA, model="ollama_chat/llama3.1", litellm_params={"num_ctx": 32768}) == [32768]


def test_a_request_that_is_refused_unsent_does_not_cost_the_listed_window():
    async def find(server):
        providers = Providers([Route(name="chat", model="llama3.1", api_base=f"{server.url}/v1", forward_key=True)], {})
        target = providers.resolve("chat")
        await providers.windows.of(target)
        with pytest.raises(ProxyError, match="has none"):
            await providers.send(target, "chat", {}, Caller(tenant="keyless"))
        window = await providers.windows.of(target, ask=False)
        await providers.close()
        return window and window.tokens

    with Recorder() as server:
        server.pages = LOADED_IN_OLLAMA | NAMES_ONLY
        assert run_on_loop(find(server)) == 4096


def test_anthropic_is_asked_for_a_model_that_its_first_page_lacks():
    first_page = {"/v1/models": {"data": [{"id": "claude-other", "max_input_tokens": 1000}], "has_more": True}}
    one = {"/v1/models/claude-new": {"id": "claude-new-20270101", "max_input_tokens": 9000}}
    assert windows(first_page | one, model="anthropic/claude-new") == [9000]
    assert windows(first_page, model="anthropic/claude-new") == [None]


def test_each_caller_gets_the_window_that_is_listed_to_its_own_key(start):
    sizes = {"Bearer key-a": 1000, "Bearer key-b": 100_000}

    def listing(headers):
        size = sizes.get(headers.get("authorization"))
        return {"data": [{"id": "new", "context_length": size}]} if size else 401

    with Recorder({"/v1/models": listing}) as server:
        rig = start(
            model="openai/new", api_base=f"{server.url}/v1", api_key=None, forward_key=True, context_window=None
        )
        body = {"model": "chat", "messages": [*turns(30), user("Go on.")]}
        replies = [
            rig.http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer key-{name}"})
            for name in "cabca"
        ]
    assert [reply.headers["x-context-action"] == "compressed" for reply in replies] == [False, True, False, False, True]
    assert sum(request.path == "/v1/models" for request in server.received) == 3


def test_the_store_is_not_asked_for_limits_at_every_turn(start, monkeypatch):
    reads, read_limits = [], discovery.read_limits
    monkeypatch.setattr(discovery, "_REREAD_SECONDS", 3600)
    monkeypatch.setattr(discovery, "read_limits", lambda *given: reads.append(given) or read_limits(*given))
    client = start().client()
    for _ in range(3):
        client.say("Hello.")
    assert len(reads) == 1


@pytest.mark.parametrize(("reread_seconds", "refusals"), [(0, 0), (3600, 1)], ids=["in time", "at a refusal"])
def test_a_replica_takes_up_what_another_has_learned(start, provider, monkeypatch, caplog, reread_seconds, refusals):
    monkeypatch.setattr(discovery, "_REREAD_SECONDS", reread_seconds)
    provider.window, answer = None, provider.answer
    provider.answer = lambda seen: error(400, "Input is too long") if seen.tokens > 700 else answer(seen)
    first, second = start(context_window=None), start(context_window=None)
    second.client("early").say("Hello.")
    long = [*turns(60), user("Next.")]

    first.client("one").send(long)
    provider.seen.clear()
    second.client("two").send(long)
    assert sum(seen.refused for seen in provider.chats) == refusals
    assert caplog.text.count("its refusal had no numbers") == 1
