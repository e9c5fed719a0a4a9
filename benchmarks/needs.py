"""What an agent needs in a prompt: its task, and the text that it is about to edit.

These are read from a saved run in the Chat Completions format, with none of the proxy's code.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from testbed.prompts import Object, lines_of

RECALL_TOOL = "context_recall"
_REPEATED_QUERY = re.compile(rf"^More matches: {RECALL_TOOL}\(.*", re.MULTILINE)
_OLD_TEXT_ARGUMENTS = ("oldText", "old_text", "oldString", "old_string", "old_str")


@dataclass
class Tally:
    met: int = 0
    total: int = 0

    def add(self, met: bool) -> None:
        self.met += met
        self.total += 1

    def __str__(self) -> str:
        return f"{self.met} of {self.total}"


class Needs:
    def __init__(self) -> None:
        self.tasks = Tally()
        self.edits = Tally()

    def check(self, history: list[Object], prompt: list[Object], reply: Object) -> None:
        """`prompt` is what reached the provider in place of `history`, and `reply` is what the model then did."""
        task = task_of(history)
        if task:
            self.tasks.add(any(task in _text(message) for message in prompt if message["role"] == "user"))
        for old_text in _old_texts(reply):
            # An edit of text that the whole history lacks too says nothing about what was left out.
            if _holds(history, old_text):
                self.edits.add(_holds(prompt, old_text))


def missing_texts(prompt: list[Object], reply: Object) -> list[str]:
    """The old texts of the reply's edits that the prompt does not hold."""
    return [text for text in _old_texts(reply) if not _holds(prompt, text)]


def task_of(history: list[Object]) -> str | None:
    """The user message that opened the current run of tool steps. Only a reply that calls no tool ends a run."""
    task, in_run = None, False
    for message in history:
        if message["role"] == "assistant":
            in_run = bool(message.get("tool_calls"))
        elif message["role"] == "user" and not in_run:
            task = _text(message)
    return task


def _old_texts(reply: Object) -> Iterator[str]:
    for name, value in _string_arguments(reply):
        if name in _OLD_TEXT_ARGUMENTS and value:
            yield value


def _holds(messages: list[Object], text: str) -> bool:
    """Calls count as well as results, since an agent often edits what it has just written.

    The query of a look-up does not count, in its call or in its result: asking for a text is not having seen it.
    """
    return any(
        text in _REPEATED_QUERY.sub("", _text(message)) or any(text in value for _, value in _string_arguments(message))
        for message in reversed(messages)
    )


def _text(message: Object) -> str:
    (line,) = lines_of("chat", {"messages": [message]})
    return line.text


def _string_arguments(message: Object) -> Iterator[tuple[str, str]]:
    for call in message.get("tool_calls") or []:
        if call["function"]["name"] == RECALL_TOOL:
            continue
        try:
            arguments = json.loads(call["function"]["arguments"])
        except ValueError:
            continue  # the model's reply was cut off
        if isinstance(arguments, dict):
            yield from ((name, value) for name, value in arguments.items() if isinstance(value, str))
