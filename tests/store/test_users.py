from types import SimpleNamespace

import pytest

from context_proxy.store import users
from context_proxy.store.users import User, Writer

ARRIVED = 100.0
QUICK = (0.0001, 0.0001)


@pytest.mark.parametrize("delays", [QUICK, (0.5, 0.0001), (0.0001, 0.5)], ids=["quick", "slow query", "slow answer"])
@pytest.mark.parametrize(("erased", "expected"), [(ARRIVED + 0.01, True), (ARRIVED - 0.01, False)])
def test_a_slow_store_does_not_change_whether_an_erasure_came_after_a_request(monkeypatch, delays, erased, expected):
    now = ARRIVED + 1
    monkeypatch.setattr(users, "time", SimpleNamespace(monotonic=lambda: now))
    script = users._is_erased("tenant", Writer(User("ann"), ARRIVED))
    next(script)
    with pytest.raises(StopIteration) as stop:
        for there, back in (delays, QUICK):
            age = now + there - erased
            now += there + back
            script.send([(age,)])
    assert stop.value.value is expected
