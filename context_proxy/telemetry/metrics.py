"""Prometheus metrics. Every label takes its values from the settings or from a fixed list."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import DegradedMode, LogObserver, RequestTrace

MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class ReloadOutcome(Enum):
    APPLIED = "applied"
    NEEDS_RESTART = "needs_restart"  # the rest was applied
    REFUSED = "refused"


class ReloadCounts(Collector):
    """The process that reads the file does the counting and tells each worker, so these are not added up."""

    def __init__(self) -> None:
        self.counts: Mapping[ReloadOutcome, int] = {}

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("context_proxy_reloads", "Reloads of the settings.", labels=["outcome"])
        for outcome in ReloadOutcome:
            family.add_metric([outcome.value], self.counts.get(outcome, 0))
        yield family


class Telemetry(LogObserver):
    """The server's Observer: it logs each event, and counts it for /metrics."""

    def __init__(self) -> None:
        self.last_degraded: dict[tuple[DegradedMode, str], float] = {}  # by mode and route
        self._registry = CollectorRegistry()
        self._requests = self._counter("requests", "Requests to the model endpoints.", "route", "protocol", "status")
        self._tokens = self._counter("tokens", "Tokens of answered requests and of summariser calls.", "route", "kind")
        self._dollars = self._counter("cost_usd", "US dollars, where the model has prices.", "route", "kind")
        self._compressions = self._counter("compressions", "Requests at which the layout changed.", "route")
        self._degraded = self._counter("degraded_requests", "Requests whose summary was not ready.", "route")
        self._failures = self._counter("summariser_failures", "Summariser calls that failed or were rejected.", "route")
        self._lookups = self._counter("lookups", "Calls of the recall tool.", "route", "outcome")
        self._troubles = self._counter("troubles", "Degraded modes of every kind.", "route", "kind")
        added_latency = Histogram(
            "context_proxy_added_latency_seconds",
            "Time to the first byte of the reply, less the wait for the provider.",
            labelnames=["route"],
            registry=self._registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._added_latency = cache(added_latency.labels)
        self.reloads = ReloadCounts()
        self._registry.register(self.reloads)

    def expect(self, route: str) -> None:
        """Start a route's counters at zero, so that an alert sees the first increase."""
        for counter in (self._compressions, self._degraded, self._failures):
            counter(route)

    def request(self, trace: RequestTrace) -> None:
        super().request(trace)
        self._requests(trace.route, trace.protocol, str(trace.status)).inc()
        if trace.status != 200 or not trace.action:
            return
        self._added_latency(trace.route).observe(trace.added_seconds)
        self._tokens(trace.route, "original").inc(trace.original)
        self._tokens(trace.route, "forwarded").inc(trace.forwarded)
        self._tokens(trace.route, "cached").inc(trace.cached)
        if trace.dollars is not None and trace.dollars_without_proxy is not None:
            self._dollars(trace.route, "forwarded").inc(trace.dollars)
            self._dollars(trace.route, "original").inc(trace.dollars_without_proxy)
        for outcome in trace.lookups:
            self._lookups(trace.route, outcome).inc()
        if trace.compression:
            self._compressions(trace.route).inc()
        if trace.action == "degraded":
            self._degraded(trace.route).inc()

    def summarised(self, route: str, input_tokens: int, output_tokens: int, dollars: float) -> None:
        self._tokens(route, "summariser_input").inc(input_tokens)
        self._tokens(route, "summariser_output").inc(output_tokens)
        if dollars:
            self._dollars(route, "summariser").inc(dollars)

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None:
        super().degraded(kind, route, message)
        self.last_degraded[kind, route] = time.time()
        tracing.current().add_event(f"context_proxy.{kind.value}", {"context_proxy.route": route})
        self._troubles(route, kind.value).inc()
        if kind is DegradedMode.SUMMARISER:
            self._failures(route).inc()

    def exposition(self) -> bytes:
        """The body of /metrics."""
        if MULTIPROCESS_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        # Each worker keeps its counts in files in that folder, and this collector adds them up.
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        registry.register(self.reloads)
        return generate_latest(registry)

    def _counter(self, name: str, description: str, *labels: str) -> Callable[..., Counter]:
        """Gives the counter for some values of its labels. `labels` itself would check them on every request."""
        return cache(Counter(f"context_proxy_{name}", description, labels, registry=self._registry).labels)
