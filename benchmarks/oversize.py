"""Hundreds of tools in a small window, and a document of ten windows.

The file is `{"tools": [...], "tasks": [{"task": text, "tools": [name]}]}`, with tools as Chat Completions has them.
A scripted model knows which tools its task needs, and asks for each one that its prompt lacks.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import psutil

from benchmarks import contenders
from benchmarks.needs import Tally
from testbed.process import ProxyProcess
from testbed.prompts import Object
from testbed.provider import Provider
from testbed.replies import Say
from testbed.seen import Seen

LOADER = "context_tools"
_PURPOSE_CHARACTERS = 120
_AGENT = "Do the user's task with tools. Reply with one tool call, and no explanation."
_NUMBERS = count()

Ask = Callable[..., Object]


@contextmanager
def _proxy(api_base: str, **route: object) -> Iterator[tuple[Ask, psutil.Process]]:
    routes = [{"name": "chat", "api_base": api_base, "api_key": "", **route}]
    with tempfile.TemporaryDirectory() as folder, ProxyProcess(Path(folder), {"routes": routes}) as process:

        def ask(name: str, messages: list[Object], **fields: object) -> Object:
            body = {"model": "chat", "messages": messages, **fields}
            reply = contenders.post(f"{process.url}/v1", body, {"X-Conversation-Id": name})
            return dict(reply["choices"][0]["message"])

        yield ask, psutil.Process(process.process.pid)


def _user(text: str) -> Object:
    return {"role": "user", "content": text}


def _defined(seen: Seen) -> set[str]:
    return {tool["function"]["name"] for tool in seen.body["tools"]}


def _scripted(name: str, query: str, seen: Seen) -> Say:
    call_id = f"call_{next(_NUMBERS)}"
    if name in _defined(seen):
        return Say(calls=[(call_id, name, {})])
    return Say("I give up.") if "tool_choice" in seen.body else Say(calls=[(call_id, LOADER, {"query": query})])


def _tasks(data: Object, provider: Provider, window: int) -> None:
    functions = {tool["function"]["name"]: tool["function"] for tool in data["tools"]}
    queries: dict[str, Callable[[str], str]] = {
        "name": str,
        "purpose": lambda name: (functions[name]["description"].strip() or name)[:_PURPOSE_CHARACTERS],
    }
    at_first, any_at_first = Tally(), Tally()
    for way, query_for in queries.items():
        called, provider.window, provider.seen = Tally(), window, []
        with _proxy(provider.url, context_window=window) as (ask, _):
            for number, task in enumerate(data["tasks"]):
                history, first = [_user(task["task"])], len(provider.chats)
                for name in task["tools"]:
                    provider.answer = partial(_scripted, name, query_for(name))
                    history.append(ask(f"task{number}", history, tools=data["tools"]))
                    calls = history[-1].get("tool_calls") or []
                    called.add([call["function"]["name"] for call in calls] == [name])
                    history += [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in calls]
                had = [name in _defined(provider.chats[first]) for name in task["tools"]]
                for is_there in had if way == "name" else ():
                    at_first.add(is_there)
                any_at_first.add(any(had))
        rounds, refused = len(provider.chats) - called.total, sum(seen.refused for seen in provider.chats)
        print(f"Asking by {way}: {called} tools called, after {rounds} look-ups; {refused} requests refused")
    print(f"Defined before the model asked: {at_first} tools, and one or more for {any_at_first.met // 2} tasks")


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _steady_turns(data: Object, provider: Provider) -> None:
    """The two take turns, so that a change in the machine's load falls on both."""
    provider.window, provider.answer = None, lambda _: Say("Understood.")
    seconds: tuple[list[float], list[float]] = [], []
    with (
        _proxy(provider.url, context_window=1_000_000) as whole,
        _proxy(provider.url, context_window=16_384) as on_demand,
    ):
        for number in range(6):
            for spent, (ask, process) in zip(seconds, (whole, on_demand), strict=True):
                history = [_user(data["tasks"][number]["task"])]
                history.append(ask(f"chat{number}", history, tools=data["tools"]))
                started = _cpu_seconds(process)
                for turn in range(25):
                    history.append(_user(f"Thank you. What is step {turn}?"))
                    history.append(ask(f"chat{number}", history, tools=data["tools"]))
                spent.append(_cpu_seconds(process) - started)
                provider.seen.clear()
    print(f"A steady turn takes {median(seconds[1]) / median(seconds[0]):.2f} of the CPU of one with every tool")


def _documents(data: Object, provider: Provider, window: int) -> None:
    """The text is the tools' descriptions, with one fact in its middle."""
    chance, fact = random.Random(0), "The ferry to Oban leaves at ten past nine."
    texts = [tool["function"]["description"] for tool in data["tools"]]
    provider.window, provider.summarise = window, contenders.filler
    for windows in 10, 20, 40, 80:
        paragraphs = chance.choices(texts, k=windows * window * len(texts) // provider.count("\n\n".join(texts)))
        paragraphs[len(paragraphs) // 2] = fact
        with _proxy(provider.url, context_window=window, compression={"long_message": "excerpt"}) as (ask, process):
            ask("warm", [_user("Hello.")])
            started, held = _cpu_seconds(process), process.memory_info().rss
            ask("long", [_user("\n\n".join([*paragraphs, "When does the ferry leave?"]))])
            seconds, megabytes = _cpu_seconds(process) - started, (process.memory_info().rss - held) / 2**20
        found = "found" if fact in provider.last.text else "missed"
        print(f"A document of {windows} windows: the fact is {found}, in {seconds:.2f} s of CPU and {megabytes:.0f} MB")


def _real_model(data: Object, api_base: str, window: int, sample: int, tools_tokens: int | None) -> None:
    right = Tally()
    with _proxy(api_base, context_window=window, tools={"max_tokens": tools_tokens}, timeout=3600) as (ask, _):
        for number, task in enumerate(random.Random(0).sample(data["tasks"], sample)):
            messages = [{"role": "system", "content": _AGENT}, _user(task["task"])]
            reply = ask(f"task{number}", messages, tools=data["tools"], temperature=0, max_tokens=150)
            called = [call["function"]["name"] for call in reply.get("tool_calls") or ()]
            right.add(not set(called).isdisjoint(task["tools"]))
            print(f"  {right}: it gave {called or [reply['content']]}, and the task needs {task['tools']}", flush=True)
    print(f"Its first reply calls one of the task's tools: {right}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--window", type=int, default=16_384)
    parser.add_argument("--api-base", help="ask the real model that is served there, in place of the script")
    parser.add_argument("--sample", type=int, default=20, help="tasks for a real model")
    parser.add_argument("--tools-tokens", type=int, help="its tools.max_tokens; fewer are quicker on a CPU")
    options = parser.parse_args()
    data = json.loads(options.file.read_bytes())
    if options.api_base:
        _real_model(data, options.api_base, options.window, options.sample, options.tools_tokens)
        return
    with Provider() as provider:
        _tasks(data, provider, options.window)
        _steady_turns(data, provider)
        _documents(data, provider, options.window)


if __name__ == "__main__":
    main()
