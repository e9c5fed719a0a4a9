"""Pins, as properties of generated agent runs. What should be pinned is worked out here, not by the planner."""

import random
from itertools import count as numbers
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.planning.budget import Limits, recall_share, summary_share
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.clip import Clip
from testbed.prompts import broken_pairs, lines_of
from tests.support.clients import assistant, call, prose, result, turns, user
from tests.support.engine import prepared
from tests.support.paths import path_of
from tests.support.planning import CHAT, count, forwarded, requests

RULES = "# AGENTS.md instructions for /app\n\nNever run migrations against production."
STEPS = ["read", "read", "read", "big", "parallel", "todo", "skill", "steer", "note"]


@st.composite
def runs(draw):
    """A history, and for each length of it the texts that the model must then have."""
    messages, needed, number = [user(RULES)], {}, numbers()
    standing = {"rules": RULES}

    def add(*new, **more):
        messages.extend(new)
        needed[len(messages)] = [*standing.values(), *current, *more.values()]

    exchange = {}
    for turn in range(draw(st.integers(1, 4))):
        task = f"Task {turn}. " + "word " * draw(st.sampled_from([3, 80]))
        current = [task]
        add(user(task), **exchange)
        steps = draw(st.lists(st.sampled_from(STEPS), max_size=25))
        for kind in steps:
            name = f"c{next(number)}"
            output = "word " * {"big": 5000, "read": 150}.get(kind, 20)
            if kind == "todo":
                standing["todo"] = output = f"List {name}."
                step, other = call(name, f"{name}b"), result(f"{name}b", "word " * 400)
                step["tool_calls"][0] = call(name, name="TodoWrite")["tool_calls"][0]
                add(step, result(name, output), other)
            elif kind == "skill":
                standing["skill"] = output = f"Skill {name}. " + "word " * 180
                add(call(name, name="skill"), result(name, output))
            elif kind == "parallel":
                add(call(name, f"{name}b"), result(name, output), result(f"{name}b", "word " * 300))
            elif kind == "steer":
                current = [task, f"Also mind {name}."]
                add(call(name), result(name, output), user(current[1]))
            elif kind == "note":
                add(call(name), result(name, output), user(f"<system-reminder>Nudge {name}.</system-reminder>"))
            else:
                add(call(name), result(name, output))
        reply = "word " * draw(st.sampled_from([5, 600])) + f"Shall I go on from {turn}?"
        messages.append(assistant(reply))
        exchange = {"reply": reply} if steps else {"reply": reply, "asked": task}
    return messages[:-1], needed


@st.composite
def limits(draw, sizes=(3000, 6000), messages=(10**6,)):
    tokens = draw(st.sampled_from(sizes))
    return Limits(
        tokens=tokens,
        ceiling=tokens,
        messages=draw(st.sampled_from(messages)),
        compress_to=draw(st.sampled_from([0.2, 0.5, 1.0])),
        summary_tokens=summary_share(tokens),
        recall_tokens=draw(st.sampled_from([0, recall_share(tokens, False), recall_share(tokens, True)])),
        pin_tokens=tokens // 4,
    )


@given(runs(), limits())
@settings(max_examples=200)
def test_a_pin_is_never_lost_while_it_fits(run, limits):
    messages, needed = run
    for planner, checkpoint, _ in requests(messages, limits):
        text = "\n".join(message["content"] or "" for message in forwarded(messages, planner, checkpoint))
        assert [wanted[:20] for wanted in needed[len(planner.history)] if wanted not in text] == []


@given(runs(), limits(sizes=(500, 900, 3000), messages=(6, 9, 14, 10**6)))
@settings(max_examples=300)
def test_pins_break_no_limit_pair_or_order_however_little_room_there_is(run, limits):
    messages, _ = run
    for planner, checkpoint, _ in requests(messages, limits):
        sent = forwarded(messages, planner, checkpoint)
        assert sum(CHAT.read(message).tokens(count) for message in sent) + checkpoint.summary.limit <= limits.tokens
        assert len(sent) + checkpoint.has_folded <= limits.messages
        assert not broken_pairs(lines_of("chat", {"messages": sent}))
        assert sent[0]["role"] == "user"
        neighbours = [(first["role"], first["content"], second["role"]) for first, second in pairwise(messages)]
        for first, second in pairwise(sent):
            if (first["role"], second["role"]) in (("user", "user"), ("assistant", "assistant"), ("tool", "user")):
                # Only where the client's own history had the two side by side.
                own = [
                    content
                    for before, content, after in neighbours
                    if (before, after) == (first["role"], second["role"])
                ]
                assert any(first["content"][-20:] == content[-20:] for content in own)


@given(runs(), limits())
def test_the_prefix_is_stable_between_compressions(run, limits):
    messages, _ = run
    before = []
    for planner, checkpoint, compressed in requests(messages, limits):
        sent = forwarded(messages, planner, checkpoint)
        assert compressed or sent[: len(before)] == before
        before = sent


# Lasting effects and linked blocks, over seeded histories. The provider's view is worked out here.

SEEDS = range(2)
MESSAGES = ADAPTERS["messages"]


def text(words):
    return {"type": "text", "text": words}


def blocks_of(items):
    return [block for item in items if isinstance(item.get("content"), list) for block in item["content"]]


def played(provider, folder, protocol, steps, **route):
    """Each step is the client's new items, and the reply. Gives each history with what was forwarded for it."""
    field, history, exchanges = ADAPTERS[protocol].field, [], []
    for new, reply in steps:
        history = history + new
        exchanges.append(({field: history}, reply if protocol == "messages" else {"output": [reply]}))
        history = [*history, reply]
    done = prepared(provider, folder, protocol, *exchanges, **route)
    assert done[-1].forwarded_tokens < done[-1].original_tokens
    return [(body[field], turn.request) for (body, _), turn in zip(exchanges, done, strict=True)]


def responses_state(items):
    state, defined, offered = {}, {}, set()
    for item in items:
        tools = item.get("tools", {})
        if item.get("type") == "compaction":
            state["compaction"] = item
        if item.get("type") == "additional_tools":
            tools = {"add": [{"definition": tool} for tool in tools]}
        state |= item.get("reasoning", {})
        if "replace" in tools:
            offered.clear()
        for entry in tools.get("replace", []) + tools.get("add", []):
            if "definition" in entry:
                defined[entry["definition"]["name"]] = entry["definition"]
            name = next(iter(entry.values()))["name"]
            assert name in defined
            offered.add(name)
        for reference in tools.get("remove", []):
            assert reference["name"] in defined
            offered.discard(reference["name"])
    return state, {name: defined[name] for name in offered}


@pytest.mark.parametrize("seed", SEEDS)
def test_settings_tools_and_compactions_outlast_folds_and_superseded_ones_go(provider, tmp_path, seed):
    chance, steps, known = random.Random(seed), [], []
    for n in range(30):
        tool = {"type": "function", "name": chance.choice("ab"), "description": f"take {n}"}
        updates = [{"reasoning": {"effort": f"level {n}"}}]
        if known:
            named = {"type": "function", "name": chance.choice(known)}
            updates += [{"tools": {way: [{"reference": named}]}} for way in ("add", "replace")]
            updates += [{"tools": {"remove": [named]}}]
        item = chance.choice(
            [
                {"type": "additional_tools", "role": "developer", "tools": [tool]},
                {"type": "compaction", "encrypted_content": f"sealed{n}"},
                *({"type": "configuration_update", **update} for update in updates),
            ]
        )
        known += [tool["name"]] if item["type"] == "additional_tools" else []
        steps.append(([user(prose(n, 120)), item] if n < 22 else [user(prose(n, 300))], assistant(f"Reply {n}.")))

    for history, request in played(provider, tmp_path, "responses", steps, pin={"max_tokens": seed % 2 * 400}):
        assert responses_state(request["input"]) == responses_state(history)
    assert sum("type" in item for item in request["input"]) <= 9


def messages_state(items):
    state = {}
    for item in items:
        state |= item.get("output_config", {})
        for block in blocks_of([item]):
            if block["type"] != "text":
                state[block.get("tool", {}).get("name", "compaction")] = block
    return state


@pytest.mark.parametrize("seed", SEEDS)
def test_system_messages_keep_their_effect_and_their_place_and_cleared_ones_stay_gone(provider, tmp_path, seed):
    chance, steps = random.Random(seed), []
    for n in range(30):
        tool = {"type": "tool_reference", "name": chance.choice("abc")}
        directive = chance.choice(
            [
                {"content": [{"type": chance.choice(["tool_addition", "tool_removal"]), "tool": tool}]},
                {"content": [], "output_config": {"effort": f"level {n}"}},
                {"content": f"Whisper {n}.", "clear_at": "next_user_message"},
            ]
        )
        sealed = [{"type": "compaction", "content": f"Sealed words {n}.", "signature": "s"}] if n % 11 == 2 else []
        new = [user(f"Whisper? Sealed words? {prose(n, 150)}"), {"role": "system", **directive}]
        steps.append((new, assistant([*sealed, text(prose(n, 40))])))

    for history, request in played(provider, tmp_path, "messages", steps):
        sent = request["messages"]
        assert messages_state(sent) == messages_state(history)
        roles = [None, *(item["role"] for item in sent), "assistant"]
        assert all(before == "user" for before, role in pairwise(roles) if role == "system")
        assert all(after == "assistant" for role, after in pairwise(roles) if role == "system")
        retold = [request.get("system"), [item for item in sent if item["role"] == "user"]]
        assert not any(f"{words} {n}." in str(retold) for n in range(30) for words in ("Whisper", "Sealed words"))
    assert not any("Sealed words 2." in asked.text or "Whisper 1" in asked.text for asked in provider.summaries)


def test_a_compaction_block_is_never_clipped():
    block = {"type": "compaction", "content": prose(1, 500), "signature": "s"}
    short = MESSAGES.shorten(assistant([block, text(prose(2, 500))]), Clip(100))
    assert short["content"][0] == block
    assert len(short["content"][1]["text"]) < 200


def server_call(n):
    return {"type": "server_tool_use", "id": f"s{n}", "name": "web_search", "input": {}}


def server_result(n):
    return {"type": "web_search_tool_result", "tool_use_id": f"s{n}", "content": []}


@pytest.mark.parametrize("share", [0.3, 0.6, 1])
def test_a_late_server_result_is_forwarded_with_its_call_or_not_at_all(provider, tmp_path, share):
    chance, steps, new, late = random.Random(1), [], [user("Look it up.")], []
    for n in range(30):
        calls = [server_call(n)] if chance.random() < share else []
        own = {"type": "tool_use", "id": f"t{n}", "name": "TodoWrite" if n % 9 == 0 else "read", "input": {}}
        steps.append((new, assistant([*late, text(prose(n, 80)), *calls, own])))
        new = [user([{"type": "tool_result", "tool_use_id": f"t{n}", "content": "ok"}])]
        late = [server_result(n)] if calls else []

    for history, request in played(provider, tmp_path, "messages", steps):
        blocks = blocks_of(request["messages"])
        calls = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
        results = {block["tool_use_id"] for block in blocks if block["type"] == "web_search_tool_result"}
        running = {block["id"] for block in blocks_of(history[-2:]) if block["type"] == "server_tool_use"}
        assert calls == results | running


def test_a_late_result_holds_on_to_its_call():
    late = [user("Go."), assistant([server_call(1)]), user("And?"), assistant([server_result(1)])]
    assert path_of(late, "messages")[-1].depends_on == 2
    request = {"type": "mcp_approval_request", "id": "r"}
    approved = [{"type": kind, "approval_request_id": "r"} for kind in ("mcp_approval_response", "mcp_call")]
    assert path_of([user("Go."), request, *approved], "responses")[-1].depends_on == 2


def test_a_citation_follows_its_source_or_goes_with_it(provider, tmp_path):
    def document(words):
        return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": words}}

    def cite(words, index):
        return {"type": "char_location", "cited_text": words, "document_index": index, "document_title": None}

    web = {"type": "web_search_result_location", "url": "https://example.com", "encrypted_index": "x"}
    cited = [
        {**text("Both."), "citations": [cite("Grass is green.", 0), cite("Snow is white.", 1)]},
        {**text("Online."), "citations": [web]},
    ]
    history = [user([document("Grass is green.")]), assistant("Read."), *turns(40)]
    history += [user([document("Snow is white.")]), assistant(cited), user("Sure?")]
    [turn] = prepared(provider, tmp_path, "messages", {"messages": history})
    expected = [{**text("Both."), "citations": [cite("Snow is white.", 0)]}, text("Online.")]
    assert turn.request["messages"][-2]["content"] == expected


def test_a_configuration_update_is_appended_like_the_message_beside_it(provider, tmp_path):
    new = [{"type": "configuration_update", "reasoning": {"effort": "high"}}, user("Two.")]
    first = {"input": [user("One.")]}, {"output": [assistant("Yes.")]}
    _, turn = prepared(provider, tmp_path, "responses", first, {"input": new})
    assert turn.request["input"] == [user("One."), assistant("Yes."), *new]
