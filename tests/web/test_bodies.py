"""The bounds on what requests and replies hold in memory, each lowered so that small bodies reach it."""

import asyncio
import base64
import gzip
import json
import random
import socket
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy import size_limits
from context_proxy.concurrency import in_flight
from context_proxy.concurrency.in_flight import Claim
from context_proxy.text import jsonio
from context_proxy.web import bodies
from context_proxy.web.access import ANONYMOUS
from context_proxy.web.bodies import decoded, zstd
from testbed.process import eventually
from testbed.replies import Say
from tests.support.clients import assistant, events, user
from tests.support.compacting import CompactingProvider
from tests.support.rig import Rig

SMALL = {"server": {"max_body_mb": 0.1, "in_flight_mb": 0.4}}  # a tenant may work on two large bodies at once
LARGE = {"model": "chat", "messages": [user("Go.")], "padding": "x" * 100_000}
CHAT = "/v1/chat/completions"
JSON_PATHS = [CHAT, "/v1/embeddings", "/v1/moderations", "/v1/conversations", "/context/preview"]


@contextmanager
def posted(rig, body, withheld=0):
    """A connection whose request is sent but for its last bytes, and whose reply is not read."""
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", rig.http.base_url.port), timeout=20) as connection:
        connection.sendall(head + data[: len(data) - withheld])
        yield connection


@contextmanager
def busy(rig, provider):
    """Two large requests whose streams go on until the block ends."""
    provider.answer = lambda _: Say("word " * 1000, pace=0.05)
    with posted(rig, {**LARGE, "stream": True}) as first, posted(rig, {**LARGE, "stream": True}) as second:
        assert b" 200 " in first.recv(20)
        assert b" 200 " in second.recv(20)
        provider.answer = lambda _: Say("Fine.")
        yield


def assert_all_released(rig):
    eventually(lambda: rig.app.bodies.arriving.used == rig.app.bodies.working.used == 0)


def test_a_large_request_waits_for_room_while_a_small_one_passes(start, provider):
    rig = start(SMALL)
    with ExitStack() as stack:
        with busy(rig, provider):
            waiting = stack.enter_context(posted(rig, LARGE))
            eventually(lambda: rig.app.bodies.arriving.used > 100_000)
            assert rig.client().send([user("Go.")]).status_code == 200
            assert len(provider.seen) == 3
        assert b" 200 " in waiting.recv(20)
    assert_all_released(rig)


def test_every_endpoint_refuses_a_body_that_finds_no_room(start, provider, monkeypatch, caplog):
    monkeypatch.setattr(in_flight, "WAIT_SECONDS", 0.01)
    rig = start(SMALL)
    with busy(rig, provider):
        refused = [rig.http.post(path, json=LARGE) for path in JSON_PATHS]
        refused.append(rig.http.post(CHAT, content=iter([json.dumps(LARGE).encode()])))  # chunked
        refused.append(rig.http.post(CHAT, json={**LARGE, "padding": [[]] * 5000}))  # short, but large once parsed
    for response in refused:
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert rig.metric('troubles_total{kind="overload"') == len(refused)
    assert "server.in_flight_mb" in caplog.text
    assert_all_released(rig)


def test_stalled_uploads_hold_only_their_bytes_and_their_tenants_share(start):
    rig = start(SMALL)
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(posted(rig, LARGE, withheld=100_000))
        assert rig.http.post(CHAT, json=LARGE).status_code == 200
        for _ in range(5):
            stack.enter_context(posted(rig, LARGE, withheld=1))
        eventually(lambda: rig.app.bodies.arriving.used > 500_000)
        assert rig.http.post(CHAT, json=LARGE).status_code == 503
        assert rig.http.post("/v1/audio/transcriptions", files={"file": b"x" * 100_000}).status_code == 503
        assert rig.http.post(CHAT, json=LARGE, headers={"x-api-key": "other"}).status_code == 200
        assert rig.client().send([user("Go.")]).status_code == 200
    assert_all_released(rig)


@pytest.mark.parametrize("withheld", [1, len(json.dumps(LARGE))], ids=["its end", "all of it"])
@pytest.mark.parametrize("limit", ["SILENCE_SECONDS", "UPLOAD_SECONDS"])
def test_an_upload_that_stalls_gets_408(start, monkeypatch, limit, withheld):
    monkeypatch.setattr(bodies, limit, 0.05)
    rig = start()
    with posted(rig, LARGE, withheld) as connection:
        assert b" 408 " in connection.recv(20)
        assert_all_released(rig)


def test_too_many_values_are_refused_unparsed_but_not_inside_a_string(start, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_VALUES", 3000)
    rig = start()
    values = json.dumps([{"a": "\\"}] * 2000)
    for path in JSON_PATHS:
        response = rig.http.post(path, content=values + " and not even JSON")
        assert (response.status_code, response.json()["error"]["code"]) == (400, "too_many_values")
    assert rig.http.post(CHAT, json={**LARGE, "padding": values}).status_code == 200


@pytest.mark.parametrize(("limit", "most"), [("MAX_REPLY_BYTES", 200), ("MAX_REPLY_VALUES", 5)])
def test_a_huge_reply_gets_502(start, monkeypatch, limit, most):
    monkeypatch.setattr(size_limits, limit, most)
    response = start().http.post(CHAT, json=LARGE)
    assert response.status_code == 502
    assert " over " in response.json()["error"]["message"]


def test_an_endless_stream_ends_in_an_error_event(start, provider, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_STREAM_BYTES", 10_000)
    provider.answer = lambda _: Say("word " * 1000, pace=0.002)
    response = start().client().send([user("Go.")], stream=True)
    assert "it is over" in events(response)[-1]["error"]["message"]


def test_written_json_keeps_no_more_memory_than_its_length():
    text = "x" * 1_000_000
    tracemalloc.start()
    try:
        written = jsonio.dumps([text])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * len(written)


def picture(seed, size=90_000):
    data = base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()
    return user([{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}])


def respond(rig, items="Go on.", **fields):
    return rig.http.post("/v1/responses", json={"model": "chat", "input": items, **fields})


def conversation_of(rig, *items):
    """Its name, and the path of its items."""
    name = rig.http.post("/v1/conversations").json()["id"]
    for item in items:
        rig.http.post(f"/v1/conversations/{name}/items", json={"items": [item]}).raise_for_status()
    return name, f"/v1/conversations/{name}/items"


@pytest.fixture
def tight(start, provider, store_url, monkeypatch):
    monkeypatch.setattr(in_flight, "WAIT_SECONDS", 0.01)
    provider.window = None
    return start(SMALL | {"store": store_url}, context_window=1_000_000)


@pytest.mark.parametrize("item", [picture(1), user("word " * 18_000)], ids=["media", "text"])
def test_a_small_request_that_brings_much_back_from_the_store_needs_room_for_that(tight, provider, item):
    name, items = conversation_of(tight, item)
    item_id = tight.http.get(items).json()["data"][0]["id"]
    response_id = respond(tight, [item], user="ann").json()["id"]
    instructed = respond(tight, [{"role": "system", "content": "rule " * 18_000}, user("Hi.")]).json()["id"]
    provider.answer = lambda _: Say("word " * 18_000)
    wordy = respond(tight).json()["id"]
    exports = (f"/context/conversations/{name}/export", "/context/users/ann/export")
    reads = (items, f"{items}/{item_id}", f"/v1/responses/{response_id}/input_items", f"/v1/responses/{wordy}")

    def statuses():
        answers = [
            respond(tight, [{"type": "item_reference", "id": item_id}]),
            respond(tight, previous_response_id=response_id, user="ann"),
            respond(tight, previous_response_id=instructed),
            respond(tight, conversation=name),
            *map(tight.http.get, (*exports, *reads)),
        ]
        return [answer.status_code for answer in answers]

    with busy(tight, provider):
        assert statuses() == [503] * 10
    assert_all_released(tight)
    assert statuses() == [200] * 10
    assert_all_released(tight)


@pytest.mark.parametrize("item", [picture(1), user("word " * 18_000)], ids=["media", "text"])
def test_loading_a_large_conversation_needs_room(tight, provider, item):
    name, _ = conversation_of(tight, item, user("Short."))
    tight.restart()
    last = f"/v1/conversations/{name}/items?limit=1"
    with busy(tight, provider):
        assert tight.http.get(last).status_code == 503
    assert_all_released(tight)
    assert tight.http.get(last).status_code == 200


def test_references_to_more_than_could_ever_fit_get_413(tight):
    _, items = conversation_of(tight, picture(1, 40_000))
    reference = {"type": "item_reference", "id": tight.http.get(items).json()["data"][0]["id"]}
    assert respond(tight, [reference] * 2).status_code == 200
    for refused in (
        respond(tight, [reference] * 3),
        respond(tight, [reference, picture(2)]),
        tight.http.post(items, json={"items": [reference] * 3}),
    ):
        assert (refused.status_code, "server.in_flight_mb" in refused.text) == (413, True)
    assert_all_released(tight)


def test_a_history_with_more_media_than_could_ever_fit_goes_on_and_is_given_whole(tight, provider):
    pictures = [picture(seed, 40_000) for seed in range(5)]
    urls = [one["content"][0]["image_url"] for one in pictures]
    name, items = conversation_of(tight, *(item for one in pictures for item in (one, assistant("Seen."))))
    assert respond(tight, conversation=name).status_code == 200
    sent = json.dumps(provider.last.body)
    assert ([url in sent for url in urls], sent.count("left out")) == ([False] * 4 + [True], 4)
    assert tight.export(name)[:10:2] == pictures
    listed = tight.http.get(f"{items}?order=asc").json()["data"]
    assert [item["content"][0]["image_url"] for item in listed[:10:2]] == urls


def test_a_compaction_item_counts_as_the_history_that_it_stands_for(tmp_path):
    with CompactingProvider(1_000_000) as provider:
        other = {"name": "other", "model": "openai/mock", "context_window": 100_000, "protocols": ["chat"]}
        rig = Rig(provider, tmp_path, SMALL, [other], context_window=100_000)
        try:
            history = [picture(1), assistant("Seen."), user("Go.")]
            compacted = rig.http.post("/v1/responses/compact", json={"model": "chat", "input": history}).json()
            refused = respond(rig, [*compacted["output"], picture(2)], model="other")
        finally:
            rig.stop()
    assert (refused.status_code, "compaction item" in refused.text) == (413, True)


@pytest.fixture
def patient(start, provider, monkeypatch):
    """A proxy in which a request that waits for room in vain never ends, and whose conversation "talk" is large."""
    monkeypatch.setattr(in_flight, "WAIT_SECONDS", 3600)
    provider.window = None
    rig = start(SMALL, context_window=1_000_000)
    rig.client(history="append").send([user("word " * 20_000)])
    assert_all_released(rig)  # a client has its reply before its request has ended
    return rig


def appended_turn(rig, padding):
    body = {"model": "chat", "messages": [user("Go.")], "padding": "x" * padding}
    return rig.http.post(CHAT, json=body, headers={"x-conversation-id": "talk", "x-context-history": "append"})


@pytest.mark.parametrize("has_body", [True, False], ids=["a turn", "a read that loads it"])
def test_a_request_does_not_wait_for_room_that_the_turns_behind_it_hold(patient, has_body):
    send_first = partial(appended_turn, patient, 0)
    if not has_body:
        patient.restart()
        send_first = partial(patient.http.get, "/context/conversations/talk/export")
    budget, holder = patient.app.bodies.working, Claim(ANONYMOUS)
    assert patient.run(_call(budget.try_grow, holder, 120_000))
    with ThreadPoolExecutor(7) as threads:
        first = threads.submit(send_first)
        eventually(lambda: budget._asking)
        behind = [threads.submit(appended_turn, patient, 25_000) for _ in range(6)]
        assert first.result().status_code == 503
        patient.run(_call(budget.release, holder))
        assert 200 in [one.result().status_code for one in behind]
    assert_all_released(patient)


async def _call(function, *arguments):
    return function(*arguments)


@pytest.mark.parametrize("escaped", [True, False])
def test_two_large_bodies_with_an_emoji_are_not_worked_on_at_once(start, provider, monkeypatch, escaped):
    monkeypatch.setattr(in_flight, "WAIT_SECONDS", 0.01)
    monkeypatch.setattr(bodies, "_LONG_STRING_BYTES", 1000)
    rig, wide = start(SMALL), {**LARGE, "padding": LARGE["padding"] + "🙂"}
    provider.answer = lambda _: Say("word " * 1000, pace=0.05)
    with posted(rig, {**wide, "stream": True}) as first:
        assert b" 200 " in first.recv(20)
        provider.answer = lambda _: Say("Fine.")
        for body, status in ((wide, 503), (LARGE, 200)):
            content = json.dumps(body, ensure_ascii=escaped)
            assert rig.http.post(CHAT, content=content, headers={"x-api-key": "other"}).status_code == status


def test_items_that_are_refused_for_lack_of_room_are_not_added(tight, provider):
    _, items = conversation_of(tight)
    with busy(tight, provider):
        assert tight.http.post(items, json={"items": [picture(1, 40_000)]}).status_code == 503
    assert tight.http.get(items).json()["data"] == []


BODY = json.dumps({"model": "chat", "messages": [user("Squeezed.")]}).encode()
PACKERS = [
    ("zstd", zstd.compress),
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
]


def post(rig, encoding, content):
    return rig.http.post(CHAT, content=content, headers={"content-encoding": encoding})


def test_a_compressed_body_is_read(start, provider):
    rig = start()
    for encoding, pack in PACKERS:
        assert post(rig, encoding.upper(), pack(BODY)).status_code == 200
        assert provider.last.body["messages"] == [user("Squeezed.")]
    assert len(provider.seen) == len(PACKERS)


@settings(max_examples=40)
@given(
    st.sampled_from(PACKERS), st.lists(st.sampled_from([0, 1, 2**18, 2**18 + 1, 600_000]), max_size=3), st.integers()
)
def test_frames_in_a_row_decode_alike_wherever_they_are_split(packer, sizes, seed):
    (encoding, pack), chance = packer, random.Random(seed)
    frames = [(chance.randbytes(50) * (size // 50 + 1))[:size] for size in sizes]
    packed = b"".join(map(pack, frames))
    cuts = sorted(chance.randint(0, len(packed)) for _ in range(chance.randrange(8)))

    async def chunks():
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            yield packed[start:end]

    async def read():
        return b"".join([piece async for piece in decoded(chunks(), encoding)])

    assert asyncio.run(read()) == b"".join(frames)


@pytest.mark.parametrize(("encoding", "pack"), PACKERS[:2])
def test_a_bomb_is_refused_before_it_is_decoded(start, encoding, pack):
    rig, bomb = start({"server": {"max_body_mb": 1}}), pack(b" " * 30_000_000)
    tracemalloc.start()
    try:
        assert post(rig, encoding, bomb).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_body_that_cannot_be_decoded_is_refused(start):
    rig, large_window = start(), zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    faulty = [("zstd", large_window.compress(BODY) + large_window.flush())]
    for encoding, pack in PACKERS:
        packed = pack(BODY)
        faulty += [(encoding, one) for one in (packed[:-3], packed + b"\xff" * 9, pack(b"") * 2000 + packed)]
    for encoding, content in faulty:
        assert post(rig, encoding, content).json()["error"]["code"] == "invalid_encoding"
    for encoding in ("br", "gzip, gzip"):
        assert post(rig, encoding, gzip.compress(BODY)).status_code == 415


@pytest.mark.parametrize("offset", range(-3, 2))
def test_a_wide_character_is_found_wherever_the_pieces_of_a_body_meet(offset):
    before = b"x" * (bodies._PIECE_BYTES + offset)
    assert bodies._has_wide_characters(before + rb"\ud83d\ude00")
    assert bodies._has_wide_characters(before + rb"\ud")
    assert not bodies._has_wide_characters(before + rb"\u00e9\n")
