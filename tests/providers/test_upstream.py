import pytest
from pydantic import ValidationError

from context_proxy.providers.routes import Providers
from context_proxy.settings.schema import Route
from tests.support.clients import PATHS, body_for, turns, user
from tests.support.recorder import Recorder

OAUTH = {"authorization": "Bearer sk-ant-oat01-token", "anthropic-version": "2023-06-01"}
ACCOUNT = {"authorization": "Bearer sk-own", "openai-organization": "org-1", "openai-project": "proj-1"}


def headers_of_every_call(start, protocol, headers, settings=None, **route):
    """Those of the summariser's calls, and of the chat's own."""
    with Recorder() as server:
        rig = start(settings, api_base=f"{server.url}/v1", protocols=None, **route)
        body = {"model": "chat", **body_for(protocol, [*turns(30), user("Go on.")])}
        reply = rig.http.post(PATHS[protocol], json=body, headers=headers).raise_for_status()
    assert reply.headers["x-context-action"] == "compressed"
    return [request.headers for request in server.posts]


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-4-5", "openai/claude-behind-a-gateway"])
@pytest.mark.parametrize("transport", ["direct", "litellm"])
def test_an_oauth_token_leaves_as_it_came_on_every_call(start, model, transport):
    sent = {**OAUTH, "anthropic-beta": "claude-code-20250219,oauth-2025-04-20"}
    with Recorder() as server:
        route = {"model": model, "transport": transport, "protocols": ["messages"], "api_key": None}
        rig = start(api_base=f"{server.url}/v1", forward_key=True, **route)
        body = {"model": "chat", **body_for("messages", [*turns(30), user("Go on.")])}
        rig.http.post("/v1/messages", json=body, headers=sent).raise_for_status()
    assert len(server.posts) > 1
    for request in server.posts:
        assert (request.headers["authorization"], request.headers.get("x-api-key")) == (OAUTH["authorization"], None)
        assert "oauth-2025-04-20" in request.headers["anthropic-beta"]


def test_the_beta_for_a_larger_window_is_kept_from_the_summariser(start):
    sent = {**OAUTH, "anthropic-beta": "claude-code-20250219,context-1m-2025-08-07"}
    *summaries, chat = headers_of_every_call(start, "messages", sent, model="anthropic/claude-sonnet-4-5")
    assert {headers["anthropic-beta"] for headers in summaries} == {"claude-code-20250219"}
    assert chat["anthropic-beta"] == sent["anthropic-beta"]


@pytest.mark.parametrize("protocol", PATHS)
def test_an_account_is_named_with_the_callers_own_key_and_never_with_the_routes(start, protocol):
    for headers in headers_of_every_call(start, protocol, ACCOUNT, forward_key=True, api_key=None):
        assert {name: headers.get(name) for name in ACCOUNT} == ACCOUNT
    assert not any("openai-project" in headers for headers in headers_of_every_call(start, protocol, ACCOUNT))


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_listed_headers_are_passed_on_but_never_the_proxys_own_key(start, protocol):
    sent = {"x-api-key": "the-proxys-key", "x-team": "a", "Helicone-Session-Id": "b", "other": "c"}
    auth = {"auth": {"keys": [{"name": "team", "key": "the-proxys-key"}]}}
    for headers in headers_of_every_call(start, protocol, sent, auth, forward_headers=["X-*", "helicone-session-id"]):
        assert (headers["x-team"], headers["helicone-session-id"], headers.get("other")) == ("a", "b", None)
        assert "the-proxys-key" not in str(headers)


@pytest.mark.parametrize(("name", "cause"), [("Authorization", "never passed on"), ("x-team: a", "name of a header")])
def test_a_header_that_cannot_be_passed_on_is_refused_by_name(name, cause):
    with pytest.raises(ValidationError, match=cause):
        Route(name="chat", forward_headers=name)


def test_a_printed_target_does_not_show_its_key():
    target = Providers([Route(name="chat", model="openai/m", api_key="sk-secret")], {}).resolve("chat")
    assert target.api_key == "sk-secret"
    assert "sk-secret" not in repr(target)


DATED = "api-version=2024-10-21"
AZURE_CHAT = f"/openai/deployments/prod/chat/completions?{DATED}"
AZURE_RESPONSES = "/openai/v1/responses?api-version=preview"


@pytest.mark.parametrize("client", PATHS)
@pytest.mark.parametrize(
    ("model", "pasted", "protocols", "path"),
    [
        ("openai/m", f"/v1/?{DATED}", None, f"/v1/chat/completions?{DATED}"),
        ("openai/m", f"/v1/chat/completions?{DATED}", None, f"/v1/chat/completions?{DATED}"),
        ("openai/m", f"/v1/responses?{DATED}", ["responses"], f"/v1/responses?{DATED}"),
        ("openai/m", "/gateway/messages", ["messages"], "/gateway/messages"),
        ("anthropic/m", "/v1/messages?beta=true", None, "/v1/messages?beta=true"),
        ("azure/gpt-4o", AZURE_CHAT, None, AZURE_CHAT),
        ("azure/gpt-4o", AZURE_CHAT, ["chat"], AZURE_CHAT),
        ("azure/prod", f"/?{DATED}", ["chat"], AZURE_CHAT),
        ("azure/prod", "/openai/responses?api-version=preview", ["responses"], AZURE_RESPONSES),
        ("azure/prod", "/openai/v1/", ["chat"], "/openai/v1/chat/completions"),
    ],
)
def test_an_address_works_as_it_was_pasted(start, client, model, pasted, protocols, path):
    with Recorder() as server:
        rig = start(model=model, api_base=server.url + pasted, protocols=protocols)
        rig.client(protocol=client).send([user("Hi.")])
    (request,) = server.posts
    assert request.path == path
    assert "provider-secret" in str(request.headers)


@pytest.mark.parametrize(("key", "header"), [("0123abcd", "api-key"), ("eyJhbGciOi.token", "authorization")])
def test_azure_gets_a_key_or_a_token_in_the_header_that_it_reads(start, key, header):
    with Recorder() as server:
        rig = start(model="azure/prod", api_base=server.url, api_key=key, protocols=["responses"])
        rig.client(protocol="responses").send([user("Hi.")])
    (request,) = server.received
    assert request.path == "/openai/v1/responses"
    assert [name for name, value in request.headers.items() if key in value] == [header]
