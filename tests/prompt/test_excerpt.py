"""A user's message that is larger than the window."""

import pytest

from testbed.replies import Say
from tests.support.clients import MARKER, PATHS, assistant, call, prose, result, system, turns, user
from tests.support.sdks import TOOLS

EXCERPT = {"long_message": "excerpt"}
TROMBONE, PETS = "No trombone may be played after nine.", "The deposit for a parrot is 340 pounds."
QUESTION = "May I play the trombone?"


def lease(window, gap="\n\n"):
    clauses = [f"Clause {n}. The tenant keeps the {prose(n, 40)}." for n in range(window * 10 // 50)]
    clauses[len(clauses) // 2], clauses[len(clauses) // 3] = TROMBONE, PETS
    clauses[len(clauses) // 4] += " #lease"
    return gap.join(clauses)


@pytest.mark.parametrize(("protocol", "window"), [*((protocol, 2000) for protocol in PATHS), ("chat", 8000)])
def test_a_document_of_ten_windows_is_answered_from_its_middle_now_and_later(start, provider, protocol, window):
    provider.window = window
    rig = start(context_window=window, compression=EXCERPT)
    client = rig.client(protocol=protocol)
    client.say(f"Here is my lease:\n{lease(window)}\n\n{QUESTION}")
    text = provider.last.text
    assert TROMBONE in text and PETS not in text and text.endswith(QUESTION)
    assert "Here is my lease:\nClause 0." in text and "its middle is left out" in text and "Notes on #lease" in text
    assert "context_recall" in str(provider.last.body["tools"])
    read = sum(seen.tokens for seen in provider.summaries)

    client.say("What does a parrot cost me?")
    assert PETS in provider.last.text
    for turn in turns(window // 60)[::2]:
        client.say(turn["content"], "Understood.")
    client.say("Remind me: until when may a trombone be played?")
    assert TROMBONE in provider.last.text and "#lease" in provider.last.text.partition(MARKER)[2]
    assert sum(seen.tokens for seen in provider.summaries) < read * 1.5  # the document is summarised once
    assert not any(seen.refused for seen in provider.seen)
    assert lease(window) in str(rig.export()).replace("\\n", "\n")


@pytest.mark.parametrize(
    "content",
    [
        f"{QUESTION}\n\n{lease(2000)}",
        f"{lease(2000, ' ')} {QUESTION}",
        f"Find the rule on the trombone.\n{lease(2000, chr(10))}",
        [{"type": "text", "text": lease(2000)}, {"type": "text", "text": QUESTION}],
    ],
    ids=["question first", "one line", "an order", "two parts"],
)
def test_the_question_is_found_wherever_it_stands(start, provider, content):
    start(compression=EXCERPT).client().send([system("Be brief."), *turns(3), user(content)])
    assert TROMBONE in provider.last.text


def test_the_model_searches_it_and_works_on_with_its_tools(start, provider):
    provider.window = 8000
    rig = start(context_window=8000, compression=EXCERPT)
    answers = iter([Say(calls=[("own", "context_recall", {"query": "parrot"})]), Say(calls=[("c0", "look", {})])])
    provider.answer = lambda _: next(answers, Say("Done."))
    client, history = rig.client(tools=TOOLS["chat"]), [user(f"{lease(8000)}\n\n{QUESTION}")]
    client.send(history)
    assert PETS in provider.last.lines[-1].text
    for step in range(12):
        history += [call(f"c{step}"), result(f"c{step}", prose(step, 700))]
        client.send(history)
        assert QUESTION in provider.last.text and "its middle is left out" in provider.last.text


def test_a_late_summary_joins_the_next_step_and_the_inspector_shows_what_was_sent(start, provider):
    provider.summarise = lambda _: Say("It is a lease.", delay=0.05)
    rig = start(compression=EXCERPT, summary={"wait_seconds": 0})
    history = [user(f"{lease(2000)}\n\n{QUESTION}")]
    rig.client().send(history)
    assert TROMBONE in provider.last.text and "A summary" not in provider.last.text
    rig.settle()
    rig.client().send([*history, call("c1"), result("c1", "Seen.")])
    assert "It is a lease." in provider.last.text

    shown = rig.http.get("/context/conversations/talk/requests/2/prompt").raise_for_status().json()
    assert "excerpt" in [source.get("kind") for entry in shown["data"] for source in entry["sources"]]
    explained = rig.http.get("/context/conversations/talk/requests/1").raise_for_status().json()
    assert "long_message" in explained["data"][0]["reason"]


def test_a_message_that_fits_is_whole_and_by_default_one_that_does_not_is_refused(start, provider):
    history = [user("Hello."), assistant("Hello."), user(prose(1, 1500))]
    start(compression=EXCERPT).client().send(history)
    assert provider.last.lines[-1].text.endswith(prose(1, 1500)) and "too long" not in provider.last.text

    provider.seen.clear()
    refused = start().client().post([user(lease(2000))])
    assert refused.status_code == 400 and "compression.long_message: excerpt" in refused.text and not provider.seen
