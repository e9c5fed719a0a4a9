"""The ledger against the books of a provider that got the same conversation, through the proxy and directly."""

import json
from dataclasses import replace

import pytest

from context_proxy import Engine
from testbed.billing import PRICES, Books
from testbed.provider import Raw, error, note_tags
from testbed.replies import Say
from tests.support.clients import Client, assistant, events, prose, system, turns, user
from tests.support.rig import http_client, run_on_loop, settings_for

LIMIT = 6000
SYSTEM = system(prose(0, 1300))
HISTORY = [SYSTEM, *turns(30, words=300)]


def play(provider, books, client, protocol="chat", settle=lambda: None, **extra):
    provider.window, provider.summarise = None, lambda seen: books.bill(seen, note_tags(seen))
    for end in range(2, len(HISTORY), 2):
        provider.answer = lambda seen, end=end: books.bill(seen, Say(HISTORY[end]["content"]))
        client.send(HISTORY[:end], **extra)
        settle()
    return books


@pytest.mark.parametrize(
    ("books", "protocol", "stream"),
    [
        (Books(), "responses", True),
        (Books(caches=False), "chat", False),
        (Books(scale=1.3), "chat", True),
        (Books(charges_writes=True), "messages", True),
        (Books(system_only=True), "chat", False),
    ],
    ids=["caches", "caches nothing", "counts higher", "charges for writes", "caches the system prompt"],
)
def test_the_figures_are_the_providers(start, provider, books, protocol, stream):
    rig = start(
        context_window=100_000, compression={"max_tokens": LIMIT}, prices=books.prices, recall={"max_tokens": 0}
    )
    with http_client(provider.url.removesuffix("/v1")) as http:
        direct = play(provider, replace(books), Client(http, protocol=protocol))
    proxied = play(provider, replace(books), rig.client(protocol=protocol), settle=rig.settle, stream=stream)

    (day,) = rig.http.get("/context/usage").json()["data"]
    assert (day["requests"], day["forwarded_tokens"], day["estimated_requests"]) == (30, proxied.forwarded, 0)
    assert day["original_tokens"] == pytest.approx(direct.forwarded, rel=0.01)
    assert day["cost_usd"] == pytest.approx(proxied.dollars)
    assert day["cost_without_proxy_usd"] == pytest.approx(direct.dollars, rel=0.02)
    (conversation,) = rig.conversations()
    assert conversation["compressions"] > 2
    for name in ("forwarded_tokens", "original_tokens", "cost_usd", "saved_usd"):
        assert conversation[name] == pytest.approx(day[name])
    assert all(row["cached_tokens"] <= row["forwarded_tokens"] <= row["budget"] for row in rig.ledger())
    spent = sum(rig.metric(f'cost_usd_total{{kind="{kind}"') for kind in ("forwarded", "summariser"))
    assert spent == pytest.approx(day["cost_usd"])
    assert rig.metric('cost_usd_total{kind="original"') == pytest.approx(day["cost_without_proxy_usd"])


def test_a_request_names_its_model_and_prices(start):
    rig = start(model="openai/gpt-4o", prices={"input": 5})
    rig.client().say("Hello.")
    (row,) = rig.ledger()
    assert row["model"] == "openai/gpt-4o"
    assert row["prices"] == {"input": 5, "output": 10, "cache_read": 2.5, "cache_write": 5}
    assert row["cost_usd"] == pytest.approx((5 * row["forwarded_tokens"] + 10 * row["output_tokens"]) / 1e6)
    assert (row["saved_usd"], row["estimated"]) == (0, False)


def test_a_reply_with_no_usage_is_an_estimate(start, provider):
    rig = start(prices={"input": 1})
    provider.answer = lambda _: Raw(200, {"choices": [{"message": assistant(prose(1, 50)), "finish_reason": "stop"}]})
    response = rig.client().say("Hello.")
    (row,) = rig.ledger()
    assert (row["estimated"], row["forwarded_tokens"]) == (True, int(response.headers["x-context-forwarded-tokens"]))
    assert 50 <= row["output_tokens"] < 60
    assert rig.conversations()[0]["estimated_requests"] == 1


def test_a_cache_that_has_expired_would_have_expired_without_the_proxy(start, provider):
    books = Books()
    limits = {"context_window": 100_000, "compression": {"max_tokens": LIMIT}, "recall": {"max_tokens": 0}}
    rig = start(prices=books.prices, clock=lambda: books.now, **limits)
    play(provider, books, rig.client(), settle=rig.settle)
    books.now += 601
    provider.answer = lambda seen: Say("Late.", cached_tokens=0)
    rig.client().send([*HISTORY, user("I am back.")])
    row = rig.ledger()[-1]
    assert row["cost_without_proxy_usd"] == pytest.approx((3 * row["original_tokens"] + 15 * 2) / 1e6, rel=0.001)


@pytest.mark.parametrize("recall", [{}, {"tool": "always"}], ids=["plain", "joined"])
@pytest.mark.parametrize("client_asks", [False, True])
def test_stream_usage_is_asked_for_and_shown_only_to_a_client_that_asked(start, provider, client_asks, recall):
    def answer(seen):
        usage = b'data: {"choices": [], "usage": {"prompt_tokens": 999, "completion_tokens": 7}}\n\n'
        choice = b'data: {"choices": [{"index": 0, "delta": {"content": "prompt_tokens"}, "finish_reason": %b}]}\n\n'
        asked = seen.body["stream_options"] == {"include_usage": True, "include_obfuscation": False}
        return Raw(200, [choice % b"null", choice % b'"stop"', usage * asked, b"data: [DONE]\n\n"])

    provider.answer = answer
    rig = start(prices=PRICES, recall=recall)
    options = {"include_usage": client_asks, "include_obfuscation": False}
    response = rig.client().send([*turns(30), user("Go.")], stream=True, stream_options=options)
    assert [len(event["choices"]) for event in events(response)] == [1, 1, 0][: 2 + client_asks]
    assert response.text.endswith("data: [DONE]\n\n")
    assert [(row["forwarded_tokens"], row["output_tokens"]) for row in rig.ledger()] == [(999, 7)]


def test_stream_usage_leaves_other_requests_alone(start, provider):
    rig = start(stream_usage=True)
    rig.client().say("Hello.")
    rig.client("other", protocol="responses").say("Hello.", stream=True)
    start().client("no price").say("Hello.", stream=True)
    start(prices=PRICES, stream_usage=False).client("off").say("Hello.", stream=True)
    assert not any("stream_options" in seen.body for seen in provider.chats)


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "Unrecognized request argument supplied: stream_options"),
        Raw(422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"], "msg": "Not permitted"}]}),
    ],
)
def test_a_server_that_refuses_stream_options_is_asked_without_them_from_then_on(start, provider, refusal):
    provider.answer = lambda seen: refusal if "stream_options" in seen.body else Say("Understood.")
    client = start(prices=PRICES).client()
    client.say("One.", stream=True)
    client.say("Two.", stream=True)
    assert ["stream_options" in seen.body for seen in provider.chats] == [True, False, False]


def test_the_library_adds_no_chunk_to_a_stream_unasked(provider, tmp_path):
    async def request():
        settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db", prices=PRICES)
        body = {"model": "chat", "stream": True, "messages": [user("Hello.")]}
        async with Engine.open(settings) as engine, engine.turn(body) as turn:
            return turn.request

    assert "stream_options" not in run_on_loop(request())


def claudes_reply(stream, usage, **more):
    text = {"type": "text", "text": "Noted."}
    message = {"type": "message", "role": "assistant", "content": [text], "stop_reason": "end_turn", "usage": usage}
    if not stream:
        return Raw(200, message | more)
    sent = [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": text},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}, **more},
        {"type": "message_stop"},
    ]
    return Raw(200, [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in sent])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("for_an_hour", "price"), [(0, 3.75), (500, 4.875), (1000, 6.0)])
def test_a_cache_write_for_an_hour_costs_twice_the_input_price(start, provider, stream, for_an_hour, price):
    lifetimes = {"ephemeral_5m_input_tokens": 1000 - for_an_hour, "ephemeral_1h_input_tokens": for_an_hour}
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 1000, "cache_creation": lifetimes}
    provider.answer = lambda _: claudes_reply(stream, usage)
    rig = start(prices={**PRICES, "output": 0, "cache_write": 3.75})
    rig.client(protocol="messages").say(prose(1, 700), stream=stream)
    (row,) = rig.ledger()
    assert (row["cost_usd"], row["cost_without_proxy_usd"]) == pytest.approx((price / 1000, price / 1000))


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_provider_clears_itself_is_neither_billed_nor_taken_for_truncation(start, provider, stream):
    edits = {"applied_edits": [{"type": "clear_tool_uses_20250919", "cleared_input_tokens": 900}]}
    provider.answer = lambda _: claudes_reply(stream, {"input_tokens": 400}, context_management=edits)
    rig = start()
    rig.client(protocol="messages").say(prose(1, 1200), stream=stream)
    assert [(row["forwarded_tokens"], row["estimated"]) for row in rig.ledger()] == [(400, False)]
    assert rig.metric('troubles_total{kind="silent_truncation"') == 0
