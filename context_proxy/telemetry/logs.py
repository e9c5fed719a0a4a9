"""One line for each request, degraded mode and audited action, as text or JSON. None holds message text or a key."""

import getpass
import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, Protocol

from context_proxy.errors import StoreError

logger = logging.getLogger("context_proxy")
_LONGEST_NAME = 256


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
    """What the proxy reports to its logs and metrics."""

    def request(self, trace: RequestTrace) -> None: ...

    def summarised(self, route: str, input_tokens: int, output_tokens: int, dollars: float) -> None: ...

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None: ...


class store_optional:
    """Around work that can go on without the store: a StoreError ends the block, and is reported with what follows."""

    def __init__(self, observer: Observer, consequence: str) -> None:
        self._observer = observer
        self._consequence = consequence

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, StoreError):
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} {self._consequence}")
        return isinstance(error, StoreError)


class LogObserver:
    """An Observer that only logs, for a library whose host has metrics of its own. It sets up no handler."""

    def request(self, trace: RequestTrace) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        fields = {
            "request_id": trace.id,
            "protocol": trace.protocol,
            "status": trace.status,
            "error": trace.error or None,
            "model": trace.model,
            "tenant": trace.tenant,
            "conversation": trace.conversation,
            "action": trace.action,
            "original_tokens": trace.original,
            "forwarded_tokens": trace.forwarded,
            "cost_usd": trace.dollars,
            "lookups": len(trace.lookups),
            "ms": round(trace.seconds * 1000, 1),
            "added_ms": round(trace.added_seconds * 1000, 1),
        }
        words = [trace.protocol, str(trace.status)]
        if trace.error:
            words.append(trace.error)
        if trace.call:
            fields["call"] = trace.call
            words.append(trace.call)
        if trace.model:
            words.append(f"model={trace.model}")
        if trace.conversation:
            words.append(f"conversation={trace.conversation}")
        if trace.action:
            words.append(f"action={trace.action} tokens={trace.original}->{trace.forwarded}")
        if trace.lookups:
            words.append(f"lookups={len(trace.lookups)}")
        words.append(f"ms={fields['ms']} added_ms={fields['added_ms']} id={trace.id}")
        if trace.tenant:
            words.append(f"tenant={trace.tenant}")

        # `logger.info` would search the stack for its caller on every request, so the record is made here.
        record = logger.makeRecord(logger.name, logging.INFO, "", 0, " ".join(words), (), None)
        record.fields = fields
        logger.handle(record)

    def summarised(self, route: str, input_tokens: int, output_tokens: int, dollars: float) -> None:
        fields = {"route": route, "input_tokens": input_tokens, "output_tokens": output_tokens}
        logger.debug(
            "summarised on route '%s': tokens=%d->%d", route, input_tokens, output_tokens, extra={"fields": fields}
        )

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None:
        where = f" on route '{route}'" if route else ""
        fields = {"trouble": kind.value, "route": route}
        logger.warning("%s%s: %s", kind.value, where, message, extra={"fields": fields})


def audit(action: str, what: str, *, by: str, conversations: int) -> None:
    """An export, delete, erasure, import or migration."""
    fields = {"audit": action, "what": what, "by": by, "conversations": conversations}
    logger.info("audit %s: %s, by %s, conversations=%d", action, what, by, conversations, extra={"fields": fields})


def named(**names: str | None) -> str:
    """For an audit line, as in `conversation '1' user 'ann'`. Clients choose these, so they are quoted and cut."""
    return " ".join(f"{kind} {name[:_LONGEST_NAME]!r}" for kind, name in names.items() if name)


def local_user() -> str:
    """Who runs a command. A container's user may have no name."""
    try:
        return f"local user {getpass.getuser()!r}"
    except (KeyError, OSError):
        return "a local user"


# Where the lines go, and in which format


def configure(log_format: str) -> None:
    """Take over the logging of the whole process. Commands call this, and a library must not."""
    logging.basicConfig(stream=sys.stderr, level=logging.WARNING, force=True)
    set_format(log_format)
    logging.captureWarnings(True)
    # Neither format shows these, and every record would look them up.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logger.setLevel(logging.INFO)


def set_format(log_format: str) -> None:
    """The handler stays in place, so no line that another thread logs meanwhile is lost."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_FORMATTERS[log_format])


@contextmanager
def to_stderr(log_format: str = "text") -> Iterator[None]:
    """For a command that works on the store, so that its audit lines are seen."""
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(_FORMATTERS[log_format])
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        is_one_line = not (record.exc_info or record.exc_text or record.stack_info)
        text = record.getMessage() if is_one_line else super().format(record)
        return f"{_local_time(int(record.created))} {record.levelname} {text}"


@lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line: dict[str, Any] = {
            "time": f"{seconds}.{int(record.msecs):03d}Z",
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        line.update(getattr(record, "fields", {}))
        return json.dumps(line)


_FORMATTERS = {"text": _TextFormatter(), "json": _JsonFormatter()}
