"""A request as the mock provider received it."""

import re
from dataclasses import dataclass

from testbed.prompts import Line, Object

_REPLY_LIMITS = (
    "max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict"
)  # fmt: skip


@dataclass
class Seen:
    protocol: str
    body: Object
    headers: dict[str, str]
    lines: list[Line]
    tokens: int
    refused: bool = False
    abandoned: bool = False  # the caller left before the reply ended
    path: str = ""  # with its query
    dropped: int = 0  # messages that the provider left out, without a word, to fit its window

    @property
    def text(self) -> str:
        return "\n".join(line.text + line.arguments for line in self.lines)

    @property
    def max_tokens(self) -> int:
        nested = (self.body.get(name) or {} for name in ("generationConfig", "inferenceConfig", "options"))
        limits = (options.get(name) for options in (self.body, *nested) for name in _REPLY_LIMITS)
        return next(filter(None, limits), 0)

    @property
    def is_stream(self) -> bool:
        return "stream" in self.path.lower() or bool(self.body.get("stream", self.protocol == "ollama"))

    @property
    def is_notes(self) -> bool:
        return bool(self.lines) and self.lines[0].text.startswith("Write index notes")

    @property
    def is_query(self) -> bool:
        return bool(self.lines) and self.lines[0].text.startswith("Write search words")

    @property
    def is_summary(self) -> bool:
        if self.is_notes or self.is_query:
            return False
        return self.body.get("model") == "summariser" or (self._is_one_question and "<transcript" in self.text)

    @property
    def _is_one_question(self) -> bool:
        """ChatGPT's backend demands instructions beside it."""
        return len(self.lines) == (2 if self.body.get("instructions") else 1)

    @property
    def is_chat(self) -> bool:
        return not (self.is_summary or self.is_notes or self.is_query)

    @property
    def entries(self) -> dict[int, str]:
        """Each message of a notes prompt by its number, as `speaker: text`."""
        found = re.findall(r"^#(\d+) (.*(?:\n> .*)*)", self.lines[-1].text, re.MULTILINE)
        return {int(number): text.replace("\n> ", "\n") for number, text in found}
