"""A changed prompt stays in a cache that is written only at breakpoints."""

import json

import pytest

from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.cache_marks import Marks, with_marks, without_cache_marks
from testbed.caches import ANTHROPIC, GPT, Cache
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, prose, system, turns, user

MARK = {"cache_control": {"type": "ephemeral"}}
FOR_AN_HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CLAUDE, NEW_GPT = "openai/claude-sonnet-4-5", "openai/gpt-5.6"
LOCKERS = [one for n in range(4) for one in (user(f"Locker{n}q opens with {7000 + n}."), assistant("Ok."))]


def text(words, mark):
    return [{"type": "text", "text": words, **mark}]


def marked(items, ends, body=None):
    return with_marks(items, ends, Marks.ANTHROPIC, ADAPTERS["chat"], body or {})


def cached(start, provider, rules, **route):
    """The proxy, and the cache of its provider."""
    cache, provider.window = Cache(rules), None
    provider.answer = lambda seen: cache.use(seen.body) and Say("Understood.")
    limits = {"compression": {"max_tokens": 8000}, "recall": {"max_tokens": 300}}
    return start(context_window=100_000, **limits, **route), cache


def ask_about_lockers(client, cache, provider, opening=(), mark=None, **fields):
    """The share of each prompt after the first that was read from the cache."""
    history = [*opening, *LOCKERS, *turns(120)]
    for number in range(4):
        question = f"What opens locker{number}q?"
        client.send([*history, user(text(question, mark) if mark else question)], **fields)
        assert str(7000 + number) in provider.last.text
        history += [user(question), assistant("Understood.")]
    return [use.read / use.prompt for use in cache.uses[1:]]


@pytest.mark.parametrize("protocol", ["chat", "messages"])
@pytest.mark.parametrize(
    ("mark", "fields"),
    [(None, {}), (MARK, {}), (FOR_AN_HOUR, {}), (None, MARK), (None, FOR_AN_HOUR)],
    ids=["none", "its last block", "that for an hour", "the top level", "that for an hour too"],
)
def test_recall_keeps_claudes_cache_whatever_the_client_marks(start, provider, protocol, mark, fields):
    rig, cache = cached(start, provider, ANTHROPIC, model=CLAUDE)
    assert min(ask_about_lockers(rig.client(protocol=protocol), cache, provider, mark=mark, **fields)) > 0.8


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_recall_keeps_the_cache_of_a_gpt_that_needs_breakpoints(start, provider, protocol):
    rig, cache = cached(start, provider, GPT, model=NEW_GPT)
    assert min(ask_about_lockers(rig.client(protocol=protocol), cache, provider)) > 0.8
    assert "cache_control" not in json.dumps(provider.last.body)


def test_a_client_that_has_three_marks_gets_the_one_that_matters(start, provider):
    rig, cache = cached(start, provider, ANTHROPIC, model=CLAUDE)
    opening = [system([*text("You are an agent.", FOR_AN_HOUR), *text(prose(1, 200), FOR_AN_HOUR)])]
    shares = ask_about_lockers(rig.client(protocol="chat"), cache, provider, opening, FOR_AN_HOUR)
    assert min(shares) > 0.8


@pytest.mark.parametrize(
    ("model", "rules", "protocol"),
    [(CLAUDE, ANTHROPIC, "messages"), (CLAUDE, ANTHROPIC, "chat"), (NEW_GPT, GPT, "chat")],
)
def test_the_instructions_stay_cached_through_a_fold(start, provider, model, rules, protocol):
    rig, cache = cached(start, provider, rules, model=model, summary={"placement": "system"})
    for length in (100, 200):
        rig.client(protocol=protocol).send([system(prose(1, 1500)), *turns(length), user("Thanks.")])
        assert MARKER in provider.last.text
    assert cache.uses[-1].read >= 1500


@pytest.mark.parametrize(
    ("model", "length", "route"),
    [(CLAUDE, 1, {}), (NEW_GPT, 1, {}), ("openai/gpt-4o", 30, {}), (NEW_GPT, 30, {"cache_breakpoints": False})],
)
def test_no_mark_is_added_to_an_unchanged_prompt_or_for_a_cache_that_needs_none(start, provider, model, length, route):
    start(model=model, **route).client().send([*LOCKERS, *turns(length), user("What opens locker1q?")])
    assert "cache_" not in json.dumps(provider.last.body)


def test_breakpoints_that_are_refused_are_withdrawn(start, provider):
    refusal = error(400, "Unknown parameter: 'messages[3].content[0].prompt_cache_breakpoint'.")
    provider.answer = lambda seen: refusal if "breakpoint" in str(seen.body) else Say("Understood.")
    start(model=NEW_GPT).client().send([*LOCKERS, *turns(30), user("What opens locker1q?")])
    assert ["breakpoint" in str(seen.body) for seen in provider.chats] == [True, False]


def test_the_end_is_left_to_a_client_that_marks_its_own_messages(start, provider):
    own = user(text("Mine.", FOR_AN_HOUR))
    start(model=CLAUDE, recall={"max_tokens": 0}).client().send([*turns(30), own, assistant("Yes."), user("Next.")])
    assert json.dumps(provider.last.body).count("cache_control") == 1
    assert own in provider.last.body["messages"]


@pytest.mark.parametrize(("taken", "expected"), [(0, [0, 1, 2]), (2, [0, 2]), (3, [2]), (4, [])])
def test_the_most_wanted_places_get_whatever_marks_the_tools_have_left(taken, expected):
    items = [user("One."), assistant("Two."), user("Three.")]
    result = marked(items, [2, 0, 1], {"tools": [{"name": "tool", **MARK}] * taken})
    assert [index for index, item in enumerate(result) if item != items[index]] == expected


def test_a_message_that_only_quotes_the_field_is_still_marked():
    words = 'What does "cache_control": do?'
    assert marked([user(words)], [0]) == [user(text(words, MARK))]


def test_a_mark_goes_before_a_thinking_block_and_never_on_it():
    thinking = assistant([{"type": "redacted_thinking", "data": "x"}])
    assert marked([user("One."), thinking], [1]) == [user(text("One.", MARK)), thinking]


def test_a_mark_inside_a_tool_result_is_removed_too():
    result = {"type": "tool_result", "content": text("Found.", {})}
    assert without_cache_marks(user([{**result, "content": text("Found.", MARK), **MARK}])) == user([result])


def test_the_mock_cache_forgets_an_entry_that_is_not_read_in_its_lifetime():
    cache, body = Cache(ANTHROPIC), {"messages": [user(text(prose(1, 1500), MARK))]}
    for cache.now in (0, 299, 598, 899):
        cache.use(body)
    assert [bool(use.read) for use in cache.uses] == [False, True, True, False]


def test_openais_marks_are_removed_too():
    assert without_cache_marks(user(text("Hi.", {"prompt_cache_breakpoint": {}}))) == user(text("Hi.", {}))
