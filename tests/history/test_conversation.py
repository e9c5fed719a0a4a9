from array import array

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from context_proxy.history.conversation import PathTotals
from context_proxy.history.message import Message, Role, total_tokens

LONGEST = 150
PATH = tuple(Message(b"", b"", index, Role.USER, index % 7, 0, 0, b"{}", index) for index in range(LONGEST))
places = st.integers(0, LONGEST)


@given(places, places, st.sets(places, max_size=3), places)
def test_totals_that_build_on_earlier_ones_are_those_of_a_walk(before, length, resent, start):
    changes = {"tokens": 99, "estimated_tokens": 9, "fingerprint": -1}
    path = tuple(replace(one, **changes) if one.index in resent else one for one in PATH[:length])
    earlier = PathTotals().of(PATH[:before])
    totals = earlier.of(path)
    assert totals.tokens_in(path, start) == total_tokens(path[start:])
    assert totals.metered == tuple(sorted(index for index in resent if index < length))
    assert earlier.of(PATH).metered == () == totals.of(PATH).metered
    assert earlier.identical_to(totals.fingerprints, 0) == min(before, length, *resent)
    start = min(start, before)
    assert earlier.identical_to(array("q", range(start, LONGEST)), start) == before - start
