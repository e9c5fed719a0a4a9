import pytest

from tests.support.clients import turns, user

AUTH = {
    "auth": {
        "keys": [
            {"name": "ann", "key": "ann-secret-1"},
            {"name": "ann", "key": "ann-secret-2"},
            {"name": "bob", "key": "bob-secret"},
        ],
        "admin_key": "admin-secret",
    }
}
ONE = "/context/conversations/talk"
GUARDED = [
    *(
        ("POST", f"/v1/{path}")
        for path in ("chat/completions", "responses", "messages", "messages/count_tokens", "embeddings")
    ),
    *(
        ("GET", path)
        for path in ("/v1/models", "/v1/models/chat", "/v1/responses/x", "/metrics", "/context/conversations")
    ),
    *(("GET", ONE + rest) for rest in ("", "/export", "/requests", "/requests/1")),
    ("POST", "/context/preview"),
    ("DELETE", ONE),
]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_with_auth_every_route_but_the_probes_needs_a_key(start):
    rig = start(AUTH)
    for headers in ({}, bearer("wrong"), {"x-api-key": "é".encode()}):
        assert {rig.http.request(method, path, headers=headers).status_code for method, path in GUARDED} == {401}
    assert [rig.http.get(path).status_code for path in ("/healthz", "/readyz", "/ui/")] == [200] * 3


@pytest.mark.parametrize("settings", [AUTH, {}])
def test_tenants_that_use_one_id_share_nothing(start, provider, settings):
    rig = start(settings)
    rig.client(key="ann-secret-1").send([user("I am Ann.")])
    for method, path in GUARDED[-6:-2] + GUARDED[-1:]:
        assert rig.http.request(method, path, headers=bearer("bob-secret"), params={"tenant": "ann"}).status_code == 404
    assert rig.conversations(**bearer("bob-secret")) == []
    rig.client(key="bob-secret").send([user("I am Bob.")])
    assert "Ann" not in provider.last.text
    assert len(rig.export(**{"x-api-key": "ann-secret-1"})) == 2
    assert rig.http.get("/metrics", headers=bearer("bob-secret")).status_code == 403


def test_two_keys_of_one_name_are_one_tenant_and_the_admin_sees_all(start):
    rig = start(AUTH)
    for key in ("ann-secret-1", "ann-secret-2", "bob-secret"):
        rig.client(key=key).send([user(f"Hello {key[-1]}.")])
    admin = bearer("admin-secret")
    assert {(row["tenant"], row["messages"]) for row in rig.conversations(**admin)} == {("ann", 4), ("bob", 2)}
    assert rig.http.get(ONE, headers=admin).status_code == 409
    assert rig.http.get(ONE, headers=admin, params={"tenant": "bob"}).json()["messages"] == 2
    assert rig.http.get("/metrics", headers=admin).status_code == 200


def test_without_auth_only_a_direct_local_caller_sees_every_tenant(start):
    rig = start()
    rig.client(key="some-key").send([user("Private.")])
    assert len(rig.conversations()) == 1
    for header in ("x-forwarded-for", "forwarded", "x-real-ip", "via"):
        assert rig.conversations(**{header: "127.0.0.1"}) == []
    assert start({"server": {"host": "0.0.0.0"}}).conversations() == []


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example"},
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_without_auth_a_web_page_can_neither_read_nor_spend(start, provider, headers):
    rig = start()
    assert {rig.http.request(method, path, headers=headers).status_code for method, path in GUARDED} == {403}
    assert provider.seen == []


def test_listed_origins_and_hosts_are_let_in(start):
    rig = start({"server": {"cors_origins": ["https://app.example"], "allowed_hosts": ["*.corp.example"]}})
    response = rig.http.get("/v1/models", headers={"origin": "https://app.example", "host": "llm.corp.example"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://app.example")
    assert "X-Conversation-Id" in response.headers["access-control-expose-headers"]


def test_a_route_can_pass_on_the_callers_key_and_no_key_is_stored_or_logged(start, provider, caplog):
    caplog.set_level("INFO", "context_proxy")
    rig = start(forward_key=True, api_key=None)
    rig.client(key="callers-provider-key").send([*turns(30), user("Confidential words.")])
    assert {seen.headers["authorization"] for seen in provider.seen} == {"Bearer callers-provider-key"}
    assert rig.client().post([user("No key.")]).status_code == 401
    rig.stop()
    assert b"callers-provider-key" not in rig.path.read_bytes()
    assert "chat 200 model=chat conversation=talk action=compressed" in caplog.text
    assert not any(text in caplog.text for text in ("callers-provider-key", "Confidential"))


def test_with_auth_the_proxys_own_key_is_never_passed_on(start, provider):
    client = start(AUTH, forward_key=True, api_key=None).client(key="bob-secret")
    assert client.post([user("Hello.")]).json()["error"]["code"] == "missing_provider_key"
    client.headers["x-provider-key"] = "bobs-own"
    client.send([user("Hello.")])
    assert provider.last.headers["authorization"] == "Bearer bobs-own"


def test_stated_limits_give_clear_refusals(start):
    rig = start({"server": {"max_body_mb": 1}})
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        assert rig.http.post("/v1/messages", content=content).json()["error"]["type"] == "request_too_large"
    assert "X-Conversation-Id" in rig.client("x" * 257).post([user("Hello.")]).json()["error"]["message"]
    many = rig.http.post("/v1/chat/completions", json={"model": "chat", "messages": [{}] * 200_001})
    assert "limit is 200,000" in many.json()["error"]["message"]
    assert rig.client(model="unheard-of").post([user("Hello.")]).json()["error"]["code"] == "model_not_found"
