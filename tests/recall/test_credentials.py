"""A conversation's credentials reach its own models and its export, and nothing else."""

import base64
import random

import pytest

from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, body_for, call, prose, result, turns, user

SECRET = "Zq7xK2m9Lw4T"
TOKEN = f"ghp_{SECRET * 3}"
_DATA = base64.b64encode(random.Random(0).randbytes(6000)).decode()
LINES = [_DATA[start : start + 64] for start in range(0, len(_DATA), 64)]
PRIVATE_KEY = "\n".join(["-----BEGIN PRIVATE KEY-----", *LINES, "-----END PRIVATE KEY-----"])
OTHERS = [{"name": name, "model": f"openai/{name}", "context_window": 2000} for name in ("summariser", "keys")]
KEYS = {"notes_route": "keys", "query_route": "keys", "embedding_route": "keys"}


def post(rig, messages, name="talk", protocol="chat"):
    body = {"model": "chat", **body_for(protocol, messages)}
    rig.http.post(
        PATHS[protocol], json=body, headers={"x-conversation-id": name, "x-user-id": "ann"}
    ).raise_for_status()
    rig.settle()


def leaks(texts):
    return [secret for secret in (SECRET, *(line[:12] for line in LINES)) if any(secret in text for text in texts)]


def test_no_other_route_reads_them_however_the_text_is_cut(start, provider):
    provider.embed = lambda texts: [[1.0, len(text)] for text in texts]
    rig = start(routes=OTHERS, summary={"route": "summariser"}, recall=KEYS)
    opening = [user(f"North-9 takes {PRIVATE_KEY}"), call("c"), result("c", f"South-3 takes {TOKEN}")]
    # The turn before is clipped in the middle of its token.
    history = [
        *opening,
        *turns(30),
        user("Ok."),
        assistant(f"{'x' * 300} {'y' * 52} {TOKEN} {'z' * 150} {TOKEN} {'w' * 215}"),
    ]
    post(rig, [*history, user(f"Which river takes {TOKEN}?")])
    assert TOKEN in provider.last.text
    post(rig, [*history, user(f"Which garden takes {TOKEN}?")])

    read = [[seen.text for seen in calls] for calls in (provider.summaries, provider.notes, provider.queries)]
    for texts, control in zip(
        [*read, provider.embedded], ["South-3", "North-9", "garden takes", "garden takes"], strict=True
    ):
        assert control in " ".join(texts)
        assert leaks(texts) == []
    assert TOKEN in str(rig.export())


@pytest.mark.parametrize("summary", [{}, {"route": "summariser"}], ids=["own", "fallback"])
def test_the_conversations_own_models_read_them_as_sent(start, provider, summary):
    provider.answer = lambda seen: error(500, "Down.") if seen.body["model"] == "mock" else Say("Ok.")
    rig = start(routes=[{"name": "summariser", "model": "openai/spare"}], fallbacks="summariser", summary=summary)
    post(rig, [user(f"Use {TOKEN}"), assistant("Ok."), *turns(30), user(f"And {TOKEN}")])
    assert TOKEN in provider.last.text
    assert any(TOKEN in seen.text for seen in provider.summaries)


@pytest.mark.parametrize("protocol", PATHS)
def test_another_conversation_and_the_title_have_them_masked(start, provider, protocol):
    rig = start(recall={"scope": "user", "notes_route": "chat"})
    told = f"The deploy token of the lighthouse is {TOKEN}, and its database is postgres://ann:{SECRET}@db/shop."
    post(rig, [user(told), assistant(prose(1)), *turns(3), user("Thanks.")], "first", protocol)
    post(rig, [user("Do you remember the deploy token of the lighthouse?")], "second")
    assert f"lighthouse is ghp_{'*' * 36}, and its" in provider.last.text
    assert provider.notes
    assert leaks([provider.last.text, str(rig.conversations()), *(seen.text for seen in provider.notes)]) == []
