"""OPENAI_API_KEY and ANTHROPIC_API_KEY go only to their vendor's address, or to the one in its base-URL variable."""

import os
from contextlib import suppress

import pytest

from context_proxy.cli.check import _describe_key
from context_proxy.errors import ProxyError
from context_proxy.providers.routes import Providers
from context_proxy.providers.targets import holds_keys, resolve
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from tests.support.clients import PATHS, body_for, user
from tests.support.recorder import Recorder
from tests.support.rig import run_on_loop

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own models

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
        await providers.window(target)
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
