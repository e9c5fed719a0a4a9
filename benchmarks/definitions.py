"""Code recall: the share of folded functions whose `def` line reaches the provider when a question names them."""

import argparse
import json
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks import contenders, results
from benchmarks.contenders import Send
from testbed.prompts import Object
from testbed.provider import Provider

QUESTIONS = {"By name": "How does {name} work?", "By name and path": "How does {name} in {path} work?"}
_MODULES = (
    *("argparse", "calendar", "configparser", "difflib", "ftplib", "gettext", "imaplib", "ipaddress"),
    *("mailbox", "optparse", "pickle", "plistlib", "pprint", "shutil", "smtplib", "tarfile"),
)
_LINES_READ = 500  # an agent's read tool returns about so much of a file


class Function(NamedTuple):
    name: str
    path: str

    def is_in(self, text: str) -> bool:
        return f"def {self.name}(" in text


def standard_library(modules: list[str]) -> dict[str, str]:
    """The start of each module, under the path that an agent would have read it from."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = {}
    for module in modules:
        lines = (folder / f"{module}.py").read_text(encoding="utf-8").splitlines(keepends=True)
        files[f"src/vendor/{module}.py"] = "".join(lines[:_LINES_READ])
    return files


def measure(files: Mapping[str, str], provider: Provider, send: Send, sample: int) -> dict[str, list[bool]]:
    """For each way of asking, whether each function of a seeded sample arrived."""
    history = _reading(files)

    def prompt_for(question: str) -> str:
        provider.seen.clear()
        send("definitions", [*history, {"role": "user", "content": question}])
        return provider.last.text

    in_view = prompt_for("Thanks.")
    folded = [function for function in _defined_once(files) if not function.is_in(in_view)]
    asked = random.Random(0).sample(folded, min(sample, len(folded)))
    return {
        way: [function.is_in(prompt_for(question.format(**function._asdict()))) for function in asked]
        for way, question in QUESTIONS.items()
    }


def _reading(files: Mapping[str, str]) -> list[Object]:
    history: list[Object] = [{"role": "user", "content": "Read the vendored modules."}]
    for number, (path, text) in enumerate(files.items()):
        function = {"name": "read_file", "arguments": json.dumps({"path": path})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        history.append({"role": "assistant", "content": None, "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return [*history, {"role": "assistant", "content": "I have read them all."}]


def _defined_once(files: Mapping[str, str]) -> list[Function]:
    """With a name like `__init__`, another function's line could pass for the one that was asked for."""
    functions = [Function(name, path) for path, text in files.items() for name in re.findall(r"def (\w+)\(", text)]
    counts = Counter(function.name for function in functions)
    return [function for function in functions if counts[function.name] == 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=list(_MODULES), help="single-file standard library modules")
    parser.add_argument("--window", type=int, default=32000)
    parser.add_argument("--sample", type=int, default=100)
    parser.add_argument("--json", type=Path, help="save the figures, for benchmarks.chart")
    options = parser.parse_args()
    files = standard_library(options.modules)
    figures = results.Figures(f"Folded functions found, {len(files)} files, window {options.window:,}")
    with Provider(options.window) as provider:
        provider.summarise = contenders.filler
        with contenders.proxy(provider, {"context_window": options.window}) as send:
            outcomes = measure(files, provider, send, options.sample)
    for way, found in outcomes.items():
        if not found:
            raise SystemExit("No function was folded. Name more modules, or give a smaller --window.")
        figures.add(way, sum(found) / len(found), f"{sum(found)} of {len(found)}")
    figures.save(options.json)


if __name__ == "__main__":
    main()
