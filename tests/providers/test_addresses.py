import pytest

from tests.support.clients import PATHS, user
from tests.support.recorder import Recorder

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
