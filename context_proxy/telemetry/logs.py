"""One line for each request and each trouble, as text or JSON. A line holds no message text and no key."""

import json
import logging
import sys
import time
from typing import Any

from context_proxy.telemetry.observer import DegradedMode, RequestTrace

logger = logging.getLogger("context_proxy")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03d}Z"
        line: dict[str, Any] = {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps({**line, **getattr(record, "fields", {})})


def configure(log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logger.setLevel(logging.INFO)


def request(trace: RequestTrace) -> None:
    fields = {
        "request_id": trace.id,
        "protocol": trace.protocol,
        "status": trace.status,
        "error": trace.error or None,
        "model": trace.model,
        "conversation": trace.conversation,
        "action": trace.action,
        "original_tokens": trace.original,
        "forwarded_tokens": trace.forwarded,
        "ms": round(trace.seconds * 1000, 1),
        "added_ms": round(trace.added_seconds * 1000, 1),
    }
    words = [trace.protocol, str(trace.status), trace.error, trace.model and f"model={trace.model}"]
    words += [trace.conversation and f"conversation={trace.conversation}"]
    words += [trace.action and f"action={trace.action} tokens={trace.original}->{trace.forwarded}"]
    words += [f"ms={fields['ms']} added_ms={fields['added_ms']} id={trace.id}"]
    if logger.isEnabledFor(logging.INFO):  # `info` would search the stack for its caller
        line = " ".join(filter(None, words))
        logger.handle(logger.makeRecord(logger.name, logging.INFO, "", 0, line, (), None, extra={"fields": fields}))


def degraded(kind: DegradedMode, route: str, message: str) -> None:
    where = f" on route '{route}'" if route else ""
    logger.warning("%s%s: %s", kind.value, where, message, extra={"fields": {"trouble": kind.value, "route": route}})
