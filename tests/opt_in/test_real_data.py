"""Public conversations. Set CONVERSATIONS to a folder with the files that docs/benchmarks.md names."""

import json
import os
from pathlib import Path

import openai
import pytest

from benchmarks import contenders, datasets
from testbed.prompts import broken_pairs, lines_of
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import MARKER, user

FOLDER = Path(os.environ.get("CONVERSATIONS", ""))
pytestmark = pytest.mark.skipif(not FOLDER.name, reason="opt in with CONVERSATIONS")


@pytest.fixture
def rig(start, provider):
    provider.window, provider.summarise, provider.checks_pairs = 4096, contenders.filler, False
    return start(context_window=4096)


@pytest.mark.parametrize("stream", [False, True])
def test_locomo_through_the_openai_sdk_turn_by_turn_and_cold(rig, provider, stream):
    messages = datasets.load(next(FOLDER.glob("locomo[0-9]*.json")))[0].messages
    client = openai.OpenAI(base_url=f"{rig.url}/v1", api_key="any", max_retries=0)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            provider.answer = lambda _, text=message["content"]: Say(text)
            reply = client.chat.completions.create(model="chat", messages=messages[:index], stream=stream)
            said = (
                [chunk.choices[0].delta.content or "" for chunk in reply]
                if stream
                else [reply.choices[0].message.content]
            )
            assert "".join(said) == message["content"]
    assert len(rig.conversations()) == 1
    assert rig.client("cold").send([*messages, user("So?")]).headers["x-context-action"] == "compressed"
    assert provider.last.text.count(MARKER) == 1
    assert not any(seen.refused for seen in provider.seen)


@pytest.mark.parametrize("name", ["airline-agent.jsonl", "coding-agent.json"])
def test_every_request_of_an_agent_fits_and_keeps_what_it_must(rig, provider, name):
    text = (FOLDER / name).read_text()
    for number, run in enumerate(text.strip().split("\n") if name.endswith("l") else [text]):
        messages = json.loads(run)["messages"]
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            provider.answer = lambda _, said=messages[index]: Raw(200, {"choices": [{"message": said}]})
            sent = lines_of("chat", {"messages": messages[:index]})
            essential = [
                *(line for line in sent[:1] if line.role == "system"),
                [s for s in sent if s.role == "user"][-1],
            ]
            response = rig.client(f"run-{number}").post(messages[:index])
            if response.status_code == 400:
                assert sum(line.tokens for line in essential) > 3900
                continue
            assert response.headers["x-context-action"] != "degraded"
            assert all(line.text in provider.last.text for line in essential)
            assert broken_pairs(provider.last.lines) <= broken_pairs(sent)
    assert not any(seen.refused for seen in provider.seen)
