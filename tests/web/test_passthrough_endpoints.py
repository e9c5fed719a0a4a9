"""The endpoints that are not conversations, from the real SDKs to a provider that records what it is sent."""

import http.client
import json
import logging
import random
import socket
import threading
import tracemalloc
from email import policy
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import anthropic
import httpx
import openai
import pytest

from context_proxy.cli.main import main
from context_proxy.errors import UsageError
from context_proxy.providers.routes import load_settings
from testbed.process import eventually
from tests.support.rig import Rig

KEY = "upstream-secret"
AUDIO = random.Random(1).randbytes(600_000)  # enough to go to disk
WAIT = 20


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return lambda: self.server.take(self)

    def read(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if "transfer-encoding" in self.headers:
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()

    def start(self, status=200, headers=()):
        self.send_response(status)
        for name, value in {"content-type": "application/json", "connection": "close", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, value, status=200, headers=()):
        self.read()
        self.start(status, headers)
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def parts(self):
        head = f"content-type: {self.headers['content-type']}\r\n\r\n".encode()
        form = BytesParser(policy=policy.HTTP).parsebytes(head + self.body)
        return [
            (part.get_param("name", header="content-disposition"), part.get_filename(), part.get_payload(decode=True))
            for part in form.iter_parts()
        ]

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.calls = []
        self.reply = lambda call: call.answer({"id": "made", "text": "heard", "data": []})

    def take(self, call):
        self.calls.append(call)
        self.reply(call)


@pytest.fixture(scope="module")
def server():
    with Upstream() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def upstream(server, caplog):
    caplog.set_level(logging.INFO, "context_proxy")
    server.reset()
    return server


def route(server, name, model, **more):
    return {"name": name, "model": model, "api_base": f"{server.url}/v1", "api_key": KEY, **more}


@pytest.fixture(scope="module")
def rig(server, tmp_path_factory):
    routes = [
        route(server, "claude", "anthropic/claude-sonnet-4-5", protocols="messages"),
        route(server, "media", "openai/real"),
        route(server, "hasty", "openai/real", timeout=0.05),
        route(server, "own", "openai/real", api_key=None, forward_key=True),
        # As globs, these do not make the proxy load LiteLLM when it starts.
        route(server, "azure-*", "azure/*", api_base=server.url, litellm_params={"api_version": "2025-04-01"}),
        route(server, "cohere-*", "cohere/*", api_base=server.url),
    ]
    settings = {"routes": routes, "passthrough": "media", "server": {"max_body_mb": 10}}
    rig = Rig(server, tmp_path_factory.mktemp("passthrough"), settings)
    yield rig
    rig.stop()


@pytest.fixture(scope="module")
def sdk(rig):
    with openai.OpenAI(base_url=f"{rig.url}/v1", api_key="callers-key", max_retries=0, timeout=WAIT) as sdk:
        yield sdk


def send_raw(rig, method, path):
    """httpx would tidy the path."""
    connection = http.client.HTTPConnection(urlsplit(rig.url).netloc, timeout=WAIT)
    connection.request(method, path)
    with connection.getresponse() as response:
        answer = response.status, json.load(response)["error"]
    connection.close()
    return answer


def logged(caplog, text):
    eventually(lambda: any(text in line for line in caplog.messages))
    return next(line for line in caplog.messages if text in line)


@pytest.mark.parametrize(
    ("path", "fields", "call"),
    [
        ("completions", {"prompt": "Once"}, lambda sdk: sdk.completions.create),
        ("moderations", {"input": "Hi"}, lambda sdk: sdk.moderations.create),
        ("decisions", {"input": "Hi", "questions": []}, lambda sdk: sdk.decisions.create),
        ("images/generations", {"prompt": "A gate"}, lambda sdk: sdk.images.generate),
        ("audio/speech", {"input": "Hi", "voice": "ash"}, lambda sdk: sdk.audio.speech.create),
        ("rerank", {"query": "a"}, lambda sdk: lambda **body: sdk.post("/rerank", body=body, cast_to=object)),
    ],
)
def test_json_goes_to_the_models_route(rig, sdk, upstream, caplog, path, fields, call):
    call(sdk)(model="media", **fields)
    (seen,) = upstream.calls
    assert (seen.path, seen.headers["authorization"]) == (f"/v1/{path}", f"Bearer {KEY}")
    assert json.loads(seen.body) == {"model": "real", **fields}
    logged(caplog, f"{path} 200 model=media")
    eventually(lambda: rig.metric(f'requests_total{{protocol="{path}",route="media",status="200"}}'))


def test_forms_keep_their_files_and_repeated_fields(sdk, upstream):
    file = ("café 1.wav", AUDIO, "audio/wav")
    assert sdk.audio.translations.create(model="media", file=file, prompt="Grüße").text == "heard"
    sdk.images.edit(model="media", prompt="Join", image=[("a.png", b"A"), ("b.png", b"")])
    translation, edit = upstream.calls
    model = ("model", None, b"real")
    assert translation.parts() == [model, ("prompt", None, "Grüße".encode()), ("file", "café 1.wav", AUDIO)]
    assert b"Content-Type: audio/wav" in translation.body
    assert edit.parts() == [model, ("prompt", None, b"Join"), ("image[]", "a.png", b"A"), ("image[]", "b.png", b"")]


def test_a_model_after_a_large_file_is_found_without_holding_the_file(rig, upstream):
    size = 8 * 2**20
    received = []

    def drain(call):
        left = int(call.headers["content-length"])
        while left:
            left -= len(call.rfile.read(min(left, 2**16)))
        received.append(int(call.headers["content-length"]))
        call.start()

    def form():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
        yield from (b"x" * 2**16 for _ in range(size // 2**16))
        yield b'\r\n--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nmedia\r\n--b--\r\n'

    upstream.reply = drain
    headers = {"content-type": "multipart/form-data; boundary=b"}
    tracemalloc.start()
    try:
        rig.http.post("/v1/audio/transcriptions", content=form(), headers=headers).raise_for_status()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 2 < size < received[0]


def test_only_the_routes_model_is_sent_where_a_form_names_two(rig, upstream):
    rig.http.post("/v1/images/edits?model=dear", files=[("model", (None, "dear")), ("model", (None, "media"))])
    assert (upstream.calls[0].path, upstream.calls[0].parts()) == ("/v1/images/edits", [("model", None, b"real")])


FIELD = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nmedia\r\n'
FILE = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\nsound\r\n'


@pytest.mark.parametrize(
    ("content", "status", "code"),
    [
        pytest.param(b"nonsense", 400, "invalid_form", id="no form"),
        pytest.param(FIELD + FILE % b"a", 400, "invalid_form", id="cut short"),
        pytest.param(FIELD + FILE % b"a" * 65 + b"--b--", 400, "invalid_form", id="too many files"),
        pytest.param(FIELD + FILE % b"a\x1bb" + b"--b--", 400, "invalid_request", id="control character"),
        pytest.param(FILE % b"a" + b"--b--", 400, "invalid_request", id="no model"),
        pytest.param(FIELD.replace(b"media", b"absent") + b"--b--", 404, "model_not_found", id="no route"),
        pytest.param([FILE % b"a", b"x" * 11 * 2**20], 413, "request_too_large", id="too large"),
    ],
)
def test_a_bad_form_goes_nowhere(rig, upstream, content, status, code):
    headers = {"content-type": "multipart/form-data; boundary=b"}
    response = rig.http.post("/v1/audio/transcriptions", content=content, headers=headers)
    assert (response.status_code, response.json()["error"]["code"], upstream.calls) == (status, code, [])


def test_a_moderation_with_no_model(start, upstream):
    claude, first, account = (
        route(upstream, "claude", "anthropic/claude-sonnet-4-5", protocols="messages"),
        route(upstream, "first", "openai/real", api_key="first"),
        route(upstream, "account", "openai/real", api_key="account"),
    )
    named = route(upstream, "omni-moderation-latest", "openai/guard", api_key="named")
    for settings, key, model in [
        ({"routes": [claude, first, account]}, "first", None),
        ({"routes": [first, account], "passthrough": "account"}, "account", None),
        ({"routes": [account, named], "passthrough": "account"}, "named", "guard"),
    ]:
        start(settings).http.post("/v1/moderations", json={"input": "Hi"}).raise_for_status()
        seen = upstream.calls.pop()
        assert (seen.headers["authorization"], json.loads(seen.body).get("model")) == (f"Bearer {key}", model)
    refusal = start({"routes": [claude]}).http.post("/v1/moderations", json={"input": "Hi"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (404, "model")


def test_azure_is_addressed_by_deployment(sdk, upstream):
    sdk.audio.transcriptions.create(model="azure-ears", file=b"sound")
    (seen,) = upstream.calls
    assert seen.path == "/openai/deployments/ears/audio/transcriptions?api-version=2025-04-01"
    assert (seen.headers["api-key"], seen.headers["authorization"]) == (KEY, None)


def test_a_route_may_pass_the_callers_key_on(rig, sdk, upstream):
    sdk.completions.create(model="own", prompt="Once")
    assert rig.http.post("/v1/completions", json={"model": "own"}).status_code == 401
    assert [seen.headers["authorization"] for seen in upstream.calls] == ["Bearer callers-key"]


def test_litellm_reranks_and_sees_only_known_fields(rig, upstream):
    results = [{"index": 1, "relevance_score": 0.9}]
    upstream.reply = lambda call: call.answer({"id": "ranked", "results": results, "meta": {}})
    body = {"model": "cohere-rank", "query": "b", "documents": ["a", "b"], "api_base": f"{upstream.url}/elsewhere"}
    response = rig.http.post("/v1/rerank", json=body).raise_for_status()
    assert (response.json()["results"][0]["index"], response.headers["x-context-ignored"]) == (1, "api_base")
    (seen,) = upstream.calls
    assert (seen.path, json.loads(seen.body)["model"]) == ("/v2/rerank", "rank")


def test_a_route_that_only_litellm_reaches_says_so(sdk, upstream):
    with pytest.raises(openai.BadRequestError, match="only through LiteLLM"):
        sdk.audio.speech.create(model="cohere-any", input="Hi", voice="ash")
    assert upstream.calls == []


def test_a_refusal_comes_back_as_given_without_the_key(sdk, upstream):
    limits = {"retry-after": "7", "x-ratelimit-remaining-requests": "0"}
    upstream.reply = lambda call: call.answer({"error": {"message": f"Slow down, {KEY}."}}, 429, limits)
    with pytest.raises(openai.RateLimitError) as raised:
        sdk.images.generate(model="media", prompt="A gate")
    assert raised.value.body == {"message": "Slow down, [key removed]."}
    assert limits.items() <= raised.value.response.headers.items()


def test_a_redirect_and_a_silence_are_failures(rig, upstream):
    upstream.reply = lambda call: call.answer({}, 307, {"location": f"{upstream.url}/elsewhere"})
    assert rig.http.post("/v1/completions", json={"model": "media"}).status_code == 502
    assert len(upstream.calls) == 1
    upstream.reply = lambda call: call.rfile.read()
    assert rig.http.post("/v1/completions", json={"model": "hasty"}).status_code == 504


def test_a_reply_is_streamed_and_a_client_that_leaves_ends_it(sdk, upstream, caplog):
    closed = threading.Event()

    def speak(call):
        call.answer(b"\xff\xfb", headers={"content-type": "audio/mpeg"})
        call.rfile.read()
        closed.set()

    upstream.reply = speak
    with sdk.audio.speech.with_streaming_response.create(model="media", input="Hi", voice="ash") as speech:
        assert (speech.headers["content-type"], next(speech.iter_bytes())) == ("audio/mpeg", b"\xff\xfb")
    assert closed.wait(WAIT)
    logged(caplog, "audio/speech 499 client_left")


def test_a_reply_that_breaks_off_does_not_pass_for_a_whole_one(rig, upstream, caplog):
    upstream.reply = lambda call: call.answer(b"half", headers={"content-length": "8"})
    with pytest.raises(httpx.RemoteProtocolError):
        rig.http.get("/v1/files/file-1/content")
    logged(caplog, "files 200 upstream_unreachable")


def test_the_account_is_reached_with_any_method_and_query(sdk, upstream, caplog):
    assert sdk.files.create(file=("in.jsonl", AUDIO), purpose="batch").id == "made"
    sdk.files.list(after="a&b=c/é+", limit=2)
    sdk.files.delete("file-1")
    sdk.uploads.parts.create("upload_1", data=b"part")
    sdk.batches.cancel("batch_1")
    sdk.vector_stores.search("vs_1", query="gate")
    assert [f"{seen.command} {urlsplit(seen.path).path}" for seen in upstream.calls] == [
        *("POST /v1/files", "GET /v1/files", "DELETE /v1/files/file-1", "POST /v1/uploads/upload_1/parts"),
        *("POST /v1/batches/batch_1/cancel", "POST /v1/vector_stores/vs_1/search"),
    ]
    assert {seen.headers["authorization"] for seen in upstream.calls} == {f"Bearer {KEY}"}
    upload, listing, *_, search = upstream.calls
    assert upload.parts() == [("purpose", None, b"batch"), ("file", "in.jsonl", AUDIO)]
    assert dict(parse_qsl(urlsplit(listing.path).query)) == {"after": "a&b=c/é+", "limit": "2"}
    assert json.loads(search.body) == {"query": "gate"}
    logged(caplog, "files 200 DELETE /v1/files/file-1")


def test_a_browser_does_not_run_a_downloaded_file(sdk, upstream):
    upstream.reply = lambda call: call.answer(b"<p>Hi", headers={"content-type": "text/html"})
    download = sdk.files.content("file-1")
    assert (download.content, download.response.headers["content-security-policy"]) == (b"<p>Hi", "sandbox")


def test_an_upload_is_streamed_and_a_client_that_leaves_ends_it(rig, upstream, caplog):
    received = []

    def listen(call):
        received.append(call.rfile.read(5))
        received.append(call.rfile.read())

    upstream.reply = listen
    with socket.create_connection(("127.0.0.1", urlsplit(rig.url).port)) as client:
        client.sendall(b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500000000\r\n\r\nfirst")
        eventually(lambda: received)
    eventually(lambda: received == [b"first", b""])
    logged(caplog, "files 499 client_left")


def test_a_refusal_that_comes_before_the_upload_ends_is_passed_on(rig, upstream):
    def refuse(call):
        call.start(413, {"content-length": "2"})
        call.wfile.write(b"{}")
        call.rfile.read()

    upstream.reply = refuse
    with socket.create_connection(("127.0.0.1", urlsplit(rig.url).port), timeout=WAIT) as client:
        client.sendall(b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500000000\r\n\r\nfirst")
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_anthropics_files_and_batch_results_come_through_the_proxy(start, upstream):
    rig = start(
        {
            "routes": [route(upstream, "claude", "anthropic/claude-sonnet-4-5", protocols="messages")],
            "passthrough": "claude",
        }
    )
    batch = {"id": "msgbatch_1", "results_url": f"{upstream.url}/v1/messages/batches/msgbatch_1/results"}
    replies = {"results": {"custom_id": "one", "result": {"type": "expired"}}, "batches": {"data": [batch]}}
    upstream.reply = lambda call: call.answer(replies.get(call.path.rpartition("/")[2], batch))
    with anthropic.Anthropic(base_url=rig.url, api_key="callers-key", max_retries=0) as sdk:
        assert [result.custom_id for result in sdk.messages.batches.results("msgbatch_1")] == ["one"]
        assert sdk.messages.batches.list().data[0].results_url == "/v1/messages/batches/msgbatch_1/results"
        sdk.beta.files.upload(file=("a.txt", b"text"))
    assert {seen.headers["x-api-key"] for seen in upstream.calls} == {KEY}
    assert upstream.calls[-1].parts() == [("file", "a.txt", b"text")]


def test_the_account_is_closed_unless_the_setting_opens_it(start, upstream):
    rig = start({"routes": [route(upstream, "media", "openai/real")]})
    for path, headers, kind in [
        ("/v1/files", {}, "invalid_request_error"),
        ("/v1/files", {"anthropic-version": "2023-06-01"}, "not_found_error"),
        ("/v1/messages/batches", {}, "not_found_error"),
    ]:
        response = rig.http.get(path, headers=headers)
        assert (response.status_code, response.json()["error"]["type"]) == (404, kind)
        assert "`passthrough`" in response.text
    assert upstream.calls == []


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/v1/organization/admin_api_keys", "administers"),
        ("/v1/fine_tuning/jobs", "administers"),
        ("/v1/threads", "keeps state"),
        ("/v1/realtime/client_secrets", "WebSocket"),
        ("/v1/files_and_more", "not among"),
        ("/v1/audio/speech/../../organization", "not among"),
        ("/v1/v1/messages", "base URL"),
        ("/files", "base URL"),
        *(
            (f"/v1/files/{spelling}organization/users", "plain name")
            for spelling in (
                "../",
                "%2e%2e/",
                "..%2f",
                "%252e%252e/",
                "..;/",
                "..%5c",
                "a/../../",
                "/",
                "%20../",
                "a%3f",
            )
        ),
    ],
)
def test_a_path_that_is_not_served_says_why(rig, upstream, path, reason):
    status, error = send_raw(rig, "GET", path)
    assert (status, reason in error["message"], upstream.calls) == (404, True, [])


def test_a_method_that_is_not_served(rig, upstream):
    assert send_raw(rig, "TRACE", "/v1/files")[0] == send_raw(rig, "GET", "/v1/completions")[0] == 405
    assert upstream.calls == []


def test_an_unserved_path_is_one_line_of_the_log_and_no_label(rig, upstream, caplog):
    send_raw(rig, "GET", "/v1/odd%0A%1b%ff?key=hidden")
    assert logged(caplog, "/v1/odd").startswith("unserved 404 unknown_route GET /v1/odd%0A%1B%EF%BF%BD ms=")
    assert rig.metric('requests_total{protocol="unserved",route="",status="404"}')
    assert "odd" not in rig.http.get("/metrics").text


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/batches"])
def test_the_usual_checks_apply(rig, start, upstream, path):
    def status(rig, **headers):
        return rig.http.post(path, json={"model": "media"}, headers=headers).status_code

    assert status(rig, origin="https://elsewhere.example") == status(rig, host="elsewhere.example") == 403
    assert status(rig, via=", ".join(["1.1 context-proxy"] * 3)) == 508
    routes = [route(upstream, "media", "openai/real")]
    guarded = start({"routes": routes, "passthrough": "media", "auth": {"keys": [{"name": "web", "key": "web-key"}]}})
    assert (status(guarded), upstream.calls) == (401, [])
    assert status(guarded, authorization="Bearer web-key") == 200


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("caht", "passthrough.*Did you mean 'chat'"),
        ("cloud", "passthrough.*only through LiteLLM"),
        ("*", "passthrough"),
    ],
)
def test_the_setting_must_name_a_route_that_can_be_reached(name, problem):
    routes = [{"name": "chat", "model": "openai/gpt-4o"}, {"name": "cloud", "model": "bedrock/any"}, {"name": "*"}]
    assert load_settings({"routes": routes, "passthrough": "openai/any"}, {}).passthrough
    with pytest.raises(UsageError, match=problem):
        load_settings({"routes": routes, "passthrough": name}, {})


def test_check_shows_the_setting(tmp_path, capsys):
    (tmp_path / "proxy.yaml").write_text("passthrough: openai/any")
    main(["check", "--config", str(tmp_path / "proxy.yaml")])
    assert "vector stores pass to 'openai/any'" in capsys.readouterr().out


@pytest.mark.parametrize("size", [10, 10_000, 100_000])
def test_a_whole_reply_is_sent_once_however_many_writes_it_takes(rig, upstream, size):
    error = {"error": {"message": "x" * size}}
    upstream.reply = lambda call: call.answer(error, 418)
    body = json.dumps({"model": "media", "input": "Go."})
    head = f"POST /v1/moderations HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", rig.http.base_url.port), WAIT) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        reply = b"".join(iter(lambda: client.recv(2**16), b""))
    assert json.loads(reply.partition(b"\r\n\r\n")[2]) == error
