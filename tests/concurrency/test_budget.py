import asyncio

from context_proxy.concurrency.budget import ByteBudget, Claim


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
