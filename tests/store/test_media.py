"""Media stays in the store, and comes back whole wherever it is needed."""

import base64
import gc
import random
import sqlite3
import struct
import tracemalloc
from contextlib import closing

import pytest

from context_proxy.history.message import MessageReader
from context_proxy.protocols import READERS, media_tokens
from context_proxy.protocols.media import media_in, with_handles
from tests.support.clients import assistant, turns, user
from tests.support.database import run_script

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 640, 480)


def data(seed, start=PNG, size=30_000):
    return base64.b64encode(start + random.Random(seed).randbytes(size)).decode()


def picture(seed, **options):
    url = f"data:image/png;base64,{data(seed, **options)}"
    return user([{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": url}}])


def input_picture(seed):
    return user([{"type": "input_image", "image_url": f"data:image/png;base64,{data(seed)}"}])


def stored_copies(rig, seed):
    with closing(sqlite3.connect(rig.path)) as database:
        payloads = [payload for (payload,) in database.execute("SELECT payload FROM cp_messages")]
    assert not any(b"handle-" in payload for payload in payloads)
    return sum(data(seed).encode() in payload for payload in payloads)


@pytest.fixture
def roomy(start, provider):
    provider.window = None
    return start(context_window=100_000)


SCREENSHOT = {"type": "image", "source": {"type": "base64", "data": data(1)}}
PDF = {"type": "file", "file": {"file_data": data(1, b"%PDF /Type /Page /Type /Page ")}}


@pytest.mark.parametrize(
    ("protocol", "item"),
    [
        ("chat", picture(1)),
        ("chat", user([PDF, *picture(2)["content"]])),
        ("messages", user([{"type": "tool_result", "tool_use_id": "c", "content": [SCREENSHOT]}])),
        ("responses", input_picture(1)),
        ("responses", {"type": "image_generation_call", "id": "ig_1", "result": data(1)}),
    ],
)
def test_a_message_with_handles_is_read_and_measured_as_the_whole_one(protocol, item):
    reader = MessageReader(protocol, READERS[protocol], len)
    (whole,) = reader.extended((), [item])
    light = with_handles(whole, "chat")

    def facts(message):
        content = reader.content(message)
        sizes = [
            media_tokens.picture_size(part.source) if part.name == "image" else media_tokens.pdf_pages(part.source)
            for part in content.parts
            if part.source
        ]
        assert all(sizes)
        return message.fingerprint, content.normal_form(), content.tokens(len), sizes, [*media_in(message.item())]

    assert len(light.payload) < 1000
    assert facts(light) == facts(whole)


@pytest.mark.parametrize("history", ["append", "full"])
def test_a_conversations_media_is_not_held_in_memory(start, provider, history):
    rig = start(history=history)
    rig.client("warm-up").send([*turns(30), picture(-1)])
    pictures = [message for seed in range(8) for message in (picture(seed, size=400_000), assistant("Seen."))]

    def held_after_a_turn(name):
        tracemalloc.start()
        try:
            rig.client(name).send([*pictures, user("Which is best?")] if history == "full" else pictures[:-1])
            rig.client("other").send([user("Hello.")])
            rig.settle()
            provider.seen.clear()
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    for _ in ("from the request", "from the store"):
        # The whole process is traced, and one of its own tables may grow once. A picture would be held both times.
        assert min(map(held_after_a_turn, ["one", "two"])) < 2 * 2**20  # of more than four
        rig.restart()


def test_folded_media_comes_back_in_an_export_and_in_an_unfolded_prompt(start, provider, store_url):
    rig = start({"store": store_url}, routes=[{"name": "large", "context_window": 100_000}], history="append")
    history = [*turns(1), picture(1), assistant("Seen."), *turns(30), user("Next.")]
    rig.client().send(history)
    assert picture(1) not in provider.last.body["messages"]
    provider.window = None
    for _ in ("warm", "cold"):
        assert rig.export()[: len(history)] == history
        headers = {"x-conversation-id": "talk", "x-context-history": "append"}
        rig.http.post("/v1/chat/completions", json={"model": "large", "messages": [user("More.")]}, headers=headers)
        assert provider.last.body["messages"][: len(history)] == history
        rig.restart()


def test_a_resent_picture_is_known_after_a_restart_without_being_read(roomy, monkeypatch):
    history = [picture(1), assistant("Seen."), user("Well?")]
    roomy.client().send(history)
    roomy.restart()
    monkeypatch.setattr("context_proxy.history.incoming.has_normal_form", None)  # it compares unknown fingerprints
    roomy.client().send([*history[:1], assistant("Seen."), user("Well?")])
    assert stored_copies(roomy, 1) == 1


def test_a_branch_that_repeats_a_picture_stores_it_once_and_exports_it_whole(roomy):
    for opening in ("One.", "Two.", "Three."):
        history = [user(opening), assistant("Yes."), picture(1), assistant("Seen."), user("Well?")]
        roomy.client(history="full").send(history)
        assert roomy.export()[:5] == history
        if opening == "Two.":
            roomy.restart()
    assert stored_copies(roomy, 1) == 1
    # The edit parts from the newest branch inside a run, so what comes before it is logged again.
    roomy.client(history="full").send([*history[:3], user("Or else?")])
    roomy.restart()
    assert roomy.export()[:3] == history[:3]
    everything = roomy.http.get("/context/conversations/talk/export?branches=all").text
    assert everything.count(data(1)) == 3
    assert stored_copies(roomy, 1) == 1


def test_a_damaged_conversation_gives_the_media_that_is_left(roomy):
    history = [picture(1), assistant("Seen."), picture(2), assistant("Seen."), picture(3)]
    roomy.client().send(history)
    roomy.settle()
    run_script(roomy.settings.store, "UPDATE cp_messages SET payload = substr(payload, 1, 20000) WHERE seq = 2")
    roomy.restart()
    assert roomy.export()[:4] == [*history[:2], *history[3:]]


def test_items_keep_their_media_when_they_are_listed_moved_and_named(roomy, provider):
    http, url = roomy.http, input_picture(1)["content"][0]["image_url"]
    name = http.post("/v1/conversations", json={"items": [user("First."), input_picture(1)]}).json()["id"]
    items = f"/v1/conversations/{name}/items"
    first, second = http.get(f"{items}?order=asc").json()["data"]
    assert second["content"][0]["image_url"] == url
    http.delete(f"{items}/{first['id']}").raise_for_status()
    assert stored_copies(roomy, 1) == 2
    roomy.restart()
    reply = http.post("/v1/responses", json={"model": "chat", "conversation": name, "input": "Well?"}).json()
    assert url in str(provider.last.body)
    assert url in http.get(f"/v1/responses/{reply['id']}/input_items").text
    reference = {"type": "item_reference", "id": second["id"]}
    http.post("/v1/responses", json={"model": "chat", "input": [reference, user("Again?")]}).raise_for_status()
    assert url in str(provider.last.body)
