import pytest

from benchmarks import contenders, cost
from benchmarks.needs import RECALL_TOOL, Needs, missing_texts, task_of
from testbed.prompts import lines_of
from testbed.seen import Seen
from tests.support.clients import assistant, call, prose, result, system, user


def test_a_message_inside_a_run_does_not_replace_the_task():
    history = [user("Hello."), assistant("Hi."), user("Fix it."), call("a"), result("a", "Read."), user("Hurry.")]
    assert task_of(history) == "Fix it."
    assert task_of([*history, assistant("Fixed."), user("Test it.")]) == "Test it."


def test_a_prompt_is_credited_only_with_what_it_holds():
    history = [user("Fix it."), call("a", arguments={"content": 'x = "1"\ny = 2'}), result("a", "Written.")]
    edit = call("b", arguments={"oldText": '"1"\ny'})
    needs = Needs()
    needs.check(history, history, edit)
    needs.check(history, [system("They said: Fix it."), user("Go on.")], edit)
    needs.check(history, history, call("c", arguments={"oldText": "never seen"}))
    assert (str(needs.tasks), str(needs.edits)) == ("2 of 3", "1 of 2")


def test_asking_for_a_text_is_not_having_seen_it():
    edit = call("b", arguments={"oldText": "port = 80"})
    lookup = call("a", name=RECALL_TOOL, arguments={"query": "port = 80"})
    next_page = f'More matches: {RECALL_TOOL}(query="port = 80", offset=1)'
    assert missing_texts([lookup, result("a", f"host = 1\n{next_page}")], edit) == ["port = 80"]
    assert missing_texts([lookup, result("a", f"port = 80\n{next_page}")], edit) == []


def test_a_change_of_tools_empties_the_cache():
    meter, body = cost.Meter(), {"messages": [user(prose(1, 400))]}
    for name in ("read", "write"):
        meter.request(Seen("chat", {**body, "tools": [{"name": name}]}, {}, lines_of("chat", body), tokens=0))
    assert meter.bill.unchanged == 0


@pytest.mark.parametrize(("tool", "edits", "lookups"), [("never", "0 of 1", 0), ("always", "1 of 1", 1)])
def test_the_model_looks_up_what_it_lacks_and_every_round_is_billed(provider, monkeypatch, tool, edits, lookups):
    old_text = "def connect():\n    return open_socket(port=8080)"
    run = [user("Fix it."), call("file"), result("file", f"{prose(0, 600)}\n{old_text}\n{prose(1, 600)}")]
    for step in range(12):
        run += [call(f"c{step}"), result(f"c{step}", prose(step, 500))]
    run.append(call("edit", arguments={"oldText": old_text}))
    billed, prompt = [], cost.Meter.prompt
    monkeypatch.setattr(cost.Meter, "prompt", lambda meter, lines: (billed.append(lines), prompt(meter, lines)))

    provider.window = 6000
    with contenders.proxy(provider, {"context_window": 6000, "recall": {"tool": tool}}) as send:
        bill, needs = cost.measure(run, provider, send)
    assert (str(needs.edits), bill.lookups, len(billed)) == (edits, lookups, 14 + lookups)
