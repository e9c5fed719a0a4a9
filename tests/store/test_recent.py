from types import SimpleNamespace

import pytest

from context_proxy.settings.schema import Server
from context_proxy.store.cache import Recent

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
