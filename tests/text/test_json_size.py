import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from context_proxy.text import jsonio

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
    with patch.object(jsonio, "_SLICE_BYTES", slice_bytes):
        assert jsonio.count_values(json.dumps(document).encode(), most=10**6) == values_in(document)
