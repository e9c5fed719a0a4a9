"""The manual's recipe, against Open WebUI in Chromium. Set OPEN_WEBUI to the `open-webui` program."""

import json
import os
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from testbed.process import eventually
from testbed.provider import Provider
from testbed.replies import Say
from tests.opt_in.test_litellm_gateway import Recipe, secrets_in, serving
from tests.support.programs import require
from tests.support.recorder import Recorder

pytestmark = pytest.mark.skipif("OPEN_WEBUI" not in os.environ, reason="opt in with OPEN_WEBUI")

KEY = "dummy-key-of-webui"
REPLY = "Understood."
FOLLOW_UP = "Tell me more"
SIDE_REPLY = json.dumps({"title": "Pay", "tags": ["Work"], "follow_ups": [FOLLOW_UP], "queries": ["pay"]})
SECONDS = 60


class Person:
    """An account, with its page."""

    def __init__(self, account, page):
        self.id, self.page = account["id"], page
        self.headers = {"Authorization": f"Bearer {account['token']}"}
        page.set_default_timeout(SECONDS * 1000)
        page.add_init_script(f"localStorage.token = {json.dumps(account['token'])}")

    @property
    def chat(self):
        return self.page.url.partition("/c/")[2]

    def new_chat(self, path="/"):
        self.page.goto(path)
        self.page.locator("#chat-input").wait_for()

    def attach(self, name, text):
        with self.page.expect_response(re.compile("/process/status")) as processing:
            file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
            self.page.locator("input[type=file][multiple]").first.set_input_files(file)
        processing.value.finished()

    def say(self, text):
        replies = self.page.get_by_text(REPLY, exact=True)
        earlier = replies.count()
        self.page.locator("#chat-input").fill(text)
        self.page.locator("#send-message-button").click()
        expect(replies).to_have_count(earlier + 1, timeout=SECONDS * 1000)
        self.page.get_by_text(FOLLOW_UP).last.wait_for()


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        provider.answer = lambda seen: Say(REPLY if seen.is_stream else SIDE_REPLY)
        provider.embed = lambda texts: [[1.0, 0.5] for _ in texts]
        yield provider


@pytest.fixture(scope="module")
def recipe(provider, tmp_path_factory):
    recipe = Recipe("Open WebUI", {"WEBUI_KEY": KEY})
    with recipe.proxy(tmp_path_factory.mktemp("proxy"), provider):
        yield recipe


@pytest.fixture(scope="module")
def webui(recipe, tmp_path_factory):
    """Its API, as the admin, who has let everybody use the route."""
    folder = tmp_path_factory.mktemp("webui")
    *exports, serve = recipe.commands(0)
    script = "\n".join([*exports, f'exec "$0" {serve.removeprefix("open-webui ")} "$@"'])
    variables = {"DATA_DIR": str(folder), "OFFLINE_MODE": "true", "ENABLE_OLLAMA_API": "false", **recipe.keys}
    variables |= {"RAG_EMBEDDING_ENGINE": "openai", "RAG_EMBEDDING_MODEL": "chat"}  # in place of a model to download
    variables |= {"RAG_OPENAI_API_BASE_URL": f"{recipe.url}/v1", "RAG_OPENAI_API_KEY": KEY}
    with serving(["bash", "-euc", script, os.environ["OPEN_WEBUI"]], folder, variables, "/health") as http:
        http.headers["Authorization"] = f"Bearer {sign_up(http, 'signup', 'admin')['token']}"
        everybody = {"principal_type": "user", "principal_id": "*", "permission": "read"}
        model = {"id": "chat", "name": "chat", "meta": {}, "params": {}, "access_grants": [everybody]}
        http.post("/api/v1/models/create", json=model).raise_for_status()
        yield http


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Recorder() as dead_end, sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require("chromium"),
            args=["--disable-background-networking"],
            env={"HOME": str(tmp_path_factory.mktemp("browser"))},
            proxy={"server": dead_end.url, "bypass": "127.0.0.1"},
        )


@pytest.fixture
def ann(webui, browser):
    with signed_in(webui, browser, "ann") as person:
        yield person


@pytest.fixture
def bob(webui, browser):
    with signed_in(webui, browser, "bob") as person:
        yield person


def sign_up(http, endpoint, name):
    form = {"name": name, "email": f"{name}@example.com", "password": "dummy-password", "role": "user"}
    return http.post(f"/api/v1/auths/{endpoint}", json=form).raise_for_status().json()


@contextmanager
def signed_in(webui, browser, name):
    account = sign_up(webui, "add", name)
    with browser.new_context(base_url=str(webui.base_url)) as context:
        yield Person(account, context.new_page())
    webui.delete(f"/api/v1/users/{account['id']}")


def exported(recipe, person):
    return recipe.get(f"conversations/{person.chat}/export", KEY, user=person.id, branches="all")


def said(export):
    """Without the list of attached files, with which Open WebUI opens a message."""
    texts = [message["content"] for message in export["messages"] if message["role"] != "system"]
    return [re.sub(r"(?s)^<attached_files>.*?</attached_files>\s*", "", text) for text in texts]


def test_each_chat_is_its_users_conversation_without_the_side_requests(recipe, provider, ann, bob):
    people = {"#ann": ann, "#bob": bob}
    for secret, person in people.items():
        person.new_chat()
        person.say(f"My salary is {secret}.")
        expect(person.page).to_have_title(re.compile("Pay"))
        assert said(exported(recipe, person)) == [f"My salary is {secret}.", REPLY]

    for secret, person in people.items():
        person.say("What is it?")
        export = exported(recipe, person)
        assert said(export) == [f"My salary is {secret}.", REPLY, "What is it?", REPLY]
        rows = recipe.get("conversations", KEY, user=person.id)["data"]
        assert [(row["tenant"], row["title"]) for row in rows] == [("webui", f"My salary is {secret}.")]
    assert all(len(set(secrets_in(seen.text))) <= 1 for seen in provider.seen)


def test_a_chat_about_a_file_is_one_branch_of_what_the_user_wrote(recipe, provider, ann):
    ann.new_chat()
    ann.attach("pay.txt", "Pay day is the ninth.")
    ann.say("When is pay day?")
    assert said(exported(recipe, ann)) == ["When is pay day?", REPLY]
    ann.say("Are you sure?")
    assert "Pay day is the ninth." in [seen for seen in provider.seen if seen.is_stream][-1].text
    export = exported(recipe, ann)
    assert said(export) == ["When is pay day?", REPLY, "Are you sure?", REPLY]
    assert not [branch for branch in export["branches"][1:] if REPLY in said(branch)[-1:]]


def test_what_open_webui_deletes_stays_until_the_manuals_commands_are_run(recipe, webui, ann, bob):
    chats = []
    for person in (ann, ann, bob):
        person.new_chat()
        person.say("Hello.")
        chats.append(eventually(lambda person=person: person.chat))
    first, second, bobs = chats
    accounts = webui.get("/api/v1/users/").raise_for_status().json()["users"]
    assert [account["id"] for account in accounts if account["name"] == "ann"] == [ann.id]

    webui.delete(f"/api/v1/chats/{first}", headers=ann.headers).raise_for_status()
    assert set(recipe.list(ann.id)) == {first, second}
    assert recipe.delete(first, ann.id) is True

    webui.delete(f"/api/v1/users/{ann.id}").raise_for_status()
    assert recipe.list(ann.id) == [second]
    assert recipe.erase(ann.id) is True
    assert (recipe.list(ann.id), recipe.list(bob.id)) == ([], [bobs])
    assert recipe.erase(ann.id) is False


def test_a_temporary_chat_is_not_stored(recipe, ann):
    ann.new_chat("/?temporary-chat=true")
    ann.say("Hello.")
    assert recipe.list(ann.id) == []
