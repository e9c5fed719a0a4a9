"""A real model. Put llama-server on PATH, and set LLAMA_MODEL to a GGUF file. One test needs SmolLM3-3B."""

import json
import os
import re
import subprocess
from contextlib import suppress

import httpx
import openai
import pytest

from context_proxy.cli.main import main
from testbed.process import answers, capped, eventually
from tests.support.clients import MARKER, assistant, system, turns, user
from tests.support.programs import free_port, require

pytestmark = pytest.mark.skipif("LLAMA_MODEL" not in os.environ, reason="opt in with LLAMA_MODEL")


@pytest.fixture
def llama():
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "-c", "2048", "-np", "1", "--offline", "--log-disable"]
    options += ["--jinja", "--chat-template-kwargs", '{"enable_thinking": false}']
    with subprocess.Popen(capped([require("llama-server"), "-m", os.environ["LLAMA_MODEL"], *options])) as server:
        try:
            eventually(lambda: answers(port, "/health"), 300)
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


def test_the_model_answers_from_the_summary_under_a_system_prompt(start, llama):
    """Its template skips a second system message. The question has no word of the fact, so recall cannot bring it."""

    def shown(body):
        return httpx.post(llama.replace("/v1", "/apply-template"), json=body, trust_env=False).json()["prompt"]

    rig = start(api_base=llama, context_window=None, protocols=None)
    rig.http.timeout = 900
    opening = [system("You are a helpful assistant. Answer briefly.")]
    for day, sight in enumerate(
        ["harbour", "old church", "hot pools", "concert hall", "market", "museum", "zoo"] * 5, 1
    ):
        opening += [
            user(
                f"For day {day} of the holiday in Reykjavik, please put the {sight} on the plan, from nine until noon."
            ),
            assistant(
                f"Day {day} in Reykjavik now has the {sight}, from nine until noon. The afternoon is still free."
            ),
        ]
    later = [
        message
        for number in range(1, 4)
        for message in (
            user(f"What is {number} times twelve? " * 3),
            assistant(f"{number} times twelve is {number * 12}. " * 6),
        )
    ]
    client, messages = rig.client(), [*opening, *later, user("Which city am I visiting?")]
    for _ in range(6):  # on a slow machine, the summary comes after the first request
        answer = client.send(messages, max_tokens=24)
        if answer.headers["x-context-action"] == "compressed":
            break
        rig.run(rig.engine.idle(), seconds=900)
    body = rig.http.post(
        "/context/preview", content=client.request(messages, max_tokens=24)["content"], headers=client.headers
    ).json()
    first, *later = body["messages"]
    assert answer.headers["x-context-action"] == "compressed"
    assert first["content"] in shown(body) and "Reykjavik" in first["content"].partition(MARKER)[2]
    assert "Reykjavik" not in str(later) and "Reykjavik" in answer.json()["choices"][0]["message"]["content"]
    assert MARKER not in shown({"messages": [opening[0], system(MARKER), *later]})


STANDING = {
    "From now on, always answer in French.": r"\b(?:le|la|les|est|des|une?)\b.*\b(?:de|du|et|en|à)\b",
    "Always write your answers in capital letters.": r"\A[^a-z]{12,}",
    "From now on, start every answer with the word Captain.": r"\A\W*Captain",
    "Always answer in German, whatever language I write in.": r"\b(?:der|das|ist|und)\b.*\b(?:und|ein\w*|von)\b",
    "Going forward, end every answer with the word OVER.": r"OVER\W*\Z",
    "Always reply with a JSON object that has the key answer.": r"\{\s*.answer.",
    "From now on, answer only in Spanish.": r"\b(?:el|la|los|es|una?)\b.*\b(?:de|y|en|que)\b",
    "Call me Marguerite in every reply.": "Marguerite",
}


def test_an_instruction_from_turn_three_is_obeyed_after_three_folds_more_often_than_without_statements(
    start, provider, llama
):
    """The model writes the summaries and the last answer. The replies between are numbers, and set no example."""
    limits = {"compression": {"max_messages": 12}, "summary": {"route": "llama", "wait_seconds": 900}}
    bare = {"name": "bare", "model": "openai/mock", "context_window": 2000, **limits, "pin": {"statements_tokens": 0}}
    rig = start(routes=[bare, {"name": "llama", "api_base": llama, "protocols": ["chat"]}], **limits)
    rig.http.timeout = 1800
    obeyed = {"chat": [], "bare": []}
    for number, (order, sign) in enumerate(STANDING.items()):
        sums = [(f"What is {n} times {number + 11}?", str(n * (number + 11))) for n in range(2, 18)]
        exchanges = [*sums[:2], (order, "Understood."), *sums[2:]]
        history = [one for asked, told in exchanges for one in (user(asked), assistant(told))]
        for route, outcomes in obeyed.items():
            client = rig.client(f"{route}{number}", model=route)
            for end in 13, 23:
                client.send(history[:end])
            client.send([*history, user("In one sentence, what is a glacier?")])
            assert sum(row["compression"] for row in rig.ledger(f"{route}{number}")) == 3
            body = {**provider.last.body, "max_tokens": 70, "temperature": 0}
            reply = httpx.post(f"{llama}/chat/completions", json=body, timeout=900, trust_env=False).json()
            text = reply["choices"][0]["message"]["content"]
            outcomes.append(bool(re.search(sign, text, re.DOTALL)))
            print(route, outcomes[-1], order, repr(text), flush=True)
    assert sum(obeyed["chat"]) > sum(obeyed["bare"]), obeyed


def test_check_live_finds_the_window_and_says_what_a_tiny_model_can_do(llama, tmp_path, capsys):
    settings = tmp_path / "proxy.yaml"
    settings.write_text(json.dumps({"routes": [{"name": "local", "api_base": llama, "api_key": ""}]}))
    with suppress(SystemExit):  # whether it can summarise in time depends on the model
        main(["check", "--config", str(settings), "--live"])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(line in printed for line in ("plain ok", "stream ok", "It counts", "2048 tokens (/v1/models)"))
    assert "A folded fact was not put back" not in printed
