"""One text that an embedding route refuses costs only itself."""

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.history.message import MessageReader
from context_proxy.protocols import READERS
from context_proxy.recall.embeddings import PassageVectors
from tests.recall.test_search import around, by_meaning, recalled
from tests.support.clients import assistant, user

FACT = [user("Our puppy is Biscuit."), assistant("Sweet.")]


def chat(start, provider, embed, history):
    provider.embed = embed
    rig = start(routes=[{"name": "embedder"}], recall={"embedding_route": "embedder"})
    client = rig.client()
    client.messages = history
    client.say("Thanks.")
    rig.settle()
    return rig, client


def refusing(is_bad, refusal=web.HTTPBadRequest):
    def embed(texts):
        if any(map(is_bad, texts)):
            raise refusal
        return by_meaning(texts)

    return embed


def with_zeros(texts):
    return [[0, 0, 0] if "poison" in text else by_meaning([text])[0] for text in texts]


@pytest.mark.parametrize(
    "embed",
    [
        refusing(lambda text: "poison" in text),
        refusing(lambda text: "poison" in text, web.HTTPInternalServerError),
        with_zeros,
    ],
)
def test_a_refused_text_blocks_no_other_and_is_not_sent_again(start, provider, embed):
    rig, client = chat(start, provider, embed, around(user("A poison pill."), assistant("Oh."), *FACT))
    rig.restart()
    provider.embedded.clear()
    client.say("Name of my dog?")
    assert "Biscuit" in recalled(provider)
    rig.settle()
    assert "A poison pill." not in provider.embedded


def test_a_text_over_the_models_limit_is_embedded_by_its_start(start, provider):
    long = user("Our puppy is Biscuit, " + "and so on " * 40)
    embed = refusing(lambda text: "puppy" in text and len(text) > 250)
    _, client = chat(start, provider, embed, around(long, assistant("Sweet.")))
    client.say("Name of my dog?")
    assert "Biscuit" in recalled(provider)


def test_a_route_that_refuses_everything_is_down_and_no_text_is_given_up(start, provider):
    rig, client = chat(start, provider, refusing(bool), around(*FACT))
    assert provider.embedded.count("Our puppy is Biscuit.") == 1
    provider.embed = by_meaning
    rig.restart()
    client.say("Thanks again.")
    rig.settle()
    client.say("Name of my dog?")
    assert "Biscuit" in recalled(provider)


READER = MessageReader("chat", READERS["chat"], len)
paths = st.text("ab", max_size=5).map(lambda letters: READER.extended((), map(user, letters)))


@given(st.lists(st.tuples(paths, st.sets(st.integers(0, 4)))))
def test_it_knows_which_messages_lack_vectors_across_gaps_and_branches(turns):
    vectors, embedded = PassageVectors(), set()
    for path, indexes in turns:
        added = [message for message in path if message.index in indexes]
        vectors.add(added, passages=[], packed={})
        embedded.update(message.id for message in added)
        assert vectors.missing(path) == [message for message in path if message.id not in embedded]


def test_a_route_that_cannot_place_the_embedding_model_leaves_recall_lexical(start, provider, caplog):
    unplaced = {"name": "other-*", "model": None, "api_base": None}
    client = start(routes=[unplaced], recall={"embedding_route": "other-embedder"}).client()
    client.messages = around(*FACT)
    client.say("Who is Biscuit?")
    assert "Our puppy is Biscuit." in recalled(provider)
    assert "embedding_failure on route 'other-embedder': No provider is known" in caplog.text
