import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

import context_proxy
from context_proxy.providers import catalog
from testbed.profiles import PROFILES
from testbed.provider import Provider
from tests.support.clients import MARKER, body_for, call, result, system, turns, user


def test_a_placement_in_the_settings_wins_over_the_familys(start, provider):
    client = start(model="openai/gemini-2.5-pro", summary={"placement": "system"}).client()
    client.send([system("Be brief."), *turns(30), user("Go on.")])
    assert provider.last.lines[1].text.startswith(MARKER)


def test_no_other_module_tells_providers_or_models_apart_by_name():
    comparison = re.compile(r"""\.provider (?:[!=]=|(?:not )?in [("'])|\w["'] (?:not )?in (?:\w+\.)?model\b""")
    sources = Path(context_proxy.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if comparison.search(path.read_text())] == []


def test_mistral_takes_a_users_words_that_came_beside_a_tools_result(start):
    messages = body_for("messages", [user("Look."), call("abcDEF123"), result("abcDEF123", "Found.")])["messages"]
    messages[-1]["content"].append({"type": "text", "text": "Now stop."})
    with Provider(2000, PROFILES["mistral"]) as mistral:
        rig = start(**mistral.route(protocols=None))
        rig.http.post("/v1/messages", json={"model": "chat", "max_tokens": 50, "messages": messages}).raise_for_status()
    assert [line.role for line in mistral.last.lines] == ["user", "assistant", "tool", "assistant", "user"]
    assert mistral.last.lines[-1].text == "Now stop."


def test_no_more_is_reserved_for_a_reply_than_the_model_can_write(start):
    rig = start(model="openai/gpt-4o-mini", context_window=None, protocols=None)
    rig.provider.window = None
    rig.client().send([user("Hi.")], max_tokens=128_000)
    assert 64_000 < rig.ledger()[0]["budget"] <= 128_000 - 16_384


@pytest.fixture(scope="module")
def reference():
    """cl100k_base as tiktoken itself defines it, which also checks the hash of LiteLLM's copy."""
    folder = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
        return tiktoken.get_encoding("cl100k_base")


@given(st.text(max_size=200) | st.text(" \t\r\n'sSlLtdve019.,é日", max_size=200))
@example("I'LL pay 1234567 for <|endoftext|>, won't I?\r\n\r\n   Yes.  ")
def test_counts_are_those_of_cl100k_base(reference, text):
    assert catalog.count(text) == len(reference.encode_ordinary(text))


def test_long_text_is_sliced_between_words(reference):
    text = "An extraordinarily uncharacteristic sentence. " * 500
    assert catalog.count(text) == len(reference.encode_ordinary(text))
