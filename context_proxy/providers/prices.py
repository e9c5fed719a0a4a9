"""What a model charges."""

from typing import NamedTuple

CACHE_MINIMUM = 1024  # tokens; providers do not cache a shorter prefix


class Prices(NamedTuple):
    """US dollars per token. With no cache discount, reads and writes cost what input does."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    def prompt(self, tokens: float, cached: float) -> float:
        """The cost of a prompt of `tokens`, of which `cached` are read from the provider's cache."""
        cached = min(cached, tokens)
        # The rest is written to the cache, unless the prompt is too short to be cached at all.
        uncached_price = self.cache_write if tokens >= CACHE_MINIMUM else self.input
        return cached * self.cache_read + (tokens - cached) * uncached_price
