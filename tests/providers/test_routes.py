"""A route's prompt and key reach its own provider alone."""

import asyncio
import os
from contextlib import suppress

import httpx
import pytest
import respx

from context_proxy.cli.check import _describe_key
from context_proxy.errors import ProxyError
from context_proxy.providers.routes import Providers, holds_keys, resolve
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from tests.support.clients import PATHS, body_for, user
from tests.support.recorder import Recorder
from tests.support.rig import run_on_loop

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own models

OTHERS_KEYS = {"OPENAI_API_KEY": "the-key-for-openai", "ANTHROPIC_API_KEY": "the-key-for-anthropic"}
OTHERS_HOSTS = ("api.openai.com", "api.anthropic.com")
AWS = {"aws_access_key_id": "id", "aws_secret_access_key": "secret", "aws_region_name": "us-east-1"}
ROUTES = {
    "shop.openai.azure.com": {"model": "azure/prod", "api_key": "own-key"},  # its address is in a variable
    "bedrock-runtime.us-east-1.amazonaws.com": {
        "model": "bedrock/anthropic.claude-3-haiku-20240307-v1:0",
        "litellm_params": AWS,
    },
    "generativelanguage.googleapis.com": {"model": "gemini/gemini-2.5-flash", "api_key": "own-key"},
    "api.mistral.ai": {"model": "mistral/mistral-small-latest", "api_key": "own-key"},
    "api.deepseek.com": {"model": "deepseek/deepseek-chat", "api_key": "own-key"},
    "localhost": {"model": "ollama_chat/llama3"},
}
# These sign in by themselves.
NOT_CALLED_BY_KEY = ("github_copilot", "chatgpt")


@pytest.fixture
def sent(monkeypatch, dead_end):
    """Sends one request through LiteLLM, and returns the HTTP requests that it made."""
    for name, value in {**OTHERS_KEYS, "AZURE_API_BASE": "https://shop.openai.azure.com"}.items():
        monkeypatch.setenv(name, value)

    async def send(route, protocol):
        providers = Providers([Route(name="chat", transport="litellm", **route)], os.environ)
        body = {"input": "Hi."} if protocol == "embeddings" else body_for(protocol, [user("Hi.")])
        with suppress(ProxyError):
            await providers.send(providers.resolve("chat"), protocol, body, Caller("tenant"))

    with respx.mock(assert_all_called=False) as router:
        router.route().respond(401, json={"error": {"message": "No."}})

        def sent(route, protocol):
            router.calls.clear()
            dead_end.clear()
            run_on_loop(send(route, protocol))
            tunnels = [httpx.Request("POST", f"https://{tunnel.path}") for tunnel in dead_end]
            return [call.request for call in router.calls] + tunnels

        yield sent


def has_anothers_key(request):
    return any(key in f"{request.url} {request.headers.raw}" for key in OTHERS_KEYS.values())


@pytest.mark.parametrize("host", ROUTES)
@pytest.mark.parametrize("protocols", [None, ["responses"], ["messages"], ["chat", "responses"]], ids=str)
def test_whatever_protocols_a_route_lists_it_stays_with_its_vendor(sent, host, protocols):
    for protocol in PATHS:
        requests = sent({**ROUTES[host], "protocols": protocols}, protocol)
        assert {request.url.host for request in requests} == {host}, protocol
        assert not any(map(has_anothers_key, requests))


def test_no_compatible_provider_that_lacks_a_key_or_an_address_falls_back_on_openai(sent):
    async def load():
        return await asyncio.shield(Providers([], {})._litellm.load())

    names = {*run_on_loop(load()).openai_compatible_providers, "mistral", "azure_ai"} - set(NOT_CALLED_BY_KEY)
    requests = {
        (name, protocol): sent({"model": f"{name}/some-model"}, protocol)
        for name in sorted(names)
        for protocol in ("chat", "embeddings")
    }
    assert sum(map(bool, requests.values())) > len(names) // 2
    astray = [
        case
        for case, made in requests.items()
        if any(has_anothers_key(request) or request.url.host in OTHERS_HOSTS for request in made)
    ]
    assert astray == []


def test_a_providers_own_variable_is_still_used(sent, monkeypatch):
    monkeypatch.setenv("DEEPINFRA_API_KEY", "the-key-for-deepinfra")
    (request,) = sent({"model": "deepinfra/some-model"}, "chat")
    assert request.headers["authorization"] == "Bearer the-key-for-deepinfra"


def test_a_server_with_no_address_is_named(start):
    refusal = start(model="hosted_vllm/some-model", api_base=None, protocols=None).client().post([user("Hi.")])
    assert "Give it an api_base" in refusal.json()["error"]["message"]


# OPENAI_API_KEY and ANTHROPIC_API_KEY go only to their vendor's address, or to the one in its base-URL variable.

KEYS = {name: f"vendors-own-{name}" for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")}
MODELS = """
    llama3 gpt-4o claude-sonnet-4-5 openai/m anthropic/m custom_openai/m text-completion-openai/m aiohttp_openai/m
    anthropic_text/m openai_like/m hosted_vllm/m litellm_proxy/m deepseek/m together_ai/m nvidia_nim/m minimax/m
    nebius/m wandb/m volcengine/m baseten/m dashscope/m tencent/m opencode/m
    mistral/m azure_ai/m azure_ai/claude-x ollama_chat/ft:gpt-3.5-turbo gemini/ft:davinci-002 cohere/m
"""


@pytest.fixture
def server(monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    with Recorder() as server:
        yield server


def ask_in_every_way(**route):
    async def ask():
        providers = Providers([Route(name="chat", **route)], os.environ)
        target = providers.resolve("chat")
        await providers.windows.of(target)
        for protocol in (*PATHS, "embeddings"):
            body = {"input": "Hi."} if protocol == "embeddings" else body_for(protocol, [user("Hi.")])
            with suppress(ProxyError):
                await providers.send(target, protocol, body, Caller("tenant"))
        await providers.close()

    run_on_loop(ask())


@pytest.mark.parametrize("model", MODELS.split())
def test_a_server_of_ones_own_gets_no_vendors_key(server, model):
    base = f"{server.url}/v1"
    ask_in_every_way(model=model, api_base=base)
    ask_in_every_way(model=model, api_base=base, transport="litellm")
    ask_in_every_way(model=model, api_base=base, litellm_params={"api_key": None})
    assert server.posts
    assert [one.path for one in server.received if "vendors-own" in str(one)] == []


@pytest.mark.parametrize("name", ["api_base", "base_url"])
@pytest.mark.parametrize(
    ("model", "variable"), [("openai/m", "OPENAI_BASE_URL"), ("anthropic/m", "ANTHROPIC_BASE_URL")]
)
def test_an_address_in_litellm_params_counts_too(server, monkeypatch, model, variable, name):
    with Recorder() as named:
        monkeypatch.setenv(variable, f"{named.url}/v1")
        ask_in_every_way(model=model, api_base=f"{named.url}/v1", litellm_params={name: f"{server.url}/v1"})
    assert server.posts
    assert "vendors-own" not in str(server.received)


@pytest.mark.parametrize("transport", ["direct", "litellm"])
@pytest.mark.parametrize(
    ("model", "variable"), [("openai/m", "OPENAI_BASE_URL"), ("anthropic/m", "ANTHROPIC_BASE_URL")]
)
def test_the_address_in_the_vendors_variable_gets_its_key(server, monkeypatch, model, variable, transport):
    monkeypatch.setenv(variable, server.url)
    ask_in_every_way(model=model, api_base=f"{server.url}/v1/", transport=transport)
    assert server.posts
    assert all(KEYS[variable.replace("BASE_URL", "API_KEY")] in str(one.headers) for one in server.posts)


@pytest.mark.parametrize(
    ("params", "is_key"), [({"extra_headers": {"Authorization": "Bearer 1234"}}, True), ({"max_tokens": 100}, False)]
)
def test_the_start_up_check_finds_a_key_among_litellms_parameters(params, is_key):
    route = Route(name="chat", model="openai/m", api_base="http://127.0.0.1:1/v1", litellm_params=params)
    assert holds_keys(route, {}) == is_key


@pytest.mark.parametrize(
    ("api_base", "is_sent"),
    [
        (None, True),
        ("https://api.openai.com/v1/chat/completions", True),
        ("https://eu.api.openai.com:443/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://gateway.example/openai/v1", True),
        ("https://gateway.example/groq/v1", False),
    ],
)
def test_the_start_up_check_and_the_key_line_agree_with_what_is_sent(api_base, is_sent):
    """Nothing is called."""
    route = Route(name="chat", model="openai/m", api_base=api_base)
    environment = {**KEYS, "OPENAI_API_BASE": "https://gateway.example/openai"}
    target = resolve(route, "chat", environment)
    assert bool(target.api_key) == holds_keys(route, environment) == is_sent
    assert ("is not sent to this address" in _describe_key(target)) != is_sent
