"""A provider's own books: what it counted and cached for each request, and what it charged."""

import json
from dataclasses import dataclass, field, replace

from testbed.caches import Cache, Rules, Use
from testbed.prompts import Line
from testbed.replies import Say
from testbed.seen import Seen

PRICES = {"input": 3.0, "output": 15.0, "cache_read": 0.3}  # dollars a million tokens
WRITE_PRICE, HOUR_WRITE_PRICE = 3.75, 6.0
_CACHE_MINIMUM, _CACHE_BLOCK, _CACHE_SECONDS = 1024, 128, 600


@dataclass
class Books:
    """By default its cache matches any start of the latest prompt. The proxy's own calls are on the same bill."""

    caches: bool = True
    rules: Rules | None = None  # of a cache that is written only at breakpoints, and charges for that
    charges_writes: bool = False  # and reports them, as Anthropic does
    system_only: bool = False  # it caches no more than the system prompt
    read_price: float = PRICES["cache_read"]
    tier: tuple[int, float] | None = None  # above so many tokens, all of a request costs so many times more
    scale: float = 1.0  # its count over the proxy's
    now: float = 0  # its clock, which only a test moves
    forwarded: int = 0  # tokens, without the summariser's
    dollars: float = 0.0
    own_dollars: float = 0.0  # the part of those for the proxy's own calls
    _cache: Cache | None = field(default=None, init=False)
    _before: tuple[Line, ...] = field(default=(), init=False)
    _used_at: float = field(default=0, init=False)

    @property
    def prices(self) -> dict[str, float]:
        write = {"cache_write": WRITE_PRICE} if self.charges_writes or self.rules else {}
        return {**PRICES, "cache_read": self.read_price, **write}

    def bill(self, seen: Seen, say: Say, output_tokens: int | None = None) -> Say:
        """The reply with its usage."""
        use = self._at_breakpoints(seen, self.rules) if self.rules else self._by_prefix(seen)
        output_tokens = len(say.text) // 4 + 1 if output_tokens is None else output_tokens
        charge = (
            (use.prompt - use.read - use.written) * PRICES["input"]
            + use.read * self.read_price
            + (use.written - use.for_an_hour) * WRITE_PRICE
            + use.for_an_hour * HOUR_WRITE_PRICE
            + output_tokens * PRICES["output"]
        ) / 1e6
        if self.tier and use.prompt > self.tier[0]:
            charge *= self.tier[1]
        self.dollars += charge
        if seen.is_chat:
            self.forwarded += use.prompt
        else:
            self.own_dollars += charge
        return replace(
            say,
            prompt_tokens=use.prompt,
            cached_tokens=use.read if self.caches else None,
            written_tokens=use.written if "cache_write" in self.prices else None,
            written_for_an_hour=use.for_an_hour,
        )

    def _at_breakpoints(self, seen: Seen, rules: Rules) -> Use:
        self._cache = self._cache or Cache(rules)
        self._cache.now = self.now
        return Use(*(round(tokens * self.scale) for tokens in self._cache.use(seen.body)))

    def _by_prefix(self, seen: Seen) -> Use:
        prompt = round(seen.tokens * self.scale)
        if not seen.is_chat:
            return Use(prompt, 0, 0)
        read = self._shared(seen) if self.caches else 0
        return Use(prompt, read, prompt - read if self.charges_writes and prompt >= _CACHE_MINIMUM else 0)

    def _shared(self, seen: Seen) -> int:
        tools = [Line("system", json.dumps(tool, separators=(",", ":"))) for tool in seen.body.get("tools") or ()]
        lines, shared = (*tools, *seen.lines), 0
        for old, new in zip(self._before if self.now - self._used_at < _CACHE_SECONDS else (), lines, strict=False):
            if old != new or (self.system_only and new.role != "system"):
                break
            shared += new.tokens
        self._before, self._used_at = lines, self.now
        shared = min(round(shared * self.scale), round(seen.tokens * self.scale))
        return shared - shared % _CACHE_BLOCK if shared >= _CACHE_MINIMUM else 0
