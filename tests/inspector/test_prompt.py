"""What the inspector says was sent, against what the provider received.

Every word of a history is unique, so a word in the provider's body shows where it came from.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from itertools import count, product
from random import Random

import pytest

from testbed.provider import error
from testbed.replies import Say
from tests.prompt.test_media_caps import cap_images, shots
from tests.recall_tool.test_lookups import RUN, SECRET, WINDOW, lookup, results, script
from tests.support.clients import PATHS, assistant, body_for, call, prose, result, system, turns, user
from tests.support.sdks import TOOLS, SdkAgent

WORD = re.compile(r"w\d+z")
RECALL = "context_recall"
PLACEHOLDER = "[Old tool result content cleared]"


def leaves(value):
    if isinstance(value, dict | list) and value:
        return [leaf for child in (value.values() if isinstance(value, dict) else value) for leaf in leaves(child)]
    return [value if isinstance(value, str) else json.dumps(value)]


def arguments(given):
    return leaves(json.loads(json.dumps(json.loads(given) if isinstance(given, str) else given, sort_keys=True)))


def texts_of(content):
    """In order. It shares no code with the proxy."""
    if not isinstance(content, list):
        return [content] if content else []
    texts = []
    for part in content:
        if part["type"] == "tool_use":
            texts += arguments(part["input"])
        elif part["type"] == "tool_result":
            texts += texts_of(part["content"])
        else:
            texts.append("[image]" if "image" in part["type"] else part["text"])
    return texts


def received(body):
    """The texts of each message of a provider's request."""
    opening = body.get("system") or body.get("instructions")
    messages = [texts_of(opening)] if opening else []
    for item in body.get("messages") or body["input"]:
        calls = [one["function"] for one in item.get("tool_calls", ())] + ([item] if "arguments" in item else [])
        said = texts_of(item.get("content") or item.get("output"))
        messages.append(said + [leaf for one in calls for leaf in arguments(one["arguments"])])
    return messages


def fields_of(blocks):
    return [field["stretches"] for block in blocks for field in block["fields"]]


def joined(stretches):
    return "".join(stretch["text"] for stretch in stretches)


def escaped(text):
    return json.dumps(text)[1:-1]


def numbered(first, last):
    return " ".join(f"w{number}z" for number in range(first, last))


def check(rig, number, body, name="talk"):
    """Returns the cases that this request showed."""
    path = f"/context/conversations/{name}/requests/{number}"
    prompt = rig.http.get(f"{path}/prompt?limit=500").raise_for_status().json()
    rows = rig.http.get(f"{path}?limit=500").raise_for_status().json()["data"]
    messages = received(body)
    assert [list(map(joined, fields_of(entry["blocks"]))) for entry in prompt["data"]] == messages

    # The model's own search words come back to it in its calls.
    own = [block for entry in prompt["data"] for block in entry["blocks"] if block.get("name") == RECALL]
    arrived = "\0".join(text for texts in messages for text in texts)
    asked = Counter(WORD.findall(json.dumps(own)))
    words = set(Counter(WORD.findall(arrived)) - asked)

    def is_there(text):
        # A recalled call and an extract are quoted as JSON, and an extract has its white space evened out.
        spellings = (text, escaped(text), escaped(" ".join(text.split())), escaped(escaped(text)))
        return any(one in arrived for one in spellings)

    def has_arrived(text):
        """Two look-ups may quote neighbouring stretches, which then have one mark."""
        if is_there(text):
            return True
        length = bisect_left(range(1, len(text)), True, key=lambda end: not is_there(text[:end]))
        return min(length, len(text) - length) > 20 and has_arrived(text[length:])

    cases = {source["origin"] for entry in prompt["data"] for source in entry["sources"]}
    cases |= {"merged" for entry in prompt["data"] if sum("whole" in one for one in entry["sources"]) > 1}
    for row in rows:
        vias = {stretch["via"] for field in fields_of(row["blocks"]) for stretch in field}
        for field in fields_of(row["blocks"]):
            assert all(has_arrived(stretch["text"]) for stretch in field if stretch["via"]), row
            marked = "".join(stretch["text"] if stretch["via"] else "\0" for stretch in field)
            assert set(WORD.findall(joined(field))) & words <= set(WORD.findall(marked)), row
        if row["status"] == "kept":
            assert None not in vias, row
        else:
            assert (vias <= {None}) == (row["status"] in ("summarised", "omitted")) or row["status"] == "shortened"
        cases.add(row["status"])
        if None in vias:
            kinds = {block["type"] for block in row["blocks"]}
            cases |= {f"part of a {kind} by {via}" for via in vias - {None} for kind in kinds}
        if row["pinned"]:
            cases.add(f"{row['pinned']} pin, {row['status']}")
        if PLACEHOLDER in (row["forwarded_text"] or ""):
            cases.add("placeholder")
    return cases | {prompt["request"]["action"]}


class Agent:
    """It does what a coding agent does, at random, and its model uses the recall tool now and then."""

    def __init__(self, rig, protocol, seed):
        self.rig, self.protocol, self.chance = rig, protocol, Random(seed)
        self.numbers = count()
        self.rules = f"# AGENTS.md instructions\n\n{self.words(12)}"
        self.history = [system(self.words(8)), user(self.rules)]
        self.old_words = []
        self.next_replies = []

    def words(self, amount):
        separators = self.chance.choices([" ", "\n", ' "q" ', ". "], [12, 2, 1, 1], k=amount)
        return "".join(f"w{next(self.numbers)}z{separator}" for separator in separators) + "end"

    def calls(self):
        tools = self.chance.sample(["look", "look", "TodoWrite"], self.chance.randint(1, 3))
        size = self.chance.choice([3, 3, 200])
        return [(f"c{next(self.numbers)}", name, {"path": "a.py", "text": self.words(size)}) for name in tools]

    def lookup(self):
        asked = {"query": self.chance.choice(self.old_words)}
        if self.chance.random() < 0.4:
            asked = {"ref": f"m{self.chance.randint(1, 8)}", "offset": 5}
        return f"own{next(self.numbers)}", RECALL, asked

    def answer(self, seen):
        may_look_up = RECALL in json.dumps(seen.body["tools"]) and self.old_words and self.chance.random() < 0.45
        if may_look_up and self.chance.random() < 0.6:
            return Say("", [self.lookup()])
        return Say(self.reply.text, self.reply.calls + ([self.lookup()] if may_look_up and self.reply.calls else []))

    def body(self):
        body = body_for(self.protocol, self.history, tools=TOOLS[self.protocol])
        if self.protocol == "messages":  # a person's words go in the same message as the results before them
            messages = []
            for message in body["messages"]:
                if message["role"] == "user":
                    blocks = message["content"]
                    message = user([{"type": "text", "text": blocks}] if isinstance(blocks, str) else list(blocks))
                if messages and messages[-1]["role"] == message["role"] == "user" and len(messages) > 1:
                    messages[-1]["content"] += message["content"]
                else:
                    messages.append(message)
            body["messages"] = messages
        return {"model": "chat", **body}

    def step(self):
        chance = self.chance
        if self.history[-1]["role"] != "tool" or chance.random() < 0.3:
            wanted = chance.sample(self.old_words, min(2, len(self.old_words)))
            # A question's words are not those of the history, in their case.
            self.history.append(user(f"{' '.join(wanted).upper()} {self.words(10)}"))
        self.reply = Say(self.words(15), self.calls() if chance.random() < 0.75 else [])
        self.rig.http.post(
            PATHS[self.protocol], json=self.body(), headers={"x-conversation-id": "talk"}
        ).raise_for_status()

        calls = [call(id_, name=name, arguments=given)["tool_calls"][0] for id_, name, given in self.reply.calls]
        self.history.append(assistant(self.reply.text) | ({"tool_calls": calls} if calls else {}))
        earlier = [message for message in self.history if message["role"] == "tool"]
        if earlier and chance.random() < 0.3:
            earlier[-1]["content"] = PLACEHOLDER
        self.history += [result(id_, self.words(chance.choice([5, 60, 60, 700]))) for id_, _, _ in self.reply.calls]
        self.old_words = WORD.findall(json.dumps(self.history[2:-6]))


EXPECTED = {
    *("system", "summary", "message", "recalled", "replay", "lookup", "placeholder", "degraded", "merged"),
    *("kept", "summarised", "shortened", "excerpted", "omitted", "rules pin, kept", "task pin, kept"),
    *(f"part of a result by {via}" for via in ("message", "recalled", "lookup")),
}


@pytest.mark.parametrize(
    ("protocol", "placement", "seed"), [("chat", "merged", 1), ("responses", "system", 1), ("messages", "user", 1)]
)
def test_the_text_that_is_marked_as_sent_is_the_text_that_the_provider_received(
    start, provider, protocol, placement, seed
):
    provider.window = None
    rig = start(context_window=8000, summary={"placement": placement}, recall={"tool": "always"})
    agent, bodies = Agent(rig, protocol, seed), []
    provider.answer = agent.answer
    for step in range(24):
        # The outage lasts until a restart, so that no step depends on how long the summariser rests.
        provider.summarise = lambda _, step=step: error(500, "down") if step >= 16 else Say("Work was done.")
        agent.step()
        bodies.append(provider.last.body)
        rig.settle()

    provider.summarise = lambda _: Say("More work was done.")
    rig.restart()
    agent.step()
    rig.settle()
    agent.step()
    assert "More work was done." in provider.last.text

    cases = set().union(*(check(rig, number, body) for number, body in enumerate(bodies, 1)))
    assert EXPECTED - cases == set()


def test_the_summary_stands_where_its_placement_put_it(start, provider):
    placements = ("system", "merged", "user")
    shared = {"model": "openai/mock", "context_window": 2000}
    rig = start(routes=[{"name": one, "summary": {"placement": one}, **shared} for one in placements])
    for protocol, placement in product(PATHS, placements):
        name = f"{protocol}-{placement}"
        carried = [] if protocol == "messages" else [system("Use w1z.")]
        history = [system("Be brief."), *turns(3), *carried, *turns(16, 3), user("And?")]
        rig.client(name, protocol, model=placement).send(history)
        assert "summary" in check(rig, 1, provider.last.body, name)
        path = f"/context/conversations/{name}/requests/1"
        (entry,) = (
            one for one in rig.http.get(f"{path}/prompt").json()["data"] if {"origin": "summary"} in one["sources"]
        )
        (marked,) = (one["text"] for field in fields_of(entry["blocks"]) for one in field if one["via"] == "summary")
        assert entry["role"] == ("user" if placement == "user" else "system")
        assert marked == rig.http.get(path).json()["summary_message"]


def test_media_that_was_left_out_is_not_marked(start, provider):
    cap_images(provider, 2)
    rig = start(context_window=200_000)
    for protocol in PATHS:
        rig.client(protocol, protocol).send(shots(protocol, 3))
        assert "shortened" in check(rig, 1, provider.last.body, protocol)
        rows = rig.http.get(f"/context/conversations/{protocol}/requests/1").json()["data"]
        assert [fields_of(row["blocks"])[0][0]["via"] for row in rows[::2]] == [None, None, "message"]


def test_only_the_rules_of_a_message_are_marked_if_only_they_were_pinned(start, provider):
    rig = start()
    parts = [{"type": "text", "text": text} for text in ("# AGENTS.md instructions\n\nUse w1z.", "Paint w2z.")]
    rig.client().send([user(parts), assistant("Yes."), *turns(30), user("And?")])
    assert {"rules pin, shortened", "merged"} <= check(rig, 1, provider.last.body)
    assert ("w1z" in provider.last.text, "w2z" in provider.last.text) == (True, False)


def test_the_results_that_a_pinned_message_lost_are_not_marked(start, provider):
    provider.window = None
    rig = start(context_window=4000, recall={"max_tokens": 0})
    plan = call("log", "todo")
    plan["tool_calls"][1]["function"]["name"] = "TodoWrite"
    opening = [
        user("Plan."),
        plan,
        result("log", numbered(0, 100)),
        result("todo", "Noted."),
        call("c"),
        result("c", "w100z"),
    ]
    steps = [message for n in range(14) for message in (call(f"s{n}"), result(f"s{n}", prose(n, 300)))]
    body = body_for("messages", [*opening, *steps], model="chat")
    body["messages"][4]["content"].append({"type": "text", "text": "Now paint w101z."})
    rig.http.post(PATHS["messages"], json=body, headers={"x-conversation-id": "talk"}).raise_for_status()
    assert {"aside pin, shortened", "state pin, shortened"} <= check(rig, 1, provider.last.body)
    assert [word in provider.last.text for word in ("w0z", "w50z", "w100z", "w101z")] == [True, False, False, True]


def test_the_part_of_a_calls_arguments_that_came_back_is_marked(start, provider):
    provider.window = None
    rig = start(context_window=8000, recall={"tool": "always"})
    code = numbered(0, 1200).replace(" ", ' = "\t"\n')
    edit = call("c", arguments={"path": "a.py", "edits": [{"new": code}], "text": "text"})
    for protocol in PATHS:
        script(provider, Say("", [("own", RECALL, {"query": "w1100z"})]), Say("Done."))
        rig.client(protocol, protocol).send([user("Edit."), edit, result("c", "Ok."), *turns(80), user("And W400Z?")])
        cases = check(rig, 1, provider.last.body, protocol)
        assert {"part of a call by recalled", "part of a call by lookup"} <= cases


def test_a_filler_is_shown_between_pins(start, provider):
    rig = start()
    plan = [user("Plan."), call("todo", name="TodoWrite"), result("todo", "Noted w1z."), assistant("Planned.")]
    rig.client().send([*plan, *turns(30), user("And?")])
    assert "filler" in check(rig, 1, provider.last.body)


def test_the_note_on_json_is_shown_where_no_summary_had_room(start, provider):
    rig = start()
    history = [user("Answer in JSON."), assistant("{}"), *turns(10)]
    rig.client().send([*history, user("stone " * 1755)], response_format={"type": "json_object"}, max_tokens=200)
    assert {"json_note", "omitted"} <= check(rig, 1, provider.last.body)


def test_a_passing_system_message_is_marked_only_while_it_is_forwarded(start, provider):
    rig = start()
    passing = {**system("Whisper w1z."), "clear_at": "next_user_message"}
    rig.client(protocol="messages").send([user("Hello."), passing])
    rig.client(protocol="messages").send([user("Hello."), passing, assistant("Understood."), *turns(30), user("And?")])
    for number, status in ((1, "kept"), (2, "omitted")):
        check(rig, number, provider.chats[number - 1].body)
        (row,) = rig.http.get(f"/context/conversations/talk/requests/{number}?q=whisper").json()["data"]
        assert (row["status"], "clear_at" in row["reason"]) == (status, True)


def test_passages_of_another_conversation_are_in_the_prompt(start, provider):
    rig = start(recall={"scope": "user"})
    rig.client("old", user="ann").say("My dog is called Biscuit.")
    rig.client("new", user="ann").say("What is my dog called?")
    assert "recalled" in check(rig, 1, provider.last.body, "new")
    assert "Biscuit" in provider.last.text


# What the ledger and a request's explanation say of the recall tool's look-ups.

every_protocol = pytest.mark.parametrize("protocol", PATHS)


@pytest.fixture
def rig(start, provider):
    """Automatic recall is off, so only the tool can bring the secret back."""
    provider.window = WINDOW
    return start(context_window=WINDOW, recall={"max_tokens": 0})


def explain(rig, number):
    return rig.http.get(f"/context/conversations/talk/requests/{number}").raise_for_status().json()


def the_log(explanation):
    return next(row for row in explanation["data"] if SECRET in row["text"])


@every_protocol
def test_the_ledger_has_every_round_and_its_saving_is_net_of_them(rig, provider, protocol):
    agent = SdkAgent(rig, protocol, stream=False)
    script(provider, Say("", [lookup(), lookup("own2", ref="m1")]), Say("", [lookup("own3")]), Say("Done."))
    got = agent.send(*RUN)
    agent.send(user("Thanks."))
    first, second = rig.ledger()
    assert (first["lookups"], [one["lookups"] for one in first["rounds"]]) == (3, [2, 1, 0])
    assert (second["lookups"], second["rounds"]) == (0, [])

    inputs = [one["input_tokens"] for one in first["rounds"]]
    assert inputs[0] < inputs[1] < inputs[2] == first["forwarded_tokens"]
    assert sum(one["output_tokens"] for one in first["rounds"]) == got.output_tokens
    (total,) = rig.conversations()
    assert total["forwarded_tokens"] == sum(inputs) + second["forwarded_tokens"]
    assert total["saved_tokens"] == first["saved_tokens"] + second["saved_tokens"]


@every_protocol
def test_a_fetched_message_says_so_for_as_long_as_the_model_has_it(rig, provider, protocol):
    agent = SdkAgent(rig, protocol, stream=False)
    calls = [lookup(), lookup("own2", query="zebra-crossing"), lookup("own3", ref="m9999")]
    script(provider, Say("Let me check.", calls), Say("Found it."), Say("Done."))
    agent.send(*RUN)
    sent_results = results(provider.last)
    agent.send(user("Thanks."))
    agent.send(user("Go on."), call("big"), result("big", prose(5, 3500)), call("small"), result("small", "Ok."))
    assert not results(provider.last)
    rig.restart()
    fetching, replaying, compressing = (explain(rig, number) for number in (1, 2, 3))

    looked_up = fetching["rounds"][0]["lookups"]
    rounds = [(one["text"], one["results_forwarded"]) for one in fetching["rounds"]]
    assert rounds == [("Let me check.", True), ("Found it.", False)]
    assert [one["outcome"] for one in looked_up] == ["found", "miss", "error"]
    assert all(one["result"] in sent_results for one in looked_up)
    assert "vault code" in looked_up[0]["arguments"]
    assert the_log(fetching)["index"] in looked_up[0]["messages"]
    assert (fetching["offers_tool"], fetching["replays"]) == (True, [])
    assert "with a look-up in this request" in the_log(fetching)["reason"]

    (replay,) = replaying["replays"]
    assert (replay["request_id"], replay["rounds"]) == (fetching["request"]["id"], fetching["rounds"])
    assert (replay["start"], replay["end"]) == (fetching["request"]["messages"], len(replaying["data"]) - 1)
    assert f"replayed look-up for message {replay['start'] + 1}" in the_log(replaying)["reason"]
    assert "forwarded with the look-ups" in replaying["data"][replay["start"]]["reason"]

    assert [the_log(found)["fate"] == "recalled" for found in (fetching, replaying, compressing)] == [True, True, False]
    assert "not recalled" not in the_log(fetching)["reason"] + the_log(replaying)["reason"]
    assert (compressing["replays"], "look-up" in the_log(compressing)["reason"]) == ([], False)


@every_protocol
def test_a_mixed_replys_result_reaches_the_model_in_the_next_request(rig, provider, protocol):
    agent = SdkAgent(rig, protocol, stream=False)
    script(provider, Say("Both.", [lookup(), ("c", "look", {})]), Say("Done."))
    agent.send(*RUN)
    agent.send(result("c", "Fine."))
    asking, getting = explain(rig, 1), explain(rig, 2)
    (asked,), (replayed,) = asking["rounds"], getting["replays"][0]["rounds"]
    assert asked["text"] == "Both.\n[calls look with {}]"
    assert (asked["results_forwarded"], replayed["results_forwarded"]) == (False, True)
    assert [the_log(found)["fate"] == "recalled" for found in (asking, getting)] == [False, True]
    assert "waits for the next request" in the_log(asking)["reason"]

    prompt = rig.http.get("/context/conversations/talk/requests/2/prompt?limit=500").json()
    link = prompt["data"][-1]["blocks"][-1]["call"]["message"]
    assert "c" in [block.get("call_id") for block in getting["data"][link]["blocks"]]


def test_a_result_that_the_provider_refused_did_not_reach_the_model(rig, provider):
    script(provider, Say("Wait.", [lookup()]), error(400, "This model does not support tools"), Say("Done."))
    SdkAgent(rig, "chat", stream=False).send(*RUN)
    found = explain(rig, 1)
    assert not results(provider.last)
    assert (found["offers_tool"], found["rounds"][0]["results_forwarded"]) == (False, False)
    assert the_log(found)["fate"] != "recalled"
    assert "the tool was withdrawn" in the_log(found)["reason"]
    assert [one["cause"] for one in found["causes"]] == ["tools_refused"]


def test_a_page_of_large_exchanges_is_not_decoded_on_the_event_loop(start, provider):
    """Together they are more JSON than the loop's guard lets one callback parse."""
    rig = start(context_window=WINDOW, recall={"max_tokens": 0})
    for number in range(6):
        bulky = ("x" * 1_000_000, "context_recall", {"query": "vault code"})
        script(provider, Say("", [bulky, ("c", "look", {})]))
        SdkAgent(rig, "chat", stream=False).send(*RUN, user(f"Try {number}."))
    assert [row["lookups"] for row in rig.ledger()] == [1] * 6
