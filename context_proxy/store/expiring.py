"""What replicas share for a time: leases and learned limits.

The store's own clock decides when they run out, so the replicas' clocks need not agree.
"""

from context_proxy.store import turns
from context_proxy.store.driver import Access, Driver, LeaseId, Query, Script, operation


class ExpiringStore(Driver):
    @operation(Access.SINGLE, light=True)
    def take_lease(self, lease: LeaseId, seconds: float) -> Script[bool]:
        """Take or renew a lease. False while another holder has it."""
        rows = yield Query(
            """INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, $NOW + ?)
            ON CONFLICT (name) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
            WHERE cp_leases.holder = excluded.holder OR cp_leases.expires < $NOW RETURNING name""",
            (lease.name, lease.holder, seconds),
        )
        return bool(rows)

    @operation(Access.SINGLE, light=True)
    def release_lease(self, lease: LeaseId) -> Script[None]:
        yield from turns.release_lease(lease)

    @operation(Access.READ, light=True)
    def learned_limits(self, subject: str) -> Script[dict[str, int]]:
        rows = yield Query("SELECT name, value FROM cp_lessons WHERE subject = ? AND expires > $NOW", (subject,))
        return {str(name): int(value) for name, value in rows}

    @operation(Access.SINGLE, light=True)
    def learn_limit(self, subject: str, name: str, value: int, seconds: float) -> Script[None]:
        yield Query(
            """INSERT INTO cp_lessons (subject, name, value, expires) VALUES (?, ?, ?, $NOW + ?)
            ON CONFLICT (subject, name) DO UPDATE SET value = excluded.value, expires = excluded.expires""",
            (subject, name, value, seconds),
        )
