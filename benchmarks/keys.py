"""Where the retention benchmark gets index notes and query words: from a file, or from a real model.

Either way the proxy asks the mock provider, which answers from one of the writers here.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from benchmarks.datasets import Chat
from context_proxy.recall.key_prompts import query_prompt
from testbed.prompts import Object
from testbed.provider import Provider
from testbed.replies import Say
from testbed.seen import Seen

_OPENING_CHARACTERS = 200  # a prompt may hold only the start and the end of a long message
_QUERY_TOKENS = 64


class KeyWriter(Protocol):
    def notes(self, chat: Chat, seen: Seen) -> str:
        """The reply to a notes prompt on some of this chat's messages."""

    def query_words(self, chat: Chat, question: str) -> str:
        """The reply to the query prompt for one of this chat's questions."""


def script(provider: Provider, writer: KeyWriter, chat: Chat) -> None:
    """The words are fetched ahead, or a slow model would miss the proxy's deadline and the hardware would count."""
    words = {question.text.strip(): writer.query_words(chat, question.text) for question in chat.questions}

    def write_query_words(seen: Seen) -> Say:
        asked = [question for question in words if question in seen.lines[-1].text]
        return Say(words[max(asked, key=len)] if asked else "none")  # one question may be part of another

    provider.write_query_words = write_query_words
    provider.write_notes = lambda seen: Say(writer.notes(chat, seen))


class Replay:
    """Reads {chat's name: {"notes": [{"messages": [index], "note": text}], "query_words": {question: words}}}."""

    def __init__(self, path: Path) -> None:
        self._recorded: Object = json.loads(path.read_text())

    def covers(self, chat: Chat) -> bool:
        return chat.name in self._recorded

    def notes(self, chat: Chat, seen: Seen) -> str:
        """A note that cites messages of several prompts is given in each, for the messages that it holds."""
        numbers = _numbers_by_index(chat, seen.entries)
        lines = []
        for note in self._recorded[chat.name]["notes"]:
            cited = [str(numbers[index]) for index in note["messages"] if index in numbers]
            if cited:
                lines.append(f"{','.join(cited)}: {note['note']}")
        return "\n".join(lines) or "none"

    def query_words(self, chat: Chat, question: str) -> str:
        return str(self._recorded[chat.name]["query_words"].get(question, "none"))


def _numbers_by_index(chat: Chat, entries: Mapping[int, str]) -> dict[int, int]:
    """The prompt's number for each message that it holds. A text that was said twice is placed by its neighbours."""
    indexes_by_text = defaultdict(list)
    for index, message in enumerate(chat.messages):
        indexes_by_text[_opening(message["content"])].append(index)
    candidates = {number: indexes_by_text[_opening(entry.partition(": ")[2])] for number, entry in entries.items()}
    offsets = Counter(index - number for number, indexes in candidates.items() for index in indexes)
    return {
        max(indexes, key=lambda index: offsets[index - number]): number
        for number, indexes in candidates.items()
        if indexes
    }


def _opening(text: str) -> str:
    return " ".join(text.split())[:_OPENING_CHARACTERS]


class Model:
    """Any LiteLLM model. Replies are kept, so that every row has the same keys and they are paid for once."""

    def __init__(self, model: str, api_base: str | None) -> None:
        self._options: Object = {"model": model, "api_base": api_base, "temperature": 0, "drop_params": True}
        if api_base and model.startswith("openai/"):
            self._options["api_key"] = "none"  # or LiteLLM would send that server OPENAI_API_KEY
        self._replies: dict[str, str] = {}

    def notes(self, chat: Chat, seen: Seen) -> str:
        return self._ask(seen.body["messages"], max_tokens=seen.max_tokens or None)

    def query_words(self, chat: Chat, question: str) -> str:
        return self._ask(query_prompt(question, chat.messages[-1]["content"]), max_tokens=_QUERY_TOKENS)

    def _ask(self, messages: list[Object], *, max_tokens: int | None) -> str:
        os.environ.update(LITELLM_MODE="PRODUCTION", LITELLM_LOCAL_MODEL_COST_MAP="True")
        import litellm

        key = json.dumps(messages)
        if key not in self._replies:
            reply = litellm.completion(messages=messages, max_tokens=max_tokens, **self._options)
            self._replies[key] = reply.choices[0].message.content or ""
        return self._replies[key]
