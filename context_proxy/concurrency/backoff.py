"""A pause after a failure, which doubles while the failures go on."""

import time

FIRST_SECONDS = 1.0
LONGEST_SECONDS = 30.0
LONGEST_RETRY_AFTER = 3600.0  # a provider that asks for more is tried again after this long


class Backoff:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._until = 0.0

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def fail(self) -> None:
        if self.waiting:
            return  # calls that ran side by side count as one failure
        self._seconds = min(max(self._seconds * 2, FIRST_SECONDS), LONGEST_SECONDS)
        self.wait(self._seconds)

    def wait(self, seconds: float) -> None:
        """Pause for at least so long from now."""
        self._until = max(self._until, time.monotonic() + min(seconds, LONGEST_RETRY_AFTER))

    def succeed(self) -> None:
        self._seconds = 0.0
