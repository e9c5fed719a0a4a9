"""Where the summary goes, judged by the text that a chat template makes of the request."""

import pytest

from testbed.provider import error, note_tags
from testbed.replies import Say
from testbed.templates import render
from tests.support.clients import MARKER, PATHS, body_for, system, turns, user

HISTORY = [*turns(30), user("Go on.")]


def developer(text):
    return {"role": "developer", "content": text}


def leading(body):
    items = body.get("messages") or body["input"]
    return [one["role"] for one in items if one.get("role") in ("system", "developer")]


@pytest.mark.parametrize("template", ["first", "last", "joined"])
@pytest.mark.parametrize(
    ("protocol", "opening", "fields"),
    [
        *((protocol, [system("Rule one.")], {}) for protocol in PATHS),
        ("chat", [system("Rule one."), system([{"type": "text", "text": "Rule two."}])], {}),
        ("responses", [developer("Rule one."), developer("Rule two.")], {}),
        ("responses", [developer([{"type": "input_text", "text": "Rule two."}])], {"instructions": "Rule one."}),
        ("responses", [], {"instructions": "Rule one."}),
    ],
)
def test_the_model_reads_the_system_prompt_and_then_the_summary(start, provider, template, protocol, opening, fields):
    rig = start()
    rig.client(protocol=protocol).send([*opening, *HISTORY], **fields)
    text = render(provider.last.body, template)
    wanted = ["Rule one.", *["Rule two."] * (len(opening) + len(fields) - 1), MARKER, "#u0-", "Go on."]
    assert sorted(map(text.index, wanted)) == list(map(text.index, wanted))
    assert set(leading(provider.last.body)) <= {message["role"] for message in opening}
    shown = rig.http.get("/context/conversations/talk/requests/1/prompt").raise_for_status().text
    assert all(shown.count(words) == 1 for words in wanted[:-2])


@pytest.mark.parametrize("protocol", PATHS)
def test_a_template_with_no_system_role_needs_the_placement_user(start, provider, protocol):
    start(summary={"placement": "user"}).client(protocol=protocol).send([system("Rule one."), *HISTORY])
    assert MARKER in render(provider.last.body, "none")


@pytest.mark.parametrize(
    ("route", "messages"),
    [
        ({"model": "openai/gpt-4o"}, 2),
        ({"model": "openai/o3"}, 2),
        ({"model": "azure/gpt-4o", "api_base": "https://shop.openai.azure.com"}, 2),
        ({"model": "anthropic/claude-sonnet-4-5"}, 2),
        ({"model": "azure/gpt-oss-120b", "api_base": "https://shop.openai.azure.com"}, 1),
        ({"model": "groq/openai/gpt-oss-20b"}, 1),
        ({"model": "gemini/gemini-2.5-flash"}, 1),
        ({"model": "openai/gpt-4o", "api_base": "http://127.0.0.1:9/v1"}, 1),
        ({"model": "openai/any", "api_base": "http://127.0.0.1:9/v1", "summary": {"placement": "system"}}, 2),
    ],
)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_it_is_a_message_of_its_own_only_where_several_are_known_to_be_read(start, route, messages, role):
    """A preview calls no provider."""
    rig = start(**{"api_base": None, "protocols": None, **route})
    body = {"model": "chat", **body_for("chat", [{"role": role, "content": "Rule one."}, *HISTORY])}
    assert leading(rig.http.post("/context/preview", json=body).raise_for_status().json()) == [role] * messages


def test_a_list_of_tools_among_the_leading_items_stays_an_item(start, provider):
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "read"}]}
    body = {"model": "chat", "input": [tools, developer("Rule one."), *HISTORY]}
    sent = start().http.post("/context/preview?protocol=responses", json=body).json()["input"]
    assert sent[0] == tools and sent[1]["content"].startswith(f"Rule one.\n\n{MARKER}")


@pytest.mark.parametrize("opening", [[], [developer("Rule one.")]])
def test_a_backend_that_takes_no_system_role_and_no_limit_gets_neither(start, provider, opening):
    def by_the_rules(answer):
        def checked(seen):
            if "system" in leading(seen.body):
                return error(400, "System messages are not allowed")
            if "max_output_tokens" in seen.body:
                return error(400, "Unsupported parameter: max_output_tokens")
            return (
                answer(seen)
                if seen.body.get("instructions") or answer is not note_tags
                else error(400, "Instructions are required")
            )

        return checked

    provider.answer, provider.summarise = by_the_rules(lambda _: Say("Understood.")), by_the_rules(note_tags)
    summariser = {"name": "summariser", "model": "openai/summariser", "protocols": ["responses"]}
    response = (
        start(routes=[summariser], summary={"route": "summariser"})
        .client(protocol="responses")
        .send([*opening, *HISTORY])
    )
    assert response.headers["x-context-action"] == "compressed" and "#u0-" in provider.last.text


@pytest.mark.parametrize(("maker", "spoken"), [("openai", "chat"), ("anthropic", "messages")])
def test_cache_marks_that_a_gateway_refuses_are_withdrawn(start, provider, maker, spoken):
    refusal = error(400, "messages.3.content.0.cache_control: Extra inputs are not permitted")
    provider.answer = lambda seen: refusal if "cache_control" in str(seen.body) else Say("Understood.")
    start(model=f"{maker}/claude-sonnet-4-5", protocols=[spoken]).client().send(HISTORY)
    assert ["cache_control" in str(seen.body) for seen in provider.chats] == [True, False]
