"""Logs and metrics. Nothing that passes through here holds message text or a key."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol


class DegradedMode(Enum):
    """Each degraded mode has a warning and a counter."""

    SUMMARISER = "summariser_failure"
    EMBEDDING = "embedding_failure"
    STORE = "store_failure"
    OVERFLOW = "overflow"
    QUIRK = "quirk"
    FALLBACK = "fallback"
    TRUNCATION = "silent_truncation"
    BROKEN_STREAM = "broken_stream"


@dataclass(slots=True)
class RequestTrace:
    """One request, filled in as it goes."""

    id: str
    protocol: str
    status: int = 499  # the client left
    error: str = ""
    route: str = ""  # as named in the settings, so that there are only so many
    model: str = ""
    conversation: str = ""
    action: str = ""
    compression: bool = False
    original: int = 0
    forwarded: int = 0
    cached: int = 0
    seconds: float = 0.0
    upstream_seconds: float = 0.0
    added_seconds: float = 0.0  # until the first byte of the reply, less the wait for the provider


class Observer(Protocol):
    def request(self, trace: RequestTrace) -> None: ...

    def summarised(self, route: str, input_tokens: int, output_tokens: int) -> None: ...

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None: ...
