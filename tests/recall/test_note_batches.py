from hypothesis import given
from hypothesis import strategies as st

from context_proxy.history.conversation import NotedSpan
from context_proxy.recall.note_batches import Coverage


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 8), st.booleans()), max_size=6))
def test_a_message_lacks_notes_unless_a_span_that_did_not_fail_has_it(drawn):
    spans = [
        NotedSpan(start, start + length, b"", b"", (), failed_on="model" if failed else "")
        for start, length, failed in drawn
    ]
    noted = {index for span in spans if not span.failed_on for index in range(span.start, span.end)}
    stretches = Coverage([None] * 20, spans, outdated=[]).unnoted()
    assert [index for stretch in stretches for index in stretch] == sorted(set(range(20)) - noted)
