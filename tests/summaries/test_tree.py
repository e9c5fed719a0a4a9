import math

import pytest

from context_proxy.history.conversation import Span, Summary
from context_proxy.summaries.tree import SummaryTree, next_size
from tests.support.clients import user
from tests.support.paths import path_of


@pytest.mark.parametrize("leaves", [20, 300, 5000])
def test_the_summary_tree_stays_shallow_and_covers_everything(leaves):
    path, tree, spans = path_of([user("x")] * leaves), SummaryTree(), []
    size = next_size([], 400)
    for cut in range(1, leaves + 1):
        tree.add(Summary(cut - 1, cut, path[cut - 1].id, 0, size, "leaf"))
        while (cover := tree.cover(path, spans, Span(0, cut), 400)).pairs:
            for left, right in cover.pairs:
                tree.add(
                    Summary(left.start, right.end, right.last_message, max(left.depth, right.depth) + 1, size, "parent")
                )
        spans, size = [summary.span for summary in cover.summaries], next_size(cover.summaries, 400)
        assert [span.start for span in spans] + [cut] == [0] + [span.end for span in spans]
        assert sum(summary.tokens + 1 for summary in cover.summaries) <= 400
    assert max(summary.depth for summary in cover.summaries) <= 1.5 * math.log2(leaves)
