"""A citation names the client's own source, whatever the prompt lacked."""

import json

import pytest

from context_proxy.protocols import sse
from testbed import replies
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import assistant, prose, turns, user
from tests.support.sdks import SdkAgent


def paper(title, words=5):
    source = {"type": "text", "media_type": "text/plain", "data": f"{title} {prose(1, words)}"}
    return {"type": "document", "title": title, "source": source, "citations": {"enabled": True}}


def found(title):
    return {"type": "search_result", "title": title, "source": title, "content": [{"type": "text", "text": title}]}


def citing_all(seen):
    blocks = [block for one in seen.body["messages"] if isinstance(one["content"], list) for block in one["content"]]
    citations = [
        {"type": location, "cited_text": block["title"], f"{kind}_index": place}
        for kind, location in (("document", "char_location"), ("search_result", "search_result_location"))
        for place, block in enumerate(block for block in blocks if block["type"] == kind)
    ]
    body = replies.whole("messages", Say("So."), seen.tokens)
    if not seen.body.get("stream"):
        body["content"][0]["citations"] = citations
        return Raw(200, body)
    events = list(replies.events("messages", body))
    deltas = ({"type": "citations_delta", "citation": citation} for citation in citations)
    events[2:2] = [
        sse.encode({"type": "content_block_delta", "index": 0, "delta": delta}, "content_block_delta")
        for delta in deltas
    ]
    return Raw(200, events)


def numbers(message):
    citations = message["content"][0]["citations"]
    return {one["cited_text"]: one.get("document_index", one.get("search_result_index")) for one in citations}


@pytest.mark.parametrize("stream", [False, True])
def test_sources_that_are_folded_or_shortened_still_count(start, provider, stream):
    rig, provider.answer = start(), citing_all
    old = [user([paper("Old"), found("Lost"), found("Gone")]), assistant("Ok."), *turns(30)]
    last = [user([paper("Long", 3000), paper("New"), found("Hit")]), assistant("Ok."), user([paper("Newest")])]
    got = SdkAgent(rig, "messages", stream).send(*old, *last)
    assert numbers(got.whole) == numbers(rig.export()[-1]) == {"New": 2, "Newest": 3, "Hit": 2}


@pytest.mark.parametrize("stream", [False, True])
def test_a_source_that_the_client_has_dropped_is_not_cited(start, provider, stream):
    rig, chat = start(), [user([paper("Old")]), assistant("Ok."), *turns(1), user("Next.")]
    SdkAgent(rig, "messages", stream).send(*chat)
    provider.answer = citing_all
    got = SdkAgent(rig, "messages", stream).send(*chat[2:], assistant("Understood."), user([paper("New")]))
    assert ("Old" in json.dumps(provider.last.body), numbers(got.whole)) == (True, {"New": 0})
