"""A route's prompt and key reach its own provider alone."""

import asyncio
import os
from contextlib import suppress

import httpx
import pytest
import respx

from context_proxy.errors import ProxyError
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from tests.support.clients import PATHS, body_for, user
from tests.support.rig import run_on_loop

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
