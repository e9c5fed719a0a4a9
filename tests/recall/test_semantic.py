from hypothesis import given
from hypothesis import strategies as st

from context_proxy.history.message import MessageReader
from context_proxy.protocols.registry import READERS
from context_proxy.recall.embeddings import PassageVectors
from tests.support.clients import user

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
