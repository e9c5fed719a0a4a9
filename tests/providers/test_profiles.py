"""One suite over every provider's profile, with the real SDK of each client protocol.

Each profile has one proxy, with the route that a user of that provider would write. Its environment holds a key of
every other vendor, and every vendor's base URL leads to a decoy. After each test, nothing may have been sent anywhere
but to the route's own mock, and no other key may have reached that.
"""

import json
import re
from urllib.parse import urlsplit

import pytest

from context_proxy.history.exchange import TOOL_NAME
from testbed.profiles import PROFILES
from testbed.profiles.formats import thought_signature
from testbed.profiles.profile import USUAL_THINKING
from testbed.profiles.rules import signatures_of_this_turn
from testbed.provider import Provider
from testbed.replies import Say
from tests.support import loop_guard
from tests.support.clients import MARKER, prose, result, system, turns, user
from tests.support.fence import fence
from tests.support.rig import Rig
from tests.support.sdks import CLIENT_KEY, SdkAgent

PROTOCOLS = ("chat", "responses", "messages")
pytestmark = [
    pytest.mark.parametrize("protocol", PROTOCOLS),
    pytest.mark.filterwarnings("ignore::UserWarning:pydantic"),  # about LiteLLM's own models
]

WINDOW = 3000
RULES = "Keep the house rules."
FOREIGN_KEY = "key-of-another-vendor"
KEY_VARIABLES = {
    "openai": ["OPENAI_API_KEY", "OPENAI_LIKE_API_KEY"],
    "azure": ["AZURE_API_KEY", "AZURE_OPENAI_API_KEY"],
    "anthropic": ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
    "gemini": ["GEMINI_API_KEY", "GOOGLE_API_KEY"],
    "bedrock": ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_BEARER_TOKEN_BEDROCK"],
    "mistral": ["MISTRAL_API_KEY"],
    "deepseek": ["DEEPSEEK_API_KEY"],
    "openrouter": ["OPENROUTER_API_KEY"],
    "vllm": ["HOSTED_VLLM_API_KEY"],
    "ollama": ["OLLAMA_API_KEY"],
}
BASE_VARIABLES = """
    OPENAI_BASE_URL OPENAI_API_BASE AZURE_API_BASE AZURE_OPENAI_ENDPOINT ANTHROPIC_API_BASE ANTHROPIC_BASE_URL
    GEMINI_API_BASE AWS_BEDROCK_RUNTIME_ENDPOINT MISTRAL_API_BASE DEEPSEEK_API_BASE OPENROUTER_API_BASE
    HOSTED_VLLM_API_BASE OLLAMA_API_BASE
"""


@pytest.fixture(scope="module")
def decoy():
    with Provider(profile=PROFILES["openai"]) as decoy:
        yield decoy


@pytest.fixture(scope="module", params=PROFILES)
def shared_rig(request, decoy, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Provider(WINDOW, PROFILES[request.param]) as provider:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for variable in BASE_VARIABLES.split():
            patch.setenv(variable, decoy.url)
        for vendor in PROFILES.keys() - {request.param}:
            for variable in KEY_VARIABLES[vendor]:
                patch.setenv(variable, FOREIGN_KEY)
        # A window is learned by route, so each protocol needs a route of its own to meet the refusal.
        too_large = [provider.route(name=f"too-large-{name}", context_window=WINDOW * 10) for name in PROTOCOLS]
        rig = Rig(provider, tmp_path_factory.mktemp(request.param), {"routes": [provider.route(), *too_large]})
        yield rig
        rig.stop()


@pytest.fixture
def provider(shared_rig):
    return shared_rig.provider


@pytest.fixture
def rig(shared_rig, provider, decoy, caplog):
    provider.answer = lambda _: Say("Understood.")
    loop_guard.take_blocks()
    with fence(provider.port, decoy.port, urlsplit(shared_rig.url).port) as strays:
        yield shared_rig
        shared_rig.settle()
    misdirected = [*strays, *decoy.heard, *provider.turned_away]
    received = json.dumps([provider.heard, [seen.body for seen in provider.seen]])
    for record in (decoy.heard, provider.heard, provider.turned_away, provider.seen):
        record.clear()

    assert misdirected == []
    assert FOREIGN_KEY not in received
    assert CLIENT_KEY not in received
    assert loop_guard.take_blocks() == []
    logged = [record for record in caplog.get_records("call") if record.name in ("context_proxy", "uvicorn.error")]
    assert not [record for record in logged if record.levelname == "ERROR"]


@pytest.fixture
def talk(request):
    """The name of the test's conversation."""
    return re.sub(r"\W", "-", request.node.name)


def refused(provider):
    return [seen for seen in provider.seen if seen.refused]


def tags(text):
    return set(re.findall(r"#[a-z]\d+-", text))


def test_a_short_chat_whole_and_streamed(rig, provider, talk, protocol):
    agent = SdkAgent(rig, protocol, stream=False, name=talk)
    provider.answer = lambda _: Say("Good morning to you.")
    whole = agent.send(system(RULES), user("Good morning."))
    agent.stream = True
    streamed = agent.send(user("Again, please."))

    assert [(line.role, line.text) for line in provider.last.lines] == [
        ("system", RULES),
        ("user", "Good morning."),
        ("assistant", "Good morning to you."),
        ("user", "Again, please."),
    ]
    assert [seen.is_stream for seen in provider.seen] == [False, True]
    for got, seen in zip((whole, streamed), provider.seen, strict=True):
        assert got.text == "Good morning to you."
        assert got.stop in ("stop", "completed", "end_turn")
        assert got.input_tokens + (got.whole["usage"].get("cache_read_input_tokens") or 0) == seen.tokens
    assert json.dumps(rig.export(talk)).count("Good morning to you.") == 2


def test_an_overflowing_chat_is_summarised_by_its_own_route(rig, provider, talk, protocol):
    history = [system(RULES), *turns(8, words=220), user("Go on.")]
    got = SdkAgent(rig, protocol, stream=False, name=talk).send(*history)

    assert got.text == "Understood."
    assert refused(provider) == []
    assert not any(seen.dropped for seen in provider.seen)
    assert provider.summaries
    assert MARKER in provider.last.text
    assert RULES in provider.last.lines[0].text
    assert tags(provider.last.text) == tags(json.dumps(history))


def test_a_window_that_is_set_too_large(rig, provider, talk, protocol, caplog):
    history = [system(RULES), *turns(10, words=280), user("Go on.")]
    agent = SdkAgent(rig, protocol, stream=True, name=talk)
    route = f"too-large-{protocol}"
    assert agent.send(*history, model=route).text == "Understood."

    if not provider.profile.overflow:
        assert provider.last.dropped
        assert "Set the route's context_window" in caplog.text
        return
    assert provider.chats[0].refused
    assert tags(provider.last.text) == tags(json.dumps(history))
    before = len(refused(provider))
    agent.send(user("And again."), model=route)
    assert len(refused(provider)) == before


def test_a_tool_run_that_folds(rig, provider, talk, protocol):
    agent, steps = SdkAgent(rig, protocol, stream=False, name=talk), 4
    sent = [system(RULES), user("#u0- Read every file.")]
    for step in range(steps):
        script = [Say(calls=[(f"{step}{side}", "look", {"path": f"{step}{side}"}) for side in "ab"])]
        if step == steps - 1:  # the proxy answers this call itself, and has to replay it in each later request
            script.insert(0, Say(calls=[("back", TOOL_NAME, {"query": "r00"})]))
        provider.answer = lambda _, script=script: script.pop(0)
        agent.stream = step % 2 == 1
        got = agent.send(*sent)
        assert len(set(got.calls)) == 2
        sent = [result(id_, f"#r{step}{n}- {prose(step, 20 if step == 3 else 520)}") for n, id_ in enumerate(got.calls)]
    provider.answer = lambda _: Say("All read.")
    assert agent.send(*sent).text == "All read."

    assert refused(provider) == []
    assert not any(seen.dropped for seen in provider.seen)
    assert MARKER in provider.last.text
    assert tags(provider.last.text) == {"#u0-", *(f"#r{step}{n}-" for step in range(steps) for n in (0, 1))}
    assert '"r00"' in provider.last.text
    # A placeholder would pass the provider's check, and still cost the model its train of thought.
    if provider.last.protocol == "gemini":
        calls, signatures = zip(*signatures_of_this_turn(provider.last), strict=True)
        assert list(signatures) == [thought_signature(call["args"]) for call in calls]
    if provider.profile.always_thinks:
        steps_kept = [line for line in provider.last.lines if line.calls]
        assert json.dumps(provider.last.body).count(f'"{USUAL_THINKING}"') == len(steps_kept)
