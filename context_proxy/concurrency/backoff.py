"""A pause after a failure, which doubles while the failures go on."""

import time
from dataclasses import dataclass

FIRST_SECONDS = 1.0
LONGEST_SECONDS = 30.0


@dataclass(slots=True)
class Backoff:
    _seconds: float = 0.0
    _until: float = 0.0

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def fail(self, at_least: float = 0) -> None:
        if not self.waiting:  # calls that ran side by side fail as one
            self._seconds = min(max(self._seconds * 2, FIRST_SECONDS), LONGEST_SECONDS)
            self._until = time.monotonic() + max(self._seconds, min(at_least, 10 * LONGEST_SECONDS))

    def succeed(self) -> None:
        self._seconds = 0.0
