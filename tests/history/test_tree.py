from context_proxy.history.tree import MessageTree
from tests.support.clients import assistant, user
from tests.support.paths import path_of


def test_a_tree_never_sees_what_is_added_to_those_that_grow_from_it():
    question, left = path_of([user("One."), assistant("Left.")])
    _, right = path_of([user("One."), assistant("Right.")])
    first = MessageTree().with_messages([question])
    trees = [first, first.with_messages([left]), first.with_messages([right])]
    assert [(left.id in tree, right.id in tree) for tree in trees] == [(False, False), (True, False), (False, True)]
    assert trees[2].path_to(right.id, along=(question, left)) == (question, right)
