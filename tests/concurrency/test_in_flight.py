import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.concurrency.in_flight import ByteBudget, Claim, Lock, Room
from context_proxy.errors import ProxyError


def test_a_tenant_that_takes_all_it_can_leaves_room_for_another():
    budget = ByteBudget(1000)
    for size in (250, 100, 10, 1):
        while budget.try_grow(Claim("greedy"), size):
            pass
    assert 740 < budget.used < 750
    assert budget.try_grow(Claim("other"), 125)


def test_released_room_goes_to_the_first_that_still_waits():
    async def play():
        budget = ByteBudget(1000)
        holder, *waiters = claims = [Claim("a") for _ in range(4)]
        assert budget.try_grow(holder, 300)
        tasks = [asyncio.create_task(budget.wait_to_grow(claim, 300)) for claim in waiters]
        await asyncio.sleep(0)
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        budget.release(holder)
        await tasks[1]
        assert [claim.size for claim in claims] == [0, 0, 300, 0]

    asyncio.run(play())


async def serve(budget, lock, first, second, tenant="a", delay=0):
    """Whether a request finds room, which holds `first` bytes when it asks for the lock and `second` once it has it."""
    await steps(delay)
    with Room(budget, tenant, lambda _: ProxyError(503, "overloaded", "")) as room:
        await room.hold("body", first)
        await steps(1)
        async with lock:
            await steps(2)
            try:
                await room.hold("body", second)
            except ProxyError:
                return False
            assert budget.used <= budget.capacity
            return True


async def steps(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def outcomes(requests):
    served = asyncio.gather(*requests)
    await steps(30 * len(requests))
    assert served.done()
    return served.result()


@pytest.mark.parametrize("delay", range(5))
def test_a_request_that_comes_while_the_lock_changes_hands_is_known_to_wait(delay):
    async def play():
        budget, lock = ByteBudget(1000), Lock()
        late = [serve(budget, lock, 130, 130, delay=delay) for _ in range(2)]
        return await outcomes([serve(budget, lock, 1, 1), serve(budget, lock, 1, 250), *late])

    assert asyncio.run(play()) == [True, False, True, True]


SIZES = st.integers(0, 250)


@given(
    st.lists(st.tuples(st.booleans(), SIZES, SIZES, st.sampled_from("ab"), st.integers(0, 9)), min_size=2, max_size=20)
)
def test_requests_that_grow_and_take_turns_never_wait_for_each_other(requests):
    async def play():
        budget, lock = ByteBudget(1000), Lock()
        assert any(await outcomes([serve(budget, lock if shares else Lock(), *rest) for shares, *rest in requests]))
        assert budget.used == 0

    asyncio.run(play())
