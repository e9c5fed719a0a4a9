"""What the proxy reports to its logs and metrics. Nothing that passes through here holds message text or a key."""

import time
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol


class DegradedMode(Enum):
    """Each degraded mode has a warning and a counter."""

    SUMMARISER = "summariser_failure"
    EMBEDDING = "embedding_failure"
    NOTES = "notes_failure"
    QUERY_WORDS = "query_words_failure"
    STORE = "store_failure"
    DAMAGE = "store_damage"
    OVERFLOW = "overflow"
    QUIRK = "quirk"
    FALLBACK = "fallback"
    TRUNCATION = "silent_truncation"
    OVERSIZE = "oversize"
    CROWDED = "limit_passed"
    PIN = "pin_dropped"
    BROKEN_STREAM = "broken_stream"
    OVERLOAD = "overload"
    CUT_SHORT = "cut_short"


@dataclass(slots=True)
class RequestTrace:
    """One request, filled in as it goes."""

    id: str
    protocol: str
    status: int = 499  # nginx's status for a client that left, which stands unless a reply is sent
    error: str = ""
    route: str = ""  # as named in the settings, so that a client cannot invent metric labels
    call: str = ""  # the method and the quoted path, where `protocol` does not imply them
    model: str = ""
    tenant: str = ""
    conversation: str = ""
    action: str = ""
    compression: bool = False
    original: int = 0  # tokens of the whole history
    forwarded: int = 0  # tokens sent to the provider, in every round
    cached: int = 0  # tokens that the provider read from its cache
    dollars: float | None = None  # without the summariser; None where the model has no known price
    dollars_without_proxy: float | None = None
    lookups: list[str] = field(default_factory=list)  # the outcome of each call of the recall tool
    seconds: float = 0.0
    upstream_seconds: float = 0.0
    added_seconds: float = 0.0  # until the first byte of the reply, less the wait for the provider
    arrived: float = field(default_factory=time.monotonic)  # before the body was read


class Observer(Protocol):
    def request(self, trace: RequestTrace) -> None: ...

    def summarised(self, route: str, input_tokens: int, output_tokens: int, dollars: float) -> None: ...

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None: ...
