import asyncio

from hypothesis import given
from hypothesis import strategies as st

from context_proxy.concurrency.in_flight import ByteBudget, Claim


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


SIZES = st.integers(1, 250)


@given(st.lists(st.tuples(st.sampled_from("ab"), SIZES, SIZES, st.booleans()), min_size=2, max_size=20))
def test_requests_that_grow_and_take_turns_never_wait_for_each_other(requests):
    async def grow(budget, claim, size):
        has_room = budget.try_grow(claim, size) or await budget.wait_to_grow(claim, size)
        assert budget.used <= budget.capacity
        await asyncio.sleep(0)
        return has_room

    async def serve(budget, lock, tenant, first, second, takes_lock):
        claim, lock = Claim(tenant), lock if takes_lock else asyncio.Lock()
        assert await grow(budget, claim, min(first, second))
        with budget.blocked(claim):
            await lock.acquire()
        has_room = await grow(budget, claim, max(first, second))
        lock.release()
        budget.release(claim)
        return has_room

    async def play():
        budget, lock = ByteBudget(1000), asyncio.Lock()
        served = asyncio.gather(*(serve(budget, lock, *request) for request in requests))
        for _ in range(20 * len(requests)):
            await asyncio.sleep(0)
        assert served.done()
        assert any(served.result())
        assert budget.used == 0

    asyncio.run(play())
