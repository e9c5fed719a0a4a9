"""The overhead benchmark runs, and does the work that it reports. Timings are never asserted."""

import json
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the benchmark reads /proc", allow_module_level=True)

from benchmarks.overhead import recall_tool, report
from benchmarks.overhead.__main__ import compare
from benchmarks.overhead.workloads import FRESH, Schedule, Workload


def test_the_floor_and_the_proxy_get_the_same_requests_and_only_the_proxy_compresses() -> None:
    workloads = Workload(FRESH, 3), Workload(600, 40), Workload(600, 2, streamed=True, named=False)
    schedule = Schedule(workloads, (Workload(FRESH, 0, lanes=4),), 0.1, Workload(200, 1, lanes=3))

    results = compare(["floor", "proxy"], schedule)

    assert list(results) == ["direct", "floor", "proxy"]
    for result in results.values():
        assert [cost.seen["chats"] for cost in result.costs.values()] == [3, 40, 2]
    floor, proxy = (results[name].costs["600"].seen for name in ("floor", "proxy"))
    assert floor == {"chats": 40}
    assert proxy["compressed"] == proxy["recalled"] == 40
    assert proxy["compressions"] >= 1
    assert proxy["summariser_calls"] >= 1
    assert "| 600 | 40 | 40 | 40 |" in report.render(results, schedule)
    assert json.loads(report.as_json(results, schedule, {}))["results"]["proxy"]["costs"]["600"]["requests"] == 40


def test_the_recall_tool_is_measured_on_compressed_streams_in_every_protocol() -> None:
    """The benchmark raises if a prompt is whole, a reply is lost, or the tool is offered under the wrong setting."""
    cases = [recall_tool.Case(name, reply, 5, 0) for name in recall_tool.PATHS for reply in ("text", "tool call")]

    results = dict(recall_tool.compare(cases, turns=1))

    assert {case: tuple(costs) for case, costs in results.items()} == dict.fromkeys(cases, ("never", "auto"))
