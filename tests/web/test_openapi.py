"""openapi.json against the routes that are served, and the answers that they give."""

import json
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator
from starlette.routing import Route

from context_proxy.settings.schema import Settings
from context_proxy.web.app import Application
from testbed.process import ProxyProcess
from testbed.provider import Provider
from testbed.replies import Say

DOCUMENT = json.loads(files("context_proxy.web").joinpath("openapi.json").read_text())
LIST = "/context/conversations"
ONE = f"{LIST}/{{id}}"
REQUEST = f"{ONE}/requests/{{number}}"
PROTOCOLS = ("chat", "responses", "messages")


def closed(schema: Any) -> Any:
    """The document lets fields be added later. Here, a field that it does not describe is a failure."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False, **inner} if "properties" in schema else inner


def resolved(item: dict[str, Any]) -> dict[str, Any]:
    if "$ref" not in item:
        return item
    *_, section, name = item["$ref"].split("/")
    return DOCUMENT["components"][section][name]


def parameters_of(method: str, path: str) -> dict[str, Any]:
    listed = [*DOCUMENT["paths"][path].get("parameters", []), *DOCUMENT["paths"][path][method].get("parameters", [])]
    return {parameter["name"]: parameter for parameter in map(resolved, listed)}


def body_for(protocol: str, model: str = "priced") -> dict[str, Any]:
    turns = [f"Step {n} was to paint the {'gate' if n == 2 else 'wall'}. " + "It took a while. " * 8 for n in range(40)]
    texts = [*turns, "What about the gate?"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    fields = {
        "chat": {"messages": [{"role": "system", "content": "Be brief."}, *messages]},
        "responses": {"instructions": "Be brief.", "input": messages},
        "messages": {"system": "Be brief.", "messages": messages, "max_tokens": 100},
    }
    return {"model": model, **fields[protocol]}


class Api:
    def __init__(self, url: str) -> None:
        self._url = url

    def send(self, method: str, path: str, key: str, body: Any = None, **headers: str) -> tuple[int, Any, Any]:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self._url + path, data, {"authorization": f"Bearer {key}", **headers}, method=method.upper())
        try:
            response = build_opener(ProxyHandler({})).open(request, timeout=30)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, json.load(response)

    def converse(self, name: str, protocol: str = "chat", key: str = "web-key", model: str = "priced") -> None:
        path = "/v1/" + protocol.replace("chat", "chat/completions")
        assert self.send("post", path, key, body_for(protocol, model), **{"x-conversation-id": name})[0] == 200

    def checked(self, method: str, path: str, status: int, key: str = "web-key", body: Any = None, **given: Any) -> Any:
        """Makes the call, and holds both it and its answer to the document."""
        described = parameters_of(method, path)
        query = {name: value for name, value in given.items() if described[name]["in"] == "query"}
        filled = path.format(**{name: quote(str(value), safe="") for name, value in given.items()})
        actual, headers, answer = self.send(method, f"{filled}?{urlencode(query)}", key, body)
        assert actual == status, answer
        response = resolved(DOCUMENT["paths"][path][method]["responses"][str(status)])
        schema = response["content"][headers.get_content_type()]["schema"]
        Draft202012Validator({**schema, "components": closed(DOCUMENT["components"])}).validate(answer)
        assert [name for name in response.get("headers", {}) if name not in headers] == []
        return answer


@pytest.fixture(scope="module")
def api(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Api]:
    with Provider() as provider:
        shared = {"api_base": provider.url, "api_key": "unused", "transport": "direct", "protocols": list(PROTOCOLS)}
        keys = [{"name": "web", "key": "web-key"}, {"name": "app", "key": "app-key"}]
        settings = {
            "server": {"max_body_mb": 0.1},
            "auth": {"keys": keys, "admin_key": "admin-key"},
            "defaults": shared,
            "routes": [
                {"name": "priced", "model": "openai/gpt-4o", "context_window": 1500},
                {"name": "unknown", "model": "openai/home-made"},
            ],
        }
        with ProxyProcess(tmp_path_factory.mktemp("openapi"), settings) as proxy:
            api = Api(proxy.url)
            for protocol in PROTOCOLS:
                api.converse(protocol, protocol)
            api.converse("unknown", model="unknown")
            api.converse("chat", key="app-key")
            yield api


def test_the_document_is_valid() -> None:
    assert [error.message for error in OpenAPIV31SpecValidator(DOCUMENT).iter_errors()] == []


def test_it_describes_exactly_the_routes_that_are_served(tmp_path: Path) -> None:
    site = Application(Settings(store=f"sqlite:///{tmp_path / 'store.db'}")).site
    routes = [route for route in site.routes if isinstance(route, Route) and route.path.startswith("/context")]
    served = {(method.lower(), route.path_format) for route in routes for method in route.methods - {"HEAD"}}
    described = {(method, path) for path, item in DOCUMENT["paths"].items() for method in item.keys() - {"parameters"}}
    assert described == served


def test_it_is_served_with_no_key(api: Api) -> None:
    assert api.checked("get", "/context/openapi.json", 200, key="") == DOCUMENT


def test_a_profile(api: Api) -> None:
    profile = "/context/users/{id}/profile"
    added = api.checked("post", profile, 200, body={"text": "No olives."}, id="pia", space="home")
    assert api.checked("get", profile, 200, id="pia", space="home")["data"] == [added]
    for method, status in ("put", 404), ("delete", 200), ("delete", 404), ("put", 200):
        api.checked(method, profile + "/{statement}", status, id="pia", space="home", statement=added["id"])
    api.checked("post", profile, 400, body={}, id="pia")
    api.checked("delete", "/context/users/{id}", 200, id="pia")


def test_pages_of_conversations(api: Api) -> None:
    first = api.checked("get", LIST, 200, limit=3)
    rest = api.checked("get", LIST, 200, after=first["next"])
    assert [row["id"] for row in first["data"] + rest["data"]] == ["unknown", "messages", "responses", "chat"]
    assert (first["sees_all"], rest["next"]) == (False, None)
    theirs = api.checked("get", LIST, 200, key="admin-key", tenant="app", q="CHAT")
    assert (theirs["sees_all"], [row["tenant"] for row in theirs["data"]]) == (True, ["app"])


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_compressed_conversation(api: Api, name: str) -> None:
    overview = api.checked("get", ONE, 200, id=name)
    (row,) = api.checked("get", f"{ONE}/requests", 200, id=name)["data"]
    explanation = api.checked("get", REQUEST, 200, id=name, number=1)
    assert row == explanation["request"]
    assert row["saved_tokens"] == overview["saved_tokens"]
    assert explanation["summaries"][-1]["end"] == explanation["folded"]
    assert explanation["recalled_into"] == [40]
    outline = api.checked("get", f"{REQUEST}/prompt", 200, id=name, number=1, outline="true")
    assert outline["data"][-1]["position"] == outline["total"] - 1 > len(outline["data"])
    (branch,) = api.checked("get", f"{ONE}/branches", 200, id=name)["data"]
    assert api.checked("get", f"{ONE}/branches/{{branch}}/messages", 200, id=name, branch=branch["id"])["total"] == 42
    assert explanation["data"][2]["fate"] == "recalled"
    assert "paint the gate" in json.dumps(api.checked("get", f"{ONE}/export", 200, id=name)["messages"])


@pytest.mark.parametrize("by", ["day", "tenant", "route", "user"])
def test_usage(api: Api, by: str) -> None:
    api.send("post", "/v1/chat/completions", "app-key", {**body_for("chat"), "user": "ann"})
    assert api.checked("get", "/context/usage", 200, key="admin-key", by=by)["data"]


def test_the_overview(api: Api) -> None:
    assert api.checked("get", "/context/status", 200)["tenant"] == "web"
    assert api.checked("get", "/context/usage/conversations", 200)["data"][-1]["id"] == "unknown"


def test_look_ups_and_their_replay(tmp_path: Path) -> None:
    with Provider() as provider:
        replies = iter([Say("", [("own", "context_recall", {"ref": "m3"})]), Say("Found it."), Say("Done.")])
        provider.answer = lambda _: next(replies)
        route = {"name": "priced", "model": "openai/gpt-4o", "context_window": 1500, "recall": {"tool": "always"}}
        upstream = {"api_base": provider.url, "api_key": "unused", "transport": "direct"}
        with ProxyProcess(tmp_path, {"routes": [route | upstream]}) as proxy:
            api = Api(proxy.url)
            api.converse("talk")
            body = body_for("chat")
            body["messages"] += [{"role": "assistant", "content": "Found it."}, {"role": "user", "content": "Good."}]
            api.send("post", "/v1/chat/completions", "web-key", body, **{"x-conversation-id": "talk"})
            assert [row["lookups"] for row in api.checked("get", f"{ONE}/requests", 200, id="talk")["data"]] == [1, 0]
            first, second = (api.checked("get", REQUEST, 200, id="talk", number=number) for number in (1, 2))
            assert '"quotes": [2]' in json.dumps(api.checked("get", f"{REQUEST}/prompt", 200, id="talk", number=2))
    assert first["rounds"][0]["lookups"][0]["messages"] == [2]
    assert second["replays"][0]["rounds"] == first["rounds"]


def test_a_model_with_no_known_price_or_window(api: Api) -> None:
    assert api.checked("get", ONE, 200, id="unknown")["saved_usd"] is None
    explanation = api.checked("get", REQUEST, 200, id="unknown", number=1)
    assert (explanation["request"]["budget"], explanation["summary_message"]) == (None, None)


@pytest.mark.parametrize(
    ("selection", "indexes"),
    [
        ({"q": "GATE"}, [2, 40]),
        ({"q": "gate", "fate": "recalled"}, [2]),
        ({"q": "gate", "forwarded": "true"}, [40]),
        ({"from": 3, "to": 9, "start": 1, "limit": 2}, [4, 5]),
        ({"start": -1}, [40]),
    ],
)
def test_a_selection_of_messages(api: Api, selection: dict[str, Any], indexes: list[int]) -> None:
    explanation = api.checked("get", REQUEST, 200, id="chat", number=1, **selection)
    assert [message["index"] for message in explanation["data"]] == indexes


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_preview(api: Api, protocol: str) -> None:
    body = api.checked("post", "/context/preview", 200, body=body_for(protocol), protocol=protocol)
    assert "[SUMMARIZED CONTEXT]" in json.dumps(body)


@pytest.mark.parametrize("name", ["plain", "a/b c?#%", "a/export", "a/requests", "a/requests/1"])
def test_any_id_can_be_read_and_deleted(api: Api, name: str) -> None:
    api.converse(name)
    assert api.checked("get", ONE, 200, id=name)["id"] == name
    assert len(api.checked("get", f"{ONE}/requests", 200, id=name)["data"]) == 1
    assert api.checked("delete", ONE, 200, id=name)["id"] == name
    assert api.checked("get", ONE, 404, id=name)["error"]["code"] == "conversation_not_found"


@pytest.mark.parametrize(
    ("method", "path", "status", "code", "given"),
    [
        ("get", LIST, 401, "invalid_api_key", {"key": "wrong"}),
        ("get", LIST, 400, "invalid_request", {"after": "nonsense"}),
        ("get", ONE, 404, "conversation_not_found", {"id": "unknown", "key": "app-key", "tenant": "web"}),
        ("delete", ONE, 409, "ambiguous_conversation", {"id": "chat", "key": "admin-key"}),
        ("get", REQUEST, 404, "request_not_found", {"id": "chat", "number": 2}),
        ("get", REQUEST, 400, "invalid_request", {"id": "chat", "number": 1, "fate": "lost"}),
        ("post", "/context/preview", 400, "invalid_request", {"body": {"model": "priced"}}),
        ("post", "/context/preview", 404, "model_not_found", {"body": body_for("chat", "absent")}),
        ("post", "/context/preview", 413, "request_too_large", {"body": {"model": "x" * 110_000}}),
    ],
)
def test_a_refusal(api: Api, method: str, path: str, status: int, code: str, given: dict[str, Any]) -> None:
    assert api.checked(method, path, status, **given)["error"]["code"] == code


@pytest.mark.parametrize("path", [LIST, f"{ONE}/requests", REQUEST, f"{REQUEST}/prompt"])
def test_the_stated_bounds_are_the_real_ones(api: Api, path: str) -> None:
    place = {name: {"id": "chat", "number": 1}[name] for name in re.findall(r"{(\w+)}", path)}
    schemas = {name: parameter["schema"] for name, parameter in parameters_of("get", path).items()}
    bounded = {name: schema for name, schema in schemas.items() if "maximum" in schema}
    assert "limit" in bounded
    for name, schema in bounded.items():
        for edge, beyond in ((schema["minimum"], -1), (schema["maximum"], 1)):
            api.checked("get", path, 200, **place, **{name: edge})
            assert api.checked("get", path, 400, **place, **{name: edge + beyond})["error"]["param"] == name
