"""A pause after a failure, which doubles while the failures go on."""

import time

FIRST_SECONDS = 1.0
LONGEST_SECONDS = 30.0
_LONGEST_RETRY_AFTER = 300.0  # a provider that asks for more is tried again after this long


class Backoff:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._until = 0.0

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def fail(self, retry_after: float = 0) -> None:
        if self.waiting:
            return  # calls that ran side by side count as one failure
        self._seconds = min(max(self._seconds * 2, FIRST_SECONDS), LONGEST_SECONDS)
        self._until = time.monotonic() + max(self._seconds, min(retry_after, _LONGEST_RETRY_AFTER))

    def succeed(self) -> None:
        self._seconds = 0.0
