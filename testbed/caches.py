"""Prompt caches that are written only at breakpoints, by the rules of Anthropic and of GPT from 5.6 on."""

import json
import re
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from testbed.prompts import count

Object = dict[str, Any]
_HOUR = 3600


class Rules(NamedTuple):
    mark: str  # the field of a content part that sets a breakpoint
    seconds: float  # for which an entry lasts after it was written or read
    reach: int  # how many blocks before a breakpoint a read looks
    marks_the_end: bool = False  # the provider sets one breakpoint itself
    minimum: int = 1024  # tokens


ANTHROPIC = Rules("cache_control", seconds=300, reach=20)
GPT = Rules("prompt_cache_breakpoint", seconds=1800, reach=10**9, marks_the_end=True)


class Use(NamedTuple):
    """One prompt's tokens."""

    prompt: int
    read: int
    written: int
    for_an_hour: int = 0  # of those


class _Block(NamedTuple):
    role: str
    text: str
    mark: Object | None


@dataclass
class Cache:
    """One account's. Its clock is `now`, which only a test moves. Raises AssertionError for marks that are refused."""

    rules: Rules
    now: float = 0
    uses: list[Use] = field(default_factory=list)
    _entries: dict[bytes, tuple[float, float]] = field(default_factory=dict)  # when each was last used; its lifetime

    def use(self, body: Object) -> Use:
        blocks = self._blocks(body)
        lifetimes = self._lifetimes(blocks, body)
        digest, keys, sizes = sha256(), [], [0]
        for block in blocks:
            digest.update(json.dumps([block.role, block.text]).encode())
            keys.append(digest.digest())
            sizes.append(sizes[-1] + count(block.text) + 4)
        self._entries = {key: (at, life) for key, (at, life) in self._entries.items() if self.now - at < life}

        near = (index for mark in lifetimes for index in range(max(mark - self.rules.reach, 0), mark + 1))
        hit = max((index for index in near if keys[index] in self._entries), default=-1)
        if hit >= 0:
            self._entries[keys[hit]] = self.now, self._entries[keys[hit]][1]
        end = hour_end = hit
        for mark, seconds in lifetimes.items():
            if sizes[mark + 1] >= self.rules.minimum:
                self._entries[keys[mark]], end = (self.now, seconds), max(end, mark)
                hour_end = end if seconds == _HOUR else hour_end
        read = sizes[hit + 1]
        self.uses.append(Use(sizes[-1], read, sizes[end + 1] - read, sizes[hour_end + 1] - read))
        return self.uses[-1]

    def _lifetimes(self, blocks: list[_Block], body: Object) -> dict[int, float]:
        """By the block that each breakpoint ends."""
        marks = [(index, block.mark) for index, block in enumerate(blocks) if block.mark]
        if self.rules.marks_the_end:
            assert all(blocks[index].role != "assistant" for index, _ in marks), "a breakpoint is on a reply"
            marks = [*marks[-3:], (len(blocks) - 1, {})]
        elif body.get(self.rules.mark):
            marks.append((len(blocks) - 1, body[self.rules.mark]))
        assert len(marks) <= 4, "more than four breakpoints"
        seconds = [_HOUR if mark.get("ttl") == "1h" else self.rules.seconds for _, mark in marks]
        assert seconds == sorted(seconds, reverse=True), "a short lifetime comes before a long one"
        return {index: life for (index, _), life in zip(marks, seconds, strict=True)}

    def _blocks(self, body: Object) -> list[_Block]:
        messages: list[Object] = [
            {"role": "tools", "content": body.get("tools")},
            {"role": "system", "content": body.get("system") or body.get("instructions")},
            *(body.get("messages") or body["input"]),
        ]
        blocks = []
        for message in messages:
            content = message.get("content", [message])  # a call of Responses, or its output
            parts = [{"text": content}] if isinstance(content, str) else content or []
            for part in [*parts, *message.get("tool_calls", ())]:
                text = part.get("text") or re.sub(r', "cache_control": \{[^}]*\}', "", json.dumps(part))
                blocks.append(_Block(message.get("role", ""), text, part.get(self.rules.mark)))
        return blocks
