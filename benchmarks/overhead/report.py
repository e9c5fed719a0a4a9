"""The comparison as Markdown or JSON."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict

from benchmarks.overhead.markdown import figure, table, verdict
from benchmarks.overhead.measuring import Result
from benchmarks.overhead.servers import WINDOW
from benchmarks.overhead.targets import LABELS, MEMORY, THROUGHPUT, Target, ratios
from benchmarks.overhead.workloads import CONNECTIONS, Schedule, Workload


def render(results: Mapping[str, Result], schedule: Schedule) -> str:
    direct = results["direct"].costs
    proxies = {name: result for name, result in results.items() if name != "direct"}
    unpaced = [workload for workload in schedule.workloads if not workload.pause_ms]
    streams = [workload for workload in unpaced if workload.streamed]

    def cpu(result: Result, name: str) -> str:
        return figure(result.costs[name].cpu_ms)

    def latency(result: Result, name: str) -> str:
        cost, base = result.costs[name], direct[name]
        return f"{figure(cost.p50_ms - base.p50_ms)} / {figure(cost.p99_ms - base.p99_ms)}"

    def first_token(result: Result, name: str) -> str:
        return figure(result.costs[name].first_token_ms - direct[name].first_token_ms)

    def rate(result: Result, name: str) -> str:
        return f"{figure(result.rates[name].per_second)} ({result.rates[name].slowest_seconds:.2f} s)"

    sections = {
        "CPU per request, ms": _by_workload(proxies, schedule.workloads, cpu),
        "Added latency, ms at p50 / p99": _by_workload(proxies, unpaced, latency),
        "Added time to the first token, ms at p50": _by_workload(proxies, streams, first_token),
        f"Requests a second at {CONNECTIONS} connections (and the slowest)": _by_workload(
            results, schedule.crowds, rate
        ),
        "Memory and start-up": _footprint(proxies, schedule.residents),
        **({f"The proxy's work, in a window of {WINDOW:,}": _work(results["proxy"])} if "proxy" in results else {}),
        "Targets": _targets(ratios(results)),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items())


def as_json(results: Mapping[str, Result], schedule: Schedule, setting: Mapping[str, str]) -> str:
    figures = {name: asdict(result) for name, result in results.items()}
    return json.dumps({**setting, "schedule": asdict(schedule), "results": figures}, indent=1)


def _by_workload(
    results: Mapping[str, Result], workloads: Sequence[Workload], cell: Callable[[Result, str], str]
) -> str:
    rows = [[workload.name, *(cell(result, workload.name) for result in results.values())] for workload in workloads]
    return table(["Messages", *(LABELS[name] for name in results)], rows)


def _footprint(results: Mapping[str, Result], residents: Workload) -> str:
    load = f"{residents.lanes:,} live conversations of {residents.messages} messages"
    rows = [
        ["RSS after one request, MB", *(figure(result.idle_mb) for result in results.values())],
        [f"RSS with {load}, MB", *(figure(result.loaded_mb) for result in results.values())],
        ["RSS after the whole run, MB", *(figure(result.final_mb) for result in results.values())],
        ["Launch to first reply, s", *(figure(result.start_seconds) for result in results.values())],
    ]
    return table(["", *(LABELS[name] for name in results)], rows)


def _work(result: Result) -> str:
    counts = ("chats", "compressed", "recalled", "compressions", "summariser_calls")
    rows = [[name, *(str(cost.seen.get(count, 0)) for count in counts)] for name, cost in result.costs.items()]
    return table(["Messages", "Requests", "With a summary", "With recall", "Compressions", "Summariser calls"], rows)


def _targets(measured: Iterable[tuple[Target, float | None]]) -> str:
    rows = [
        [
            target.figure.capitalize() if target.figure in (MEMORY, THROUGHPUT) else f"CPU: {target.figure}",
            f"Itself: {target.rivals_figure}" if target.rivals_figure else LABELS[target.rival],
            f"{'must' if target.required else 'aim'}: {target.most}",
            "" if ratio is None else f"{ratio:.2f}" if ratio > 0.9 else f"1/{1 / ratio:.1f}",
            "not run" if ratio is None else verdict(ratio <= target.most),
        ]
        for target, ratio in measured
    ]
    return table(["Figure", "Against", "At most", "Measured", ""], rows)
