"""What the proxy keeps in memory."""

import base64
import gc
import random
import tracemalloc
from types import SimpleNamespace

import pytest

from context_proxy.history.conversation import ConversationKey
from context_proxy.settings.schema import Server
from context_proxy.store.cache import Recent
from tests.support.clients import assistant, turns, user


def bulky(seed):
    """A quarter of a megabyte that needs no counting, does not compress, and is not media."""
    data = base64.b64encode(random.Random(seed).randbytes(3 * 2**16)).decode()
    return user([{"type": "attachment", "data": data}])


@pytest.mark.parametrize(("cache_mb", "least_mb", "most_mb"), [(1, 0, 4), (64, 8, 64)])
def test_conversations_stay_in_memory_up_to_cache_mb(start, provider, cache_mb, least_mb, most_mb):
    rig = start({"server": {"cache_mb": cache_mb}}, history="append")
    rig.client("warm-up").send([bulky(-1)])
    tracemalloc.start()
    try:
        for number in range(40):  # ten megabytes
            rig.client(f"talk-{number}").send([bulky(number)])
        rig.settle()
        provider.seen.clear()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert least_mb < held / 2**20 < most_mb
    rig.client("talk-0").send([user("What is it?")])
    assert provider.last.body["messages"] == [bulky(0), assistant("Understood."), user("What is it?")]


def test_an_oversize_conversation_evicts_no_other_and_only_the_latest_such_is_kept(start, provider):
    provider.window = None
    rig = start({"server": {"cache_mb": 1}}, history="append", context_window=100_000)

    def in_memory():
        rig.settle()
        gc.collect()
        return {key.name for key in rig.engine.cache._in_use}

    rig.client("small").send([user("Hello.")])
    for number in range(6):
        rig.client("large").send([bulky(number)])
        assert rig.metric('troubles_total{kind="oversize"') == (number > 0)  # two are more than half
    assert in_memory() == {"small", "large"}
    rig.client("larger").send([bulky(number) for number in range(7)])
    rig.client("small").send([user("Still there?")])
    assert in_memory() == {"small", "larger"}


def test_a_folded_conversation_whose_first_message_keeps_changing_takes_memory_in_step_with_its_text(start):
    rig, sizes = start(), []
    for length in range(40, 80):
        rig.client(history="full").send([user(f"Turn {length}."), *turns(length)[1:], user("Which river?")])
        rig.settle()
        sizes.append(
            rig.engine.cache.peek(ConversationKey.of_user(rig.conversations()[0]["tenant"], "talk", None)).memory_bytes
        )
    assert max(sizes[-5:]) < 2.5 * max(sizes[:5])


MB = 2**20


def filled(server, sizes):
    recent = Recent(server.cache_bytes, lambda _: None, most_large_bytes=server.large_cache_bytes)
    for key, size in sizes:
        recent.keep(key, SimpleNamespace(memory_bytes=size * MB))
    return recent


@pytest.mark.parametrize(("cache_mb", "long_ones", "total_mb"), [(None, 64, 288), (64, 0, 64), (400, 64, 356)])
def test_by_default_short_conversations_do_not_evict_long_ones(cache_mb, long_ones, total_mb):
    sizes = [*((f"long-{number}", 4) for number in range(64)), *((f"short-{number}", 1) for number in range(100))]
    held = [value.memory_bytes // MB for value in filled(Server(cache_mb=cache_mb), sizes).values()]
    assert (held.count(4), sum(held)) == (long_ones, total_mb)


def test_a_few_long_conversations_do_not_add_to_the_default_bound():
    sizes = [*((f"short-{number}", 1) for number in range(100)), *((f"long-{number}", 3) for number in range(10))]
    assert sum(value.memory_bytes for value in filled(Server(), sizes).values()) == 64 * MB


def test_a_conversation_that_grows_is_held_once_and_can_be_dropped_at_any_size():
    for end in range(1, 5):
        sizes = [1, 3, 200, 1][:end]
        recent = filled(Server(), [("talk", size) for size in sizes])
        assert [value.memory_bytes for value in recent.values()] == [sizes[-1] * MB]
        recent.drop("talk")
        assert recent.get("talk") is None
