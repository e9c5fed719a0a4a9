"""A real model. Put llama-server on PATH, and set LLAMA_MODEL to a small GGUF file."""

import json
import os
import subprocess
from contextlib import suppress

import openai
import pytest

from context_proxy.cli.main import main
from testbed.process import answers, capped, eventually
from tests.support.clients import turns, user
from tests.support.programs import free_port, require

pytestmark = pytest.mark.skipif("LLAMA_MODEL" not in os.environ, reason="opt in with LLAMA_MODEL")


@pytest.fixture
def llama():
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "-c", "2048", "-np", "1", "--offline", "--log-disable"]
    with subprocess.Popen(capped([require("llama-server"), "-m", os.environ["LLAMA_MODEL"], *options])) as server:
        try:
            eventually(lambda: answers(port, "/health"), 120)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_client_talks_past_a_window_that_the_server_enforces(start, llama):
    def ask(url, **options):
        client = openai.OpenAI(base_url=url, api_key="any", max_retries=0)
        return client.chat.completions.with_raw_response.create(
            model="chat", messages=messages, max_tokens=16, **options
        )

    messages = [*turns(24), user("Name one thing that we spoke of.")]
    with pytest.raises(openai.BadRequestError, match="context size"):
        ask(llama)
    rig = start(api_base=llama, context_window=None, protocols=None, summary={"wait_seconds": 5})
    first = ask(f"{rig.url}/v1")
    messages += [first.parse().choices[0].message, user("And another?")]
    second = ask(f"{rig.url}/v1", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in second.parse() if chunk.choices)
    assert first.parse().usage.prompt_tokens < 2048 < int(second.headers["x-context-original-tokens"])
    assert [(row["messages"], row["requests"]) for row in rig.conversations()] == [(52, 2)]
    assert rig.metric('troubles_total{kind="overflow"') == 0


def test_check_live_finds_the_window_and_says_what_a_tiny_model_can_do(llama, tmp_path, capsys):
    settings = tmp_path / "proxy.yaml"
    settings.write_text(json.dumps({"routes": [{"name": "local", "api_base": llama, "api_key": ""}]}))
    with suppress(SystemExit):  # whether it can summarise in time depends on the model
        main(["check", "--config", str(settings), "--live"])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(line in printed for line in ("plain ok", "stream ok", "It counts", "2048 tokens (/v1/models)"))
    assert "A folded fact was not put back" not in printed
