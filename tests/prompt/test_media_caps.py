"""Providers that cap a request's images or bytes, and overflows that come late in a stream."""

import json

import pytest

from testbed.provider import Raw, error
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, turns, user

PROTOCOLS = ["chat", "responses", "messages"]
ROOMY = 200_000


def picture(protocol, number, size=40_000):
    data = f"PIC{number}X".ljust(size, "A")
    if protocol == "messages":
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    url = f"data:image/png;base64,{data}"
    if protocol == "responses":
        return {"type": "input_image", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


def shots(protocol, count):
    pairs = ((user([picture(protocol, number)]), assistant("Seen.")) for number in range(count))
    return [message for pair in pairs for message in pair][:-1]


def pictures_in(seen):
    body = json.dumps(seen.body)
    return [number for number in range(30) if f"PIC{number}X" in body]


def cap_images(provider, most):
    refusal = error(400, f"At most {most} image(s) may be provided in one request.")
    provider.window = None
    provider.answer = lambda seen: refusal if len(pictures_in(seen)) > most else Say("Seen.")


def cap_bytes(provider, most):
    provider.window = None
    provider.answer = lambda seen: Raw(413, "") if len(json.dumps(seen.body)) > most else Say("Seen.")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_oldest_images_go_in_steps_and_the_cap_is_remembered(start, provider, protocol):
    cap_images(provider, 6)
    rig = start(context_window=ROOMY)
    for count in range(6, 12):
        rig.client(protocol=protocol).send(shots(protocol, count))
    answered = [seen for seen in provider.chats if not seen.refused]
    assert [pictures_in(seen)[0] for seen in answered] == [0, 4, 4, 4, 4, 8]
    field = "input" if protocol == "responses" else "messages"
    prefixes = [json.dumps(seen.body[field][:12]) for seen in answered[1:5]]
    assert len(set(prefixes)) == 1
    rig.restart()
    rig.client("other", protocol).send(shots(protocol, 9))
    assert sum(seen.refused for seen in provider.seen) == 1


def test_the_inspector_shows_the_note_that_was_sent(start, provider):
    cap_images(provider, 2)
    rig = start(context_window=ROOMY)
    rig.client().send(shots("chat", 3))
    (request,) = rig.ledger()
    rows = rig.http.get("/context/conversations/talk/requests/1").json()["data"]
    assert [row["fate"] for row in rows] == ["shortened", "kept", "shortened", "kept", "kept"]
    assert "[image left out]" in str(rows[0]["forwarded_text"])
    assert request["forwarded_tokens"] < request["original_tokens"] - 1500
    assert "PIC0X" in json.dumps(rig.export())


def test_a_cap_that_images_alone_did_not_reach_is_not_remembered(start, provider):
    replies = [error(400, "Too much media: 99 document pages + 3 images > 100")]
    provider.window, provider.answer = None, lambda _: replies.pop() if replies else Say("Seen.")
    rig = start(context_window=ROOMY)
    rig.client().send(shots("chat", 3))
    rig.client("other").send(shots("chat", 5))
    assert pictures_in(provider.last) == [0, 1, 2, 3, 4]


def test_the_latest_messages_own_images_are_never_left_out(start, provider):
    cap_images(provider, 2)
    latest = user([picture("chat", number) for number in (7, 8, 9)])
    assert start(context_window=ROOMY).client().post([*shots("chat", 1), assistant("So."), latest]).status_code == 400
    assert pictures_in(provider.last) == [7, 8, 9]


def test_images_inside_tool_results_go_too_and_the_newest_stay(start, provider):
    cap_images(provider, 3)
    call = assistant([{"type": "tool_use", "id": "c", "name": "look", "input": {}}])
    result = {"type": "tool_result", "tool_use_id": "c", "content": [picture("messages", n) for n in range(5)]}
    start(context_window=ROOMY).client(protocol="messages").send([user("Look."), call, user([result])])
    assert pictures_in(provider.last) == [2, 3, 4]


def test_a_cap_on_bytes_costs_old_media_and_leaves_the_window_alone(start, provider):
    cap_bytes(provider, 300_000)
    rig = start(context_window=ROOMY)
    rig.client().send(shots("chat", 9))
    assert pictures_in(provider.last) == [6, 7, 8]
    assert MARKER not in provider.last.text
    rig.client("other").send(shots("chat", 9))
    assert rig.client("text").send([*turns(150), user("Next.")]).headers["x-context-action"] == "none"
    assert sum(seen.refused for seen in provider.seen) == 1


def test_text_that_is_too_many_bytes_is_folded(start, provider):
    cap_bytes(provider, 15_000)
    start(context_window=ROOMY).client().send([*turns(60), user("Next.")])
    assert MARKER in provider.last.text


@pytest.mark.parametrize(
    ("protocol", "opening"),
    [
        ("chat", {"id": "early", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}),
        ("messages", {"type": "message_start", "message": {"id": "early"}}),
    ],
)
def test_an_overflow_after_a_streams_opening_event_is_retried_unseen(start, provider, protocol, opening):
    failure = {"type": "error", "error": {"message": "Your request exceeded model token limit: 2500"}}
    stream = [f"data: {json.dumps(event)}\n\n".encode() for event in (opening, failure)]
    provider.window = None
    provider.answer = lambda seen: Raw(200, stream) if seen.tokens > 2500 else Say("Fits.")
    text = start(context_window=9000).client(protocol=protocol).send([*turns(40), user("Next.")], stream=True).text
    assert "Fits." in text
    assert "early" not in text
