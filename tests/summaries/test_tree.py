import math
import random
import re

import pytest

from context_proxy.history.conversation import Span, Summary
from context_proxy.summaries.tree import ContentKeys, SummaryTree, joined, key_of, next_size
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, prose, turns, user
from tests.support.paths import path_of, reader_for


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


# A summary is used on every branch that has the same messages in its span, and on no other.


def test_a_key_depends_on_what_is_said_and_where_but_not_on_its_spelling():
    one, two, three = user("One."), assistant("Two."), user("Three.")
    keys, span = ContentKeys(), Span(1, 3)
    _, *contents = map(reader_for().read, [one, two, three])
    key = joined(key_of(1, contents[:1]), key_of(2, contents[1:]))
    assert keys.of(path_of([one, two, three]), span) == key
    assert keys.of(path_of([user("Other."), two | {"refusal": None}, three]), span) == key
    assert keys.of(path_of([one, three, two]), span) != key
    assert keys.of(path_of([one, two, user("Other.")]), span) != key
    assert joined(key, b"") == b""


def test_of_two_summaries_of_the_same_messages_the_first_stays_on_both_branches():
    paths = [path_of([user(opening), assistant("Two.")]) for opening in ("One.", "Other.")]
    key = ContentKeys().of(paths[0], Span(1, 2))
    first, second = (Summary(1, 2, path[1].id, 0, 1, f"On {path[1].id}", key) for path in paths)
    assert [SummaryTree([first, second]).get(path, Span(1, 2)) for path in paths] == [first, first]


class Lineage:
    """A summariser whose every summary is a bare number, which stands for all the tags that went into it."""

    def __init__(self):
        self.sources = {}

    def __call__(self, seen):
        name = f"digest{random.getrandbits(32)}"
        self.sources[name] = self.tags(seen.text)
        return Say(f"It is all in {name}, which goes on for some more words so as to take up room.")

    def tags(self, text):
        inherited = (self.sources[name] for name in re.findall(r"digest\d+", text))
        return set(re.findall(r"#[a-z]\d+-", text)).union(*inherited)


@pytest.mark.parametrize(("seed", "protocol"), list(enumerate(["chat", "messages", "responses"])))
def test_under_random_rewrites_a_prompt_draws_on_all_of_its_history_and_on_nothing_else(
    start, provider, seed, protocol
):
    provider.summarise = lineage = Lineage()
    rig, chance, histories, summaries = start(), random.Random(seed), [turns(25)], []
    for number in range(100, 140):
        history = list(chance.choice([histories[-1], histories[-1], chance.choice(histories)]))
        for edit in range(chance.randrange(3)):
            at = chance.choice([0, 2, chance.randrange(len(history))])
            history[at] = history[at] | {"content": f"#v{number}{edit}- {prose(number)}"}
        if chance.random() < 0.1:
            at = 2 * chance.randrange(1, 10)
            del history[at : at + 2]
        if chance.random() < 0.1:
            rig.restart()
        history.append(user(f"#u{number}- {prose(number)}"))
        rig.client(protocol=protocol, history="full").send(history)
        sent = [seen for seen in provider.seen if not seen.is_summary][-1].text
        assert lineage.tags(sent) == lineage.tags(str(history))
        summaries.append(re.findall(r"digest\d+", sent))
        histories.append([*history, assistant("Understood.")])
        rig.settle()

    rig.restart()
    for number, used in enumerate(summaries, 1):
        shown = rig.http.get(f"/context/conversations/talk/requests/{number}").json()["summary_message"]
        assert shown.startswith(MARKER)
        assert re.findall(r"digest\d+", shown) == used


@pytest.mark.parametrize("at", [0, 2])
def test_a_message_that_changes_at_each_turn_costs_one_small_call(start, provider, at):
    provider.summarise = Lineage()
    rig, history = start(), turns(30)
    for number in range(100, 160):
        if number == 104:
            provider.seen.clear()
        if number % 20 == 0:
            rig.restart()
        history[at] = user(f"#v{number}- {prose(number)}")
        history.append(user(f"#u{number}- {prose(number, 150)}"))
        rig.client().send(history)
        history.append(assistant("Understood."))
        rig.settle()

    calls = [(seen.text, provider.summarise.tags(seen.text)) for seen in provider.summaries]
    assert [tags for _, tags in calls if "#v" in str(tags)] == [{f"#v{number}-"} for number in range(104, 160)]
    read = [tag for text, _ in calls for tag in re.findall(r"#[ua]\d+-", text)]
    assert len(read) == len(set(read)) > 40
    assert any("digest" in text for text, _ in calls)  # the others were merged


def test_after_one_edit_of_a_long_history_only_its_own_leaf_is_read_again(start, provider):
    rig, history = start(), [*turns(300), user("Next.")]
    provider.summarise = Lineage()
    rig.client().send(history)
    rig.restart()
    provider.seen.clear()
    history[200] = user("#v1- Something else.")
    rig.client().send(history)
    read = [tag for seen in provider.summaries for tag in re.findall(r"#[uav]\d+-", seen.text)]
    assert "#v1-" in read
    assert len(read) < 40
