"""A number of bytes that requests share.

One rule keeps it fair: a request gets room only if as much again is left free, both in the whole budget and in its
tenant's share. So however many large requests are open, a smaller one still fits, and so does another tenant's.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass

_TENANT_SHARE = 0.75  # many deployments have a single tenant, which should be able to use most of the budget


@dataclass(slots=True, eq=False)
class Claim:
    """What one request holds of one budget."""

    tenant: str
    size: int = 0


class ByteBudget:
    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self.used = 0
        self._by_tenant: Counter[str] = Counter()
        self._waiting: dict[Claim, tuple[int, asyncio.Event]] = {}  # in the order of arrival

    def try_grow(self, claim: Claim, size: int) -> bool:
        """Raise the claim to `size`, if there is room."""
        free = min(self.capacity - self.used, self.capacity * _TENANT_SHARE - self._by_tenant[claim.tenant])
        if 2 * size > free + claim.size:
            return False
        self._set(claim, size)
        return True

    async def wait_to_grow(self, claim: Claim, size: int) -> None:
        """For a claim that holds nothing yet: two that each held some could wait for each other."""
        granted = asyncio.Event()
        self._waiting[claim] = size, granted
        try:
            await granted.wait()
        finally:
            del self._waiting[claim]

    def release(self, claim: Claim) -> None:
        if not claim.size:
            return
        self._set(claim, 0)
        for waiter, (size, granted) in self._waiting.items():
            if not granted.is_set() and self.try_grow(waiter, size):
                granted.set()

    def _set(self, claim: Claim, size: int) -> None:
        self.used += size - claim.size
        self._by_tenant[claim.tenant] += size - claim.size
        claim.size = size
        if not self._by_tenant[claim.tenant]:
            del self._by_tenant[claim.tenant]  # without auth, every key is a tenant
