"""The OpenAI Agents SDK's sessions. Set AGENTS_SDK to a folder made by `pip install --target FOLDER openai-agents`."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import MARKER, prose
from tests.support.compacting import CompactingProvider

pytestmark = pytest.mark.skipif("AGENTS_SDK" not in os.environ, reason="opt in with AGENTS_SDK")
MODEL = "gpt-proxied"  # the SDK compacts only with a model that has a name like OpenAI's
QUESTIONS = [
    "The locker code is zebra-4417.",
    *(f"#u{number}- {prose(number, 120)}" for number in range(14)),
    "What is the locker code?",
]
BOTH_WAYS = pytest.mark.parametrize("protocols", [["responses"], ["chat"]], ids=["native", "bridged"])


@pytest.fixture
def provider():
    """It calls the agent's tool once for each question."""
    numbers = itertools.count()

    def answer(seen):
        if seen.lines[-1].results:
            return Say("Understood.")
        return Say("", [(f"call_{next(numbers)}", "look", {"path": "here"})])

    with CompactingProvider(window=2000) as provider:
        provider.answer = answer
        yield provider


def run_agent(rig, home, memory):
    """The session's items at the end."""
    environment = {
        "HOME": str(home),
        "PYTHONPATH": os.environ["AGENTS_SDK"],
        "OPENAI_API_KEY": "dummy",
        "OPENAI_BASE_URL": f"{rig.url}/v1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("sdk_agent.py")), MODEL, memory]
    run = subprocess.run(
        command, input=json.dumps(QUESTIONS), cwd=home, env=environment, capture_output=True, text=True, timeout=200
    )
    assert (run.returncode, run.stderr) == (0, "")
    return json.loads(run.stdout)


def check_prompts(provider):
    assert not any(seen.refused for seen in provider.seen)
    assert len(provider.chats) == 2 * len(QUESTIONS)
    assert "zebra-4417" in provider.last.text
    assert "#u13-" in json.dumps(provider.last.body)


@BOTH_WAYS
@pytest.mark.parametrize("memory", ["session", "conversation_id"])
def test_a_conversation_outgrows_the_window(start, provider, tmp_path, protocols, memory):
    rig = start(name=MODEL, protocols=protocols)
    items = run_agent(rig, tmp_path, memory)
    check_prompts(provider)
    assert MARKER in provider.last.text
    assert [item["type"] for item in items] == ["message", "function_call", "function_call_output", "message"] * 16
    assert [item["content"][0]["text"] for item in items[::4]] == QUESTIONS
    assert not [row for row in rig.conversations() if row["id"].startswith("conv_")]


@pytest.mark.parametrize("upstream", ["compacts", "lacks the endpoint", "bridged"])
@pytest.mark.parametrize("memory", ["previous_response_id", "input"])
def test_a_session_is_compacted_again_and_again(start, provider, tmp_path, upstream, memory):
    provider.compact_reply = None if upstream == "compacts" else error(404, "Not found.")
    rig = start(name=MODEL, protocols=["chat" if upstream == "bridged" else "responses"])
    items = run_agent(rig, tmp_path, memory)
    check_prompts(provider)
    assert [item.get("type") for item in items].count("compaction") == 1
    assert len(items) < 16
    assert ("compaction" in json.dumps(provider.last.body)) == (upstream == "compacts")
    assert ("#u0-" in provider.last.text.partition(MARKER)[2]) == (upstream != "compacts")
    assert len(rig.conversations()) == 1
