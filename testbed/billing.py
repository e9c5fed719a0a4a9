"""A provider's own books: what it counted and cached for each request, and what it charged."""

import json
from dataclasses import dataclass, replace

from testbed.prompts import Line
from testbed.replies import Say
from testbed.seen import Seen

PRICES = {"input": 3.0, "output": 15.0, "cache_read": 0.3}  # dollars a million tokens
WRITE_PRICE = 3.75
_CACHE_MINIMUM, _CACHE_BLOCK = 1024, 128


@dataclass
class Books:
    caches: bool = True
    charges_writes: bool = False  # and reports them, as Anthropic does
    system_only: bool = False  # it caches no more than the system prompt
    scale: float = 1.0  # its count over the proxy's
    forwarded: int = 0  # tokens, without the summariser's
    dollars: float = 0.0
    _before: tuple[Line, ...] = ()

    @property
    def prices(self) -> dict[str, float]:
        return {**PRICES, "cache_write": WRITE_PRICE} if self.charges_writes else PRICES

    def bill(self, seen: Seen, say: Say, output_tokens: int | None = None) -> Say:
        """The reply with its usage. The cache holds the latest prompt that was not the summariser's."""
        prompt = round(seen.tokens * self.scale)
        cached = written = 0
        if seen.is_chat:
            self.forwarded += prompt
            cached = self._cached(seen) if self.caches else 0
            written = prompt - cached if self.charges_writes and prompt >= _CACHE_MINIMUM else 0
        output_tokens = len(say.text) // 4 + 1 if output_tokens is None else output_tokens
        charge = cached * PRICES["cache_read"] + written * WRITE_PRICE + (prompt - cached - written) * PRICES["input"]
        self.dollars += (charge + output_tokens * PRICES["output"]) / 1e6
        return replace(
            say,
            prompt_tokens=prompt,
            cached_tokens=cached if self.caches else None,
            written_tokens=written if self.charges_writes else None,
        )

    def _cached(self, seen: Seen) -> int:
        tools = seen.body.get("tools")
        lines = (*([Line("system", json.dumps(tools, separators=(",", ":")))] if tools else []), *seen.lines)
        shared = 0
        for old, new in zip(self._before, lines, strict=False):
            if old != new or (self.system_only and new.role != "system"):
                break
            shared += new.tokens
        self._before = lines
        shared = round(shared * self.scale)
        return shared - shared % _CACHE_BLOCK if shared >= _CACHE_MINIMUM else 0
