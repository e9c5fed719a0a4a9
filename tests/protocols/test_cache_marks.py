import pytest

from context_proxy.protocols.cache_marks import with_cache_marks, without_cache_marks
from tests.support.clients import assistant, user

MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize(("taken", "expected"), [(0, [0, 1, 2]), (2, [1, 2]), (3, [2]), (4, [])])
def test_the_last_places_get_whatever_marks_the_tools_have_left(taken, expected):
    items = [user("One."), assistant("Two."), user("Three.")]
    marked = with_cache_marks(items, [0, 1, 2], rest_of_prompt=[{"name": "tool", **MARK}] * taken)
    assert [index for index, item in enumerate(marked) if item != items[index]] == expected


def test_a_message_that_only_quotes_the_field_is_still_marked():
    text = 'What does "cache_control": do?'
    assert with_cache_marks([user(text)], [0], rest_of_prompt=[]) == [user([{"type": "text", "text": text, **MARK}])]


def test_a_thinking_block_is_never_marked():
    items = [assistant([{"type": "redacted_thinking", "data": "x"}])]
    assert with_cache_marks(items, [0], rest_of_prompt=[]) == items


def test_a_mark_inside_a_tool_result_is_removed_too():
    text = {"type": "text", "text": "Found."}
    marked = user([{"type": "tool_result", "content": [{**text, **MARK}], **MARK}])
    assert without_cache_marks(marked) == user([{"type": "tool_result", "content": [text]}])
