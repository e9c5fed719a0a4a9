import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.text import jsonio

json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(json_values)
def test_json_agrees_with_the_standard_library(value):
    spelt = json.dumps(value)
    assert json.loads(jsonio.dumps(jsonio.loads(spelt.encode()))) == json.loads(spelt)


@pytest.mark.parametrize("offset", range(7))
@pytest.mark.parametrize("start", [5000, 2**18 - 20])  # the second lies across two slices
def test_a_huge_integer_survives_anywhere_in_a_large_body(start, offset):
    assert jsonio.loads(json.dumps(["x" * (start + offset), -(2**63) - 1]).encode())[1] == -(2**63) - 1


texts = st.text('\\",[{a\n')
documents = st.recursive(
    st.integers(0, 9) | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8
)


def values_in(value):
    if not isinstance(value, list | dict):
        return 0
    children = list(value.values()) if isinstance(value, dict) else value
    return max(len(children), 1) + sum(map(values_in, children))


@given(documents, st.integers(1, 9))
def test_the_count_ignores_strings_wherever_the_slices_end(document, slice_bytes):
    with patch.object(jsonio, "_COUNT_SLICE_BYTES", slice_bytes):
        assert jsonio.count_values(json.dumps(document).encode(), most=10**6) == values_in(document)
