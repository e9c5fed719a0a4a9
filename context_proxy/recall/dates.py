"""When each message of a branch was said. Messages carry no time, so it is that of the first request to hold one."""

from bisect import bisect_right
from collections.abc import Container, Iterable

from context_proxy.history.messages import Path
from context_proxy.store.request_times import RequestTime


class Dates:
    def __init__(self, requests: Iterable[RequestTime], path: Path, stored_ids: Container[bytes], now: float) -> None:
        self._path = path
        self._stored_ids = stored_ids
        self._now = now
        # Each request that went further along this branch than any before it: how far, and when.
        self._lengths: list[int] = []
        self._times: list[float] = []
        length_at = {message.id: message.index + 1 for message in path}
        reached = 0
        for request in requests:
            length = length_at.get(request.reply) or length_at.get(request.last_message, 0)
            if length > reached:
                reached = length
                self._lengths.append(length)
                self._times.append(request.time)

    def time_of(self, index: int) -> float | None:
        """None for a stored message that no known request held, such as an imported one."""
        place = bisect_right(self._lengths, index)
        if place < len(self._times):
            return self._times[place]
        return None if self._path[index].id in self._stored_ids else self._now
