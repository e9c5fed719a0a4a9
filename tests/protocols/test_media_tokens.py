"""Pictures, PDFs and tools are counted as the model counts them, and only a prompt's own size calibrates."""

import base64
import io
import zlib

import pytest
from PIL import Image

from context_proxy import ContextLengthError
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols import media_tokens as dimensions
from context_proxy.protocols.media_tokens import Meter
from context_proxy.providers.catalog import vision_of
from tests.support.clients import assistant, prose, turns, user
from tests.support.engine import prepared


def encoded(size, kind="PNG", pages=1):
    file, image = io.BytesIO(), Image.new("L", size)
    image.save(file, kind, **({"save_all": True, "append_images": [image] * (pages - 1)} if pages > 1 else {}))
    return base64.b64encode(file.getvalue()).decode()


def picture(data, **more):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", **more}}


def schemas(number, **more):
    return [{"name": f"tool{n}", "input_schema": {"description": prose(n, 100)}, **more} for n in range(number)]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_the_size_is_read_in_each_format_and_a_broken_header_is_no_error(kind):
    data = encoded((301, 77), kind)
    assert dimensions.picture_size({"type": "image", "source": {"type": "base64", "data": data}}) == (301, 77)
    for length in range(len(data) // 4):
        assert dimensions.picture_size(picture(data[:length])) in (None, (301, 77))


@pytest.mark.parametrize(
    ("model", "size", "detail", "tokens"),
    [
        ("claude-sonnet-4-5-20250929", (1000, 1000), None, 1296),
        ("claude-sonnet-4-20250514", (3000, 2000), None, 1568),
        ("us.anthropic.claude-opus-4-7", (3000, 2000), None, 4784),
        ("claude-sonnet-5", (28, 56), None, 2),
        ("gpt-4o", (1024, 1024), None, 765),
        ("gpt-4o", (1024, 1024), "low", 85),
        ("gpt-5.5", (1024, 1024), None, 1229),
        ("gemini-2.5-pro", (1024, 700), None, 516),
        ("unknown", (3000, 2000), None, 800),
    ],
)
def test_a_picture_costs_what_the_model_takes(model, size, detail, tokens):
    content = ADAPTERS["chat"].read(user([picture(encoded(size), detail=detail)]))
    assert Meter(len, vision_of(model)).measured(content).estimated_tokens() == tokens


def test_a_pdf_costs_by_its_pages_wherever_they_are_described():
    objects = zlib.compress(b"<</Type/Pages>>" + b"<</Type/Page>>" * 3)
    packed = base64.b64encode(b"%PDF-1.5\n1 0 obj<</Type/ObjStm>>stream\n" + objects).decode()
    for data in (encoded((8, 8), "PDF", pages=3), packed):
        content = ADAPTERS["responses"].read(user([{"type": "input_file", "file_data": data}]))
        assert Meter(len, vision_of("gemini-2.5-pro")).measured(content).estimated_tokens() == 3 * 258


def test_one_stored_history_is_folded_only_for_the_model_whose_pictures_are_large(provider, tmp_path):
    shots = [one for n in range(4) for one in (user([picture(encoded((2400 + n, 1400)))]), assistant("Seen."))]
    body = {"messages": [*shots, user("Go on.")]}
    reply = {"choices": [{"message": assistant("Done."), "finish_reason": "stop"}]}
    [large] = prepared(provider, tmp_path, "chat", (body, reply), model="openai/claude-opus-5", context_window=12000)
    [small] = prepared(provider, tmp_path, "chat", body, model="openai/gpt-4o", context_window=12000, name="chat")
    assert large.original_tokens > 4 * 4300
    assert str(large.request).count("base64") <= 2
    assert (small.action, small.request["messages"]) == ("none", body["messages"])


def test_deferred_tools_take_room_once_loaded_or_on_a_bridge(provider, tmp_path):
    body = {"tools": schemas(100, defer_loading=True), "messages": [user("Hi.")], "max_tokens": 100}
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "tool7"}]}
    search = [assistant([{"type": "tool_use", "id": "c", "name": "search", "input": {}}]), user([found])]
    unloaded, loaded = prepared(provider, tmp_path, "messages", body, {**body, "messages": [user("Hi."), *search]})
    assert unloaded.forwarded_tokens < 50
    assert 200 < loaded.forwarded_tokens < 400
    with pytest.raises(ContextLengthError):
        prepared(provider, tmp_path, "messages", body, protocols=["chat"])


@pytest.mark.parametrize("place", [0, 2])
def test_tools_in_an_item_are_counted(provider, tmp_path, place):
    items = [user("One."), assistant("Yes."), user("Two.")]
    items.insert(place, {"type": "additional_tools", "role": "developer", "tools": schemas(8)})
    assert prepared(provider, tmp_path, "responses", {"input": items})[0].forwarded_tokens > 800


SAID = [{"type": "text", "text": "Done."}]
ITERATIONS = [{"type": "message", "input_tokens": 900}, {"type": "message", "input_tokens": 8100}]


def chat_reply(usage, **message):
    return {"choices": [{"message": {**assistant("Done."), **message}}], "usage": {"prompt_tokens": 9000, **usage}}


@pytest.mark.parametrize(
    ("protocol", "fields", "reply", "calibrates"),
    [
        ("messages", {}, {"content": SAID, "usage": {"server_tool_use": {"web_search_requests": 0}}}, True),
        ("messages", {}, {"content": SAID, "usage": {"server_tool_use": {"web_search_requests": 2}}}, False),
        ("messages", {}, {"content": SAID, "usage": {"iterations": ITERATIONS}}, False),
        ("messages", {}, {"content": [{"type": "mcp_tool_result"}], "usage": {}}, False),
        ("messages", {"thread": {"type": "continue"}}, {"content": SAID, "usage": {}}, False),
        ("responses", {}, {"output": [assistant("Done.")], "usage": {}}, True),
        ("responses", {}, {"output": [{"type": "web_search_call"}, assistant("Done.")], "usage": {}}, False),
        ("chat", {}, chat_reply({}, annotations=[]), True),
        ("chat", {}, chat_reply({}, annotations=[{"type": "url_citation"}]), False),
        ("chat", {}, chat_reply({"num_sources_used": 3}), False),
        ("chat", {"web_search_options": {}}, chat_reply({}), False),
    ],
)
def test_usage_with_the_providers_own_text_does_not_cut_the_budget(
    provider, tmp_path, protocol, fields, reply, calibrates
):
    field, history = ADAPTERS[protocol].field, [*turns(10), user(prose(1, 500))]
    reply = {**reply, "usage": {"input_tokens": 9000, **reply["usage"]}}
    second = {field: [*history, assistant("Done."), user("Thanks.")]}
    _, turn = prepared(provider, tmp_path, protocol, ({field: history, **fields}, reply), second, context_window=4000)
    assert (turn.action != "none") is calibrates


def test_nothing_is_restored_in_a_thread(provider, tmp_path):
    opening = {"thread": {"type": "create"}, "system": "Be brief.", "messages": [user("One.")]}
    later = {"thread": {"type": "continue", "previous_message_id": "msg_1"}, "messages": [user("Two.")]}
    _, turn = prepared(provider, tmp_path, "messages", (opening, {"content": SAID}), later)
    assert turn.request == {"model": "chat", **later}
