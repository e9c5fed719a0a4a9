"""The manual's recipe, against a real gateway. Set LITELLM to the `litellm` program of `pip install litellm[proxy]`."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
import yaml

from testbed.process import ProxyProcess, answers, capped, eventually
from testbed.provider import Provider
from tests.support.programs import free_port, require
from tests.support.recorder import Recorder
from tests.support.rig import http_client

pytestmark = pytest.mark.skipif("LITELLM" not in os.environ, reason="opt in with LITELLM")

MANUAL = Path(__file__).parents[2] / "docs/clients.md"
PRINTED_URL = "http://127.0.0.1:8000"
KEYS = {"RED_KEY": "dummy-key-of-red", "BLUE_KEY": "dummy-key-of-blue"}
TEAMS, USERS = ("red", "blue"), ("ann", "bob")
PEOPLE = list(product(TEAMS, USERS))
CLAUDE = "claude-sonnet-4-5"

# Stands in for the team database, which needs programs that Prisma downloads.
TEAM_KEYS = """
from litellm.proxy._types import UserAPIKeyAuth

async def look_up(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, team_id=api_key.removeprefix("sk-"), models=["chat", "claude-*"])
"""


class Recipe:
    """A section of the manual, with the keys that its reader would have set."""

    def __init__(self, heading, keys):
        self._text = MANUAL.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
        self.keys, self.url = keys, PRINTED_URL

    def blocks(self, language):
        found = re.findall(rf"^```{language}\n(.*?)^```", self._text, re.MULTILINE | re.DOTALL)
        return [block.replace(PRINTED_URL, self.url) for block in found]

    def commands(self, block):
        return [line.removeprefix("$ ") for line in self.blocks("console")[block].splitlines()]

    @contextmanager
    def proxy(self, folder, provider):
        settings = yaml.safe_load(self.blocks("yaml")[0])
        for route in settings["routes"]:
            address = provider.url.removesuffix("/v1") if "anthropic" in route["model"] else provider.url
            route |= {"api_base": address, "api_key": "provider-secret", "context_window": 32_000}
        with ProxyProcess(folder, {"store": "sqlite:///store.db", **settings}, environment=self.keys) as proxy:
            self.url = proxy.url
            yield

    def get(self, path, key, **query):
        with http_client(self.url) as http:
            reply = http.get(f"/context/{path}", params=query, headers={"Authorization": f"Bearer {key}"})
        return reply.raise_for_status().json()

    def list(self, user):
        return [row["id"] for row in self._curl(0, USER_ID=user)["data"]]

    def delete(self, chat, user):
        return self._curl(1, CHAT_ID=chat, USER_ID=user)["deleted"]

    def erase(self, user):
        return self._curl(2, USER_ID=user)["deleted"]

    def _curl(self, line, **variables):
        require("curl")
        environment = {"PATH": os.environ["PATH"], **self.keys, **variables}
        command = ["bash", "-uc", self.commands(-1)[line]]
        return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@contextmanager
def serving(command, folder, variables, health):
    """Another project's server, in a scratch home. Whatever it calls beyond loopback goes to a dead end."""
    port = free_port()
    with Recorder() as dead_end, (folder / "server.log").open("wb") as log:
        fence = {"HTTP_PROXY": dead_end.url, "HTTPS_PROXY": dead_end.url, "NO_PROXY": "127.0.0.1"}
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **fence, **variables}
        command = capped([*command, "--host", "127.0.0.1", "--port", str(port)])
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server:
            try:
                eventually(lambda: server.poll() is not None or answers(port, health), 300)
                assert server.poll() is None, (folder / "server.log").read_text()[-2000:]
                with http_client(f"http://127.0.0.1:{port}") as http:
                    yield http
            finally:
                server.kill()


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def recipe(provider, tmp_path_factory):
    recipe = Recipe("Behind a LiteLLM gateway", KEYS)
    with recipe.proxy(tmp_path_factory.mktemp("proxy"), provider):
        yield recipe


@pytest.fixture(scope="module")
def gateway(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    settings = yaml.safe_load(recipe.blocks("yml")[0])
    settings.setdefault("litellm_settings", {})["enable_post_custom_auth_checks"] = True
    settings.setdefault("general_settings", {}).update(
        master_key="sk-dummy-master-key-of-the-gateway", custom_auth="teams.look_up", custom_auth_run_common_checks=True
    )
    (folder / "litellm.yaml").write_text(json.dumps(settings))
    (folder / "teams.py").write_text(TEAM_KEYS)
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    command = [os.environ["LITELLM"], "--config", "litellm.yaml"]
    with serving(command, folder, KEYS | offline, "/health/liveliness") as http:
        yield http


@pytest.fixture(autouse=True)
def _empty_store(recipe):
    yield
    with http_client(recipe.url) as http:
        for team, user, chat in owners(recipe):
            headers = {"Authorization": f"Bearer {key_of(team)}"}
            http.delete(f"/context/conversations/{chat}", params={"user": user} if user else {}, headers=headers)


def key_of(team):
    return KEYS[f"{team.upper()}_KEY"]


def ask(gateway, team, text, headers, path="chat/completions", **fields):
    messages = [{"role": "user", "content": text}]
    body = {"input": messages} if path == "responses" else {"messages": messages, "max_tokens": 50}
    headers = {"Authorization": f"Bearer sk-{team}", **headers}
    return gateway.post(f"/v1/{path}", json={"model": "chat", **body, **fields}, headers=headers)


def owners(recipe):
    rows = [row for key in KEYS.values() for row in recipe.get("conversations", key)["data"]]
    return sorted((row["tenant"], row["user"] or "", row["id"]) for row in rows)


def secrets_in(value):
    return re.findall(r"#[\w-]+", str(value))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("user_in", ["header", "body"])
@pytest.mark.parametrize(("path", "model"), [("chat/completions", "chat"), ("responses", "chat"), ("messages", CLAUDE)])
def test_four_people_with_one_chat_id_have_four_chats(gateway, recipe, provider, path, model, user_in, stream):
    for turn, (team, user) in product((1, 2), PEOPLE):
        headers, fields = {"X-Conversation-Id": "1"}, {"model": model, "stream": stream}
        if user_in == "header":
            headers["X-User-Id"] = user
        else:
            fields |= {"metadata": {"user_id": user}} if path == "messages" else {"user": user}
        reply = ask(gateway, team, f"Keep #{team}-{user} to yourself, part {turn}.", headers, path, **fields)
        assert reply.status_code == 200, reply.text
        assert secrets_in(provider.last.text) == [f"#{team}-{user}"] * turn

    assert owners(recipe) == sorted((team, user, "1") for team, user in PEOPLE)
    for team, user in PEOPLE:
        export = recipe.get("conversations/1/export", key_of(team), user=user)
        assert secrets_in(export) == [f"#{team}-{user}"] * 2


def test_the_manuals_commands_reach_one_user_of_one_team(gateway, recipe):
    for chat, (team, user) in product("12", PEOPLE):
        ask(gateway, team, "Hello.", {"X-Conversation-Id": chat}, user=user).raise_for_status()
    everybody = owners(recipe)
    assert recipe.list("ann") == ["2", "1"]

    assert recipe.delete("1", "ann") is True
    assert owners(recipe) == [row for row in everybody if row != ("red", "ann", "1")]
    assert recipe.erase("ann") is True
    assert owners(recipe) == [row for row in everybody if row[:2] != ("red", "ann")]
    assert recipe.erase("ann") is False


@pytest.mark.parametrize("user_header", ["X-OpenWebUI-User-Id", "x-litellm-end-user-id"])
@pytest.mark.parametrize("chat_header", ["x-claude-code-session-id", "x-session-affinity", "X-OpenWebUI-Chat-Id"])
def test_a_clients_own_headers_name_the_chat_and_the_user(gateway, recipe, chat_header, user_header):
    ask(gateway, "red", "Hello.", {chat_header: "1", user_header: "ann"}).raise_for_status()
    assert owners(recipe) == [("red", "ann", "1")]


def test_a_team_cannot_use_the_key_of_another(gateway, recipe):
    reply = ask(gateway, "blue", "Hello.", {"X-Conversation-Id": "1"}, user="ann").raise_for_status()
    for model in ("blue-chat", reply.headers["x-litellm-model-id"]):
        assert ask(gateway, "red", "Hello.", {"X-Conversation-Id": "2"}, user="ann", model=model).is_client_error
    assert ask(gateway, "green", "Hello.", {"X-Conversation-Id": "3"}, user="ann").is_client_error
    assert owners(recipe) == [("blue", "ann", "1")]
