"""What the ledger and a request's explanation say of the recall tool's look-ups."""

import pytest

from testbed.provider import error
from testbed.replies import Say
from tests.recall_tool.test_rounds import RUN, SECRET, WINDOW, lookup, results, script
from tests.support.clients import PATHS, call, prose, result, user
from tests.support.sdks import SdkAgent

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


def test_a_result_that_the_provider_refused_did_not_reach_the_model(rig, provider):
    script(provider, Say("Wait.", [lookup()]), error(400, "This model does not support tools"), Say("Done."))
    SdkAgent(rig, "chat", stream=False).send(*RUN)
    found = explain(rig, 1)
    assert not results(provider.last)
    assert (found["offers_tool"], found["rounds"][0]["results_forwarded"]) == (False, False)
    assert the_log(found)["fate"] != "recalled"


def test_a_page_of_large_exchanges_is_not_decoded_on_the_event_loop(start, provider):
    """Together they are more JSON than the loop's guard lets one callback parse."""
    rig = start(context_window=WINDOW, recall={"max_tokens": 0})
    for number in range(6):
        bulky = ("x" * 1_000_000, "context_recall", {"query": "vault code"})
        script(provider, Say("", [bulky, ("c", "look", {})]))
        SdkAgent(rig, "chat", stream=False).send(*RUN, user(f"Try {number}."))
    assert [row["lookups"] for row in rig.ledger()] == [1] * 6
