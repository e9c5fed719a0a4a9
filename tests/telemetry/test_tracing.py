"""Traces, as a collector on loopback gets them. Stopping a proxy sends its last spans."""

import json
import subprocess
import sys
import threading

import psutil
import pytest
from opentelemetry import trace

from context_proxy.telemetry import otel
from context_proxy.telemetry.tracing import is_wanted
from testbed import replies
from testbed.process import ProxyProcess, eventually
from testbed.provider import Raw, error, note_tags
from testbed.replies import Say
from tests.recall_tool.test_lookups import RUN, WINDOW, lookup, script
from tests.support.clients import PATHS, Client, turns, user
from tests.support.collector import Collector
from tests.support.recorder import Recorder
from tests.support.rig import http_client, settings_for

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
HELLO = [user("Hello.")]
# Each says that 70 tokens were read, 50 of them from the cache.
USAGES = {
    "chat": {"prompt_tokens": 70, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 50}},
    "responses": {"input_tokens": 70, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 50}},
    "messages": {
        "input_tokens": 5,
        "output_tokens": 3,
        "cache_read_input_tokens": 50,
        "cache_creation_input_tokens": 15,
    },
}
STOPS = {"chat": "stop", "responses": "completed", "messages": "end_turn"}


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        yield collector


def errors(spans):
    assert all(span.failed == ("error.type" in span.attributes) for span in spans)
    return [span.attributes.get("error.type") for span in spans]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize("protocol", PATHS)
def test_a_request_and_its_call_are_under_the_callers_trace(collector, start, provider, protocol, caplog):
    reply = {**replies.whole(protocol, Say("Hello to you."), 0), "usage": USAGES[protocol]}
    provider.answer = lambda seen: Raw(200, list(replies.events(protocol, reply)) if seen.is_stream else reply)
    rig = start(model="openai/latest")
    client = rig.client(protocol=protocol)
    client.headers |= {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    answers = [client.send(HELLO, stream=stream, max_tokens=99) for stream in (False, True)]
    rig.stop()

    assert len(collector.spans()) == 4
    for request, answer, seen in zip(collector.spans("POST"), answers, provider.seen, strict=True):
        (call,) = collector.children(request)
        assert (request.name, request.kind) == (f"POST {PATHS[protocol]}", "SERVER")
        assert (call.name, call.kind) == ("chat latest", "CLIENT")
        assert (request.trace, request.parent, call.trace) == (TRACE, PARENT, TRACE)
        assert errors([request, call]) == [None, None]
        assert request.attributes["http.response.status_code"] == 200
        assert request.attributes["gen_ai.conversation.id"] == "talk"
        assert request.attributes["context_proxy.request_id"] == answer.headers["x-request-id"]
        assert (call.attributes.pop("gen_ai.response.time_to_first_chunk", 0) > 0) == seen.is_stream
        assert call.attributes == {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.conversation.id": "talk",
            "gen_ai.request.model": "latest",
            "gen_ai.request.max_tokens": 99,
            "gen_ai.request.stream": seen.is_stream,
            "gen_ai.response.id": reply["id"],
            "gen_ai.response.model": "mock",
            "gen_ai.response.finish_reasons": [STOPS[protocol]],
            "gen_ai.usage.input_tokens": 70,
            "gen_ai.usage.output_tokens": 3,
            "gen_ai.usage.cache_read.input_tokens": 50,
            **({"gen_ai.usage.cache_write.input_tokens": 15} if protocol == "messages" else {}),
            "http.response.status_code": 200,
            "server.address": "127.0.0.1",
            "server.port": provider.port,
            "context_proxy.route": "chat",
        }
        assert (seen.headers["traceparent"], seen.headers["tracestate"]) == (f"00-{TRACE}-{call.id}-01", "vendor=1")
    assert request.resource["service.name"] == "context-proxy"
    assert collector.paths == {"/v1/traces"}
    assert warnings(caplog) == []


def test_the_provider_gets_no_trace_header_that_the_caller_did_not_send(collector, start, provider):
    rig = start()
    client = rig.client()
    client.send(HELLO)
    assert "traceparent" not in provider.last.headers
    client.headers["traceparent"] = unsampled = f"00-{TRACE}-{PARENT}-00"
    client.send(HELLO)
    assert provider.last.headers["traceparent"] == unsampled
    rig.stop()
    request, call = collector.spans()
    assert (request.parent, call.parent) == ("", request.id)


def test_tracing_goes_on_after_a_reload(collector, start):
    rig = start()
    rig.app.reload(rig.settings)
    rig.client().send(HELLO)
    rig.stop()
    assert [span.kind for span in collector.spans()] == ["SERVER", "CLIENT"]


def test_each_attempt_and_fallback_is_a_span(collector, start, provider):
    provider.answer = lambda seen: error(503, "Down.") if seen.body["model"] == "mock" else Say("Yes.")
    spare = {"name": "spare", "model": "groq/llama", "context_window": 100_000}  # which is more than it has
    rig = start(routes=[spare], fallbacks=["spare"])
    rig.client().send(turns(30)[:-1])
    rig.stop()
    (request,) = collector.spans("POST")
    calls = [span for span in collector.children(request) if span.kind == "CLIENT"]
    assert [span.name for span in calls] == ["chat mock", "chat llama", "chat llama"]
    assert errors([request, *calls]) == [None, "503", "400", None]
    assert calls[-1].attributes["gen_ai.provider.name"] == "groq"
    assert request.attributes["context_proxy.route"] == "spare"
    assert "context_proxy.fallback" in request.events


@pytest.mark.parametrize(
    ("reply", "stream", "expected"),
    [
        (error(429, "Slow down."), False, [None, "429"]),
        (error(500, "Oops."), False, ["500", "500"]),
        (Raw(200, "<html>"), False, ["upstream_invalid_reply"] * 2),
        (Say("Late.", delay=5), False, ["upstream_timeout"] * 2),
        (Say("One two three.", stop_after=3), True, ["upstream_stream_broken"] * 2),
        (Raw(200, [b'data: {"error": {"message": "No."}}\n\n']), True, ["provider_error"] * 2),
    ],
)
def test_failures_have_a_type(collector, start, provider, reply, stream, expected):
    provider.answer = lambda _: reply
    rig = start(timeout=0.1 if "upstream_timeout" in expected else 30)
    rig.client().post(HELLO, stream=stream)
    rig.stop()
    assert errors(collector.spans()) == expected


def test_a_client_that_leaves_ends_both_spans(collector, start, provider):
    provider.answer = lambda _: Say("word " * 500, pace=0.02)
    rig = start()
    with rig.http.stream(**rig.client().request(HELLO, stream=True)) as response:
        next(response.iter_bytes())
    eventually(lambda: provider.last.abandoned)
    rig.stop()
    assert errors(collector.spans()) == [None, "cancelled"]
    assert collector.spans("POST")[0].attributes["context_proxy.error"] == "client_left"


def test_a_streamed_round_ends_before_its_look_up(collector, start, provider):
    provider.window = WINDOW
    script(provider, Say(calls=[lookup()]), Say("Found."))
    rig = start(context_window=WINDOW, recall={"max_tokens": 0, "tool": "always"})
    rig.client().send(RUN, stream=True)
    rig.stop()
    first, look_up, second = [
        span for span in collector.children(collector.spans("POST")[0]) if "gen_ai.operation.name" in span.attributes
    ]
    assert [span.attributes["gen_ai.response.finish_reasons"] for span in (first, second)] == [["tool_calls"], ["stop"]]
    assert (look_up.name, look_up.attributes["context_proxy.outcome"]) == ("execute_tool context_recall", "found")
    assert first.end <= look_up.start <= look_up.end <= second.start
    assert b"vault" not in b"".join(collector.bodies)


def test_the_proxys_own_calls_are_spans_and_none_holds_anything_private(collector, start, provider):
    provider.embed = lambda texts: [[1.0, float(len(text))] for text in texts]
    provider.write_query_words = lambda _: Say("zebra-word")
    provider.write_notes = lambda _: Say("1: zebra-note")
    helpers = dict.fromkeys(("notes_route", "query_route", "embedding_route"), "helper")
    auth = {"auth": {"keys": [{"name": "web", "key": "zebra-key-0123456789"}]}}
    rig = start(auth, [{"name": "helper", "context_window": 2000}], recall=helpers)
    client = rig.client(key="zebra-key-0123456789", user="zebra-user", stop=["zebra-stop"])
    client.headers["baggage"] = "user=zebra-user"
    client.messages = turns(30)
    for question in ("Where is the zebra?", "Was the zebra by the river?"):
        client.say(question)
        rig.settle()
    provider.answer = lambda _: error(400, "No zebra here.", "zebra_code")
    assert client.post([user("A zebra.")]).status_code == 400
    provider.answer = lambda _: Raw(200, {**replies.whole("chat", Say("A zebra."), 9), "model": "You said: zebra"})
    client.send([user("A zebra.")])
    for path in ("/context/users/zebra-user", "/v1/users/zebra-user", "/v1/models?user=zebra-user"):
        rig.http.get(path, headers=client.headers)
    rig.stop()

    spans = {span.id: span for span in collector.spans()}
    request = "POST /v1/chat/completions"
    assert {(spans[span.parent].name, span.name) for span in spans.values() if span.parent} == {
        *((request, name) for name in ("chat mock", "summary", "wait_for_summary", "retrieval history")),
        *((request, name) for name in ("index_notes", "query_words", "embed_passages")),
        ("retrieval history", "query_words"),  # where no summary had to be waited for
        ("summary", "chat mock"),
        ("index_notes", "chat helper"),
        ("query_words", "chat helper"),
        ("embed_passages", "embeddings helper"),
        ("retrieval history", "embeddings helper"),
    }
    assert len(collector.spans("chat")) == len(provider.seen)
    assert {span.attributes["gen_ai.conversation.id"] for span in spans.values() if span.parent} == {"talk"}
    assert collector.spans("retrieval")[-1].attributes["context_proxy.recalled_tokens"] > 0
    exported = b"".join(collector.bodies).lower()
    assert [word for word in (b"zebra", b"river", b"#u1", b"notes on", b"provider-secret") if word in exported] == []


def test_a_summary_outlives_its_request_and_stays_under_it(collector, start, provider, caplog):
    provider.summarise = lambda seen: Say(note_tags(seen).text, delay=0.3)
    rig = start(summary={"wait_seconds": 0})
    rig.client().send(turns(20)[:-1])
    rig.client("other").send(HELLO)
    rig.stop()
    request, other = collector.spans("POST")
    (summary,) = collector.spans("summary")
    assert summary.parent == request.id and summary.end > request.end and not summary.failed
    assert len(collector.children(summary)) == len(provider.summaries) > 0
    assert [span.name for span in collector.children(other)] == ["chat mock"]
    assert warnings(caplog) == []


def test_a_summary_that_is_written_ahead_is_under_the_request_that_foresaw_it(collector, start, provider):
    provider.summarise = lambda _: error(500, "Down.")
    rig = start()
    client = rig.client()
    client.messages = turns(8)
    while not provider.summaries:
        answer = client.say(turns(1, len(client.messages))[0]["content"])
        rig.settle()
    rig.stop()
    assert answer.headers["x-context-action"] == "none"
    (summary,) = collector.spans("summary")
    assert summary.parent == collector.spans("POST")[-1].id
    assert errors([summary]) == ["summariser_failure"]


def test_notes_that_wait_for_an_earlier_job_are_under_their_own_request(collector, start, provider):
    provider.write_notes = lambda _: Say("none", delay=0 if provider.notes else 0.5)
    rig = start(routes=[{"name": "keys", "context_window": 8000}], recall={"notes_route": "keys"})
    for length in (20, 40):
        rig.client().send(turns(length)[:-1])
    rig.settle()
    rig.stop()
    assert {span.parent for span in collector.spans("index_notes")} == {span.id for span in collector.spans("POST")}


def test_bypassed_and_passed_through_requests_are_traced(collector, start, provider):
    provider.embed = lambda texts: [[1.0]] * len(texts)
    with Recorder({"/v1/audio/speech": {"audio": 1}, "/v1/files/file-7": {"id": 7}}) as upstream:
        rig = start({"passthrough": "voice"}, [{"name": "voice", "api_base": f"{upstream.url}/v1"}])
        client = rig.client()
        client.headers["x-context-bypass"] = "true"
        client.send(HELLO, stream=True)
        rig.http.post("/v1/embeddings", json={"model": "chat", "input": "Hello."}).raise_for_status()
        rig.http.post("/v1/audio/speech", json={"model": "voice", "input": "Hello."}).raise_for_status()
        rig.http.get("/v1/files/file-7").raise_for_status()
        rig.http.get("/v1/files/file-8")
        rig.stop()
    requests = [span for span in collector.spans() if span.kind == "SERVER"]
    calls = [call for request in requests for call in collector.children(request)]
    assert [span.name for span in calls] == ["chat mock", "embeddings mock", "audio/speech voice", "files", "files"]
    assert [span.attributes.get("gen_ai.usage.input_tokens") for span in calls[:2]] == [provider.last.tokens, 1]
    assert errors(calls) == [None, None, None, None, "404"]
    assert requests[-1].name == "GET /v1/files/{rest}"


def test_litellm_adds_no_span_of_its_own(collector, start, provider):
    provider.answer = lambda _: Say("A zebra.")
    rig = start(transport="litellm", protocols=["chat"], stream_usage=True)
    for protocol in PATHS:
        rig.client(protocol, protocol).send([user("A zebra?")], stream=True)
    rig.stop()
    assert [span.kind for span in collector.spans()] == ["SERVER", "CLIENT"] * 3
    assert errors(collector.spans()) == [None] * 6
    assert all(span.attributes["gen_ai.usage.output_tokens"] for span in collector.spans("chat"))
    assert collector.paths == {"/v1/traces"} and b"zebra" not in b"".join(collector.bodies)
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)  # there is still no global one


def test_a_collector_that_hangs_holds_up_no_request_and_no_shutdown(collector, start, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setattr(otel, "_FLUSH_SECONDS", 0.05)
    collector.answering.clear()
    rig = start()
    rig.client().send(HELLO)
    eventually(lambda: collector.bodies)
    rig.client().send(HELLO, stream=True)
    stopping = threading.Thread(target=rig.stop)
    stopping.start()
    eventually(lambda: not stopping.is_alive())
    assert len(collector.bodies) == 1
    collector.answering.set()
    eventually(lambda: len(collector.spans()) == 4)  # or the exporter would go on retrying through later tests


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"SERVICE_NAME": "a", "EXPORTER_OTLP_METRICS_ENDPOINT": "b", "EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "a"}, True),
        ({"TRACES_EXPORTER": "console"}, True),
        ({"EXPORTER_OTLP_ENDPOINT": "a", "TRACES_EXPORTER": "none"}, False),
        ({"EXPORTER_OTLP_ENDPOINT": "a", "SDK_DISABLED": "TRUE"}, False),
    ],
)
def test_which_variables_turn_it_on(variables, wanted):
    assert is_wanted({f"OTEL_{name}": value for name, value in variables.items()}) == wanted


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({}, "pip install '.[otel]'"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "'http/json' is not supported"),
        ({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, "pip install opentelemetry-exporter-otlp-proto-grpc"),
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, "names 'pigeon'"),
    ],
)
def test_what_cannot_be_traced_is_served_with_one_warning(collector, start, monkeypatch, caplog, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if not variables:
        monkeypatch.delitem(sys.modules, otel.__name__)
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)  # as if it were not installed
    rig = start()
    rig.client().send(HELLO)
    rig.stop()
    (warning,) = warnings(caplog)
    assert warning.startswith("Tracing is off: ") and advice in warning
    assert collector.bodies == []


def test_every_worker_sends_its_spans_at_shutdown(collector, provider, tmp_path):
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/own/path",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue",
        "OTEL_SERVICE_NAME": "edge",
        "OTEL_RESOURCE_ATTRIBUTES": "region=north",
        "OTEL_TRACES_SAMPLER": "always_on",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
    }
    settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db")
    with ProxyProcess(tmp_path, settings, "--workers", "2", environment=variables) as proxy:
        eventually(lambda: proxy.log.count("Tracing is on.") == 2, 60)
        children = psutil.Process(proxy.process.pid).children()
        for worker in [child for child in children if "spawn_main" in " ".join(child.cmdline())]:
            worker.suspend()  # so that the other one answers
            try:
                with http_client(proxy.url) as http:
                    client = Client(http)
                    client.headers["traceparent"] = f"00-{TRACE}-{PARENT}-00"
                    client.send(HELLO)
            finally:
                worker.resume()
        assert collector.bodies == []
    resources = [span.resource for span in collector.spans()]
    assert [(one["service.name"], one["region"]) for one in resources] == [("edge", "north")] * 4
    assert len({one["service.instance.id"] for one in resources}) == 2
    assert (collector.paths, collector.headers["x-team"]) == ({"/own/path"}, "blue")


UNTRACED = """
import asyncio, json, os, sys
from context_proxy import Engine
from context_proxy.settings.schema import Settings
from context_proxy.web.app import Application
from starlette.testclient import TestClient

settings, body = map(json.loads, sys.argv[1:])

async def use_the_library():
    async with Engine.open(settings) as engine, engine.turn(body):
        pass

asyncio.run(use_the_library())
del os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
with TestClient(Application(Settings.model_validate(settings)), base_url="http://127.0.0.1") as http:
    http.post("/v1/chat/completions", json=body, headers={"traceparent": "as sent"}).raise_for_status()
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""


def test_neither_the_library_nor_a_server_with_no_variable_imports_it(collector, provider, tmp_path):
    arguments = settings_for(provider, f"sqlite:///{tmp_path}/store.db"), {"model": "chat", "messages": turns(20)[:-1]}
    command = [sys.executable, "-c", UNTRACED, *map(json.dumps, arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout == "[]\n", run.stderr
    assert provider.summaries and provider.last.headers["traceparent"] == "as sent"
