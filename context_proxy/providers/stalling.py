"""Ends a stream that only keeps its connection alive. The transports time each silence, and a keep-alive is none.

Parsing every event for this would double the cost of relaying it. So after an event that says something, the stream
passes unread for a moment, and the route's timeout counts from then. Only time spent waiting for the provider counts.
"""

import time
from collections.abc import AsyncIterator

from context_proxy.errors import UpstreamError
from context_proxy.immutable import replace
from context_proxy.protocols import sse
from context_proxy.providers.upstream import Target, UpstreamResponse

_UNREAD_SECONDS = 0.5


def unless_stalled(response: UpstreamResponse, target: Target) -> UpstreamResponse:
    """For a reply whose chunks, if it has any, are server-sent events."""
    return response if response.chunks is None else replace(response, chunks=_Watched(response.chunks, target))


class _Watched(AsyncIterator[bytes]):
    def __init__(self, chunks: AsyncIterator[bytes], target: Target) -> None:
        self._chunks = chunks
        self._route = target.route
        self._waited = -_UNREAD_SECONDS
        self._splitter = sse.Splitter()

    async def __anext__(self) -> bytes:
        started = time.monotonic()
        chunk = await anext(self._chunks)
        self._waited += time.monotonic() - started
        if self._waited < 0:
            return chunk
        # An event whose start passed unread has no data here, and so says nothing.
        if not all(map(sse.says_nothing, self._splitter.feed(chunk))):
            self._waited, self._splitter = -_UNREAD_SECONDS, sse.Splitter()
        elif self._waited > self._route.timeout:
            problem = f"The provider of the route '{self._route.name}' sent only keep-alives"
            limit = f"for {self._route.timeout:g} seconds. The route's timeout sets that limit."
            raise UpstreamError(504, "upstream_timeout", f"{problem} {limit}")
        return chunk
