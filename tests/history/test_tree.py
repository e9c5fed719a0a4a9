"""The tree, and what is left of a path after deletes, against reading and counting all of it again after each."""

from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.history.message import MessageReader
from context_proxy.history.tree import MessageTree, Removed, seams_among, summary_id, without
from context_proxy.immutable import replace
from context_proxy.protocols import READERS
from tests.support.clients import assistant, turns, user
from tests.support.paths import path_of

READER = MessageReader("responses", READERS["responses"], len)
STEPS = [
    [user("Go.")],
    [assistant("Gone.")],
    [{"type": "reasoning", "id": "rs", "summary": []}, assistant("So.")],
    [
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call", "call_id": "b", "name": "look", "arguments": "{}", "namespace": "files"},
        {"type": "function_call_output", "call_id": "a", "output": "One."},
        {"type": "function_call_output", "call_id": "b", "output": "Two."},
    ],
]


def path_with_seams(items, offsets):
    """`offsets` are those of the messages that quote a summary, by index."""
    path = []
    for index, item in enumerate(items):
        message = READER.new_message(path, item, READER.read(item))
        path.append(replace(message, id=summary_id(message.id, offsets[index])) if index in offsets else message)
    return path


def read_again(path, removed):
    end = removed.end
    while removed.takes_results and end < len(path) and end - path[end].depends_on < removed.end:
        end += 1
    items = [message.item() for message in (*path[: removed.start], *path[end:])]
    offsets = {}
    for start, summary in seams_among(path):
        if summary.index < removed.start or start >= end:
            index = summary.index - (end - removed.start if start >= end else 0)
            offsets[index] = summary.index - start
    return path_with_seams(items, offsets)


def facts(path):
    return [(one.id, one.parent, one.index, one.role, one.tokens, one.depends_on, one.payload) for one in path]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), min_size=4, max_size=12), st.data())
def test_deletes_in_any_order_leave_what_reading_again_would(steps, data):
    items = [user("First."), *(item for step in steps for item in step)]
    quoting = data.draw(st.integers(3, len(items) - 1))
    expected = first = path_with_seams(items, {quoting: data.draw(st.integers(0, 2))})
    removals = [Removed(0, 1, b"of another branch")]
    while len(expected) > 1 and len(removals) < 7:
        end = data.draw(st.integers(2, len(expected)))
        removals.append(Removed(max(1, end - data.draw(st.integers(1, 2))), end, expected[end - 1].id))
        removals[-1] = removals[-1]._replace(takes_results=data.draw(st.booleans()))
        expected = read_again(expected, removals[-1])
        left = without(first, removals, READER, MessageTree(READERS))
        assert facts(left) == facts(expected)


def test_many_deletes_count_few_messages_and_move_each_about_once(monkeypatch):
    path, removals = READER.extended((), turns(50, words=2)), []
    left = path
    for index in range(40):
        removals.append(Removed(index, index + 1, left[index].id))
        left = read_again(left, removals[-1])
    counted, moved, move = [], [], MessageTree.moved
    monkeypatch.setattr(MessageTree, "moved", lambda *given: moved.append(1) or move(*given))
    reader = MessageReader("responses", READERS["responses"], lambda text: counted.append(text) or len(text))
    assert facts(without(path, removals, reader, MessageTree(READERS))) == facts(left)
    assert len(counted) <= 40
    assert len(moved) < len(path)


def test_a_tree_never_sees_what_is_added_to_those_that_grow_from_it():
    question, left = path_of([user("One."), assistant("Left.")])
    _, right = path_of([user("One."), assistant("Right.")])
    first = MessageTree().with_messages([question])
    trees = [first, first.with_messages([left]), first.with_messages([right])]
    assert [(left.id in tree, right.id in tree) for tree in trees] == [(False, False), (True, False), (False, True)]
    assert trees[2].path_to(right.id, along=(question, left)) == (question, right)
