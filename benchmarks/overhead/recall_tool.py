"""What offering the recall tool adds to a stream that does not call it: `recall.tool: auto` over `never`.

One proxy serves both settings, as two routes. Each has a compressed conversation, and they take their turns
alternately, so that whatever else the machine does weighs on both. Every figure is a median over turns.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from benchmarks.needs import RECALL_TOOL
from benchmarks.overhead import markdown, meters, text
from benchmarks.overhead.client import BenchmarkError
from testbed.process import ProxyProcess
from testbed.prompts import Object
from testbed.provider import Provider
from testbed.replies import Say

SETTINGS = ("never", "auto")
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
_WINDOW = 32_000
_PAST_STEPS, _RESULT_WORDS = 40, 800  # more than the window holds
_WARM_UP_TURNS = 3
_SETTLING_SECONDS = 0.02  # for the work that follows a reply's last byte
_FIRST_WORD, _LAST_WORD = "Firstword", "Lastword"
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS: dict[str, Object] = {
    "chat": {"type": "function", "function": {"name": "write", "parameters": _SCHEMA}},
    "responses": {"type": "function", "name": "write", "parameters": _SCHEMA},
    "messages": {"name": "write", "input_schema": _SCHEMA},
}


class Cost(NamedTuple):
    first_token_ms: float
    cpu_ms: float


class Case(NamedTuple):
    protocol: str
    reply: str  # "text" or "tool call"
    words: int  # one event each
    pace: float  # seconds between events


class Agent:
    """One conversation of tool steps. Each turn is a new one, and not a retry."""

    def __init__(self, proxy: ProxyProcess, provider: Provider, case: Case, setting: str) -> None:
        self._proxy, self._provider, self._case, self._setting = proxy, provider, case, setting
        self._chance = random.Random(0)
        self._history: list[Object] = [{"role": "user", "content": "Write the report."}]
        for _ in range(_PAST_STEPS):
            self._add_step(self._call("Read on."), result=text.sentence(self._chance, ".", _RESULT_WORDS))

    def turn(self) -> Cost:
        said = " ".join([_FIRST_WORD, *text.words(self._chance, self._case.words), _LAST_WORD])
        say = Say(said) if self._case.reply == "text" else self._call(said)
        say.pace = self._case.pace
        self._provider.answer = lambda _: say
        cost = self._stream()

        seen = self._provider.last
        self._provider.seen.clear()
        is_compressed = len(seen.text) < len(json.dumps(self._history)) * 0.9
        is_offered = RECALL_TOOL in json.dumps(seen.body["tools"])
        if not is_compressed or is_offered != (self._setting == "auto"):
            raise BenchmarkError(f"Under {self._setting}: compressed is {is_compressed}, offered is {is_offered}.")
        if say.calls:
            self._add_step(say, result="Written.")
        else:
            self._history += [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]
        return cost

    def _stream(self) -> Cost:
        protocol, pid = self._case.protocol, self._proxy.process.pid
        body = {"model": self._setting, "stream": True, "tools": [_TOOLS[protocol]]}
        body["input" if protocol == "responses" else "messages"] = self._history
        if protocol == "messages":
            body["max_tokens"] = 2000
        name = f"{protocol}-{self._case.reply}-{self._setting}".replace(" ", "-")
        data, connection = json.dumps(body), HTTPConnection("127.0.0.1", self._proxy.port, timeout=60)
        cpu_before, start = meters.cpu_seconds(pid), time.perf_counter()
        connection.request("POST", PATHS[protocol], data, {"x-conversation-id": name})
        response, received = connection.getresponse(), b""
        while _FIRST_WORD.encode() not in received and (piece := response.read1()):
            received += piece
        first_token = time.perf_counter() - start
        received += response.read()
        connection.close()
        if _LAST_WORD.encode() not in received:
            raise BenchmarkError(f"The proxy answered {response.status} without the reply: {received[-300:]!r}")
        time.sleep(_SETTLING_SECONDS)
        return Cost(first_token * 1000, (meters.cpu_seconds(pid) - cpu_before) * 1000)

    def _call(self, said: str) -> Say:
        return Say("", [(f"call_{len(self._history)}", "write", {"text": said})])

    def _add_step(self, say: Say, result: str) -> None:
        ((call_id, name, arguments),) = say.calls
        function = {"name": name, "arguments": json.dumps(arguments)}
        if self._case.protocol == "chat":
            call = {"id": call_id, "type": "function", "function": function}
            self._history.append({"role": "assistant", "content": None, "tool_calls": [call]})
            self._history.append({"role": "tool", "tool_call_id": call_id, "content": result})
        elif self._case.protocol == "responses":
            self._history.append({"type": "function_call", "call_id": call_id, **function})
            self._history.append({"type": "function_call_output", "call_id": call_id, "output": result})
        else:
            use = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
            self._history += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]


def compare(cases: list[Case], turns: int) -> Iterator[tuple[Case, dict[str, Cost]]]:
    with Provider() as provider, tempfile.TemporaryDirectory() as folder:
        defaults = {"api_base": provider.url, "api_key": "", "context_window": _WINDOW, "protocols": list(PATHS)}
        routes = [{"name": setting, "recall": {"tool": setting}} for setting in SETTINGS]
        with ProxyProcess(Path(folder), {"defaults": defaults, "routes": routes}) as proxy:
            for case in cases:
                agents = {setting: Agent(proxy, provider, case, setting) for setting in SETTINGS}
                costs: dict[str, list[Cost]] = {setting: [] for setting in SETTINGS}
                for turn in range(_WARM_UP_TURNS + turns):
                    for setting in SETTINGS if turn % 2 else reversed(SETTINGS):
                        costs[setting].append(agents[setting].turn())
                yield case, {setting: _median(costs[setting][_WARM_UP_TURNS:]) for setting in SETTINGS}


def _median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def _row(case: Case, costs: dict[str, Cost]) -> list[str]:
    cells = [case.protocol, case.reply]
    for never, auto in zip(costs["never"], costs["auto"], strict=True):
        cells += [f"{markdown.figure(auto)} / {markdown.figure(never)}", f"{auto / never:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--words", type=int, default=500, help="of a reply, each in an event of its own")
    parser.add_argument("--pause-ms", type=float, default=0, help="between events; with none, many share one read")
    options = parser.parse_args()
    pace = options.pause_ms / 1000
    cases = [Case(protocol, reply, options.words, pace) for protocol in PATHS for reply in ("text", "tool call")]
    header = ["Protocol", "Reply", "First token, auto / never (ms)", "Ratio", "CPU, auto / never (ms)", "Ratio"]
    print(meters.hardware(), end="\n\n")
    print(markdown.table(header, [_row(case, costs) for case, costs in compare(cases, options.turns)]))


if __name__ == "__main__":
    main()
