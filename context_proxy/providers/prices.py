"""What a model charges."""

from typing import NamedTuple

from context_proxy.errors import ProxyError
from context_proxy.protocols.base import Usage
from context_proxy.settings.schema import Route, RoutePrices

CACHE_MINIMUM = 1024  # tokens; providers do not cache a shorter prefix
MILLION = 1_000_000


class Prices(NamedTuple):
    """US dollars per token. With no cache discount, reads and writes cost what input does."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    def prompt(self, tokens: float, *, cached: float = 0, written: float = 0) -> float:
        """The cost of a prompt of `tokens`, of which some are read from the provider's cache and some written to it."""
        cached = min(cached, tokens)
        written = min(written, tokens - cached)
        return cached * self.cache_read + written * self.cache_write + (tokens - cached - written) * self.input

    def call(self, input_tokens: int, output_tokens: int, usage: Usage) -> float:
        """The cost of one of the proxy's own calls. `usage` says how much of its input the cache had a part in."""
        prompt = self.prompt(input_tokens, cached=usage.cached or 0, written=usage.cache_written or 0)
        return prompt + output_tokens * self.output

    def per_million(self) -> tuple[float, ...]:
        return tuple(round(price * MILLION, 6) for price in self)


def prices_for(route: Route, table: Prices | None) -> Prices | None:
    """The route's own prices, where it has any, and otherwise the table's. A cache price keeps its ratio to input."""
    given = route.prices
    if given == RoutePrices():
        return table
    if table is None and given.input is None:
        problem = f"The route '{route.name}' needs prices.input, since LiteLLM's table has no prices for its model."
        raise ProxyError(400, "bad_route", problem)
    table = table or Prices(0, 0, 0, 0)

    def chosen(own: float | None, otherwise: float) -> float:
        return otherwise if own is None else own / MILLION

    input_price = chosen(given.input, table.input)
    read_ratio = write_ratio = 1.0
    if table.input:
        read_ratio, write_ratio = table.cache_read / table.input, table.cache_write / table.input
    return Prices(
        input=input_price,
        output=chosen(given.output, table.output),
        cache_read=chosen(given.cache_read, input_price * read_ratio),
        cache_write=chosen(given.cache_write, input_price * write_ratio),
    )
