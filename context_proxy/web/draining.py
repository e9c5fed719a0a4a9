"""What becomes of the requests that outlast `server.drain_seconds`.

The server cancels them, and shuts the application down straight after. One that has had no reply gets a 503, which its
client can retry on another replica. A model's stream gets an error event, from the gateway.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy.errors import ProxyError, shutting_down
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.web.replies import error_response

_LAST_WORDS_SECONDS = 2  # a client that has stopped reading must not keep the process alive


def report_cut_short(observer: Observer, route: str = "") -> ProxyError:
    observer.degraded(DegradedMode.CUT_SHORT, route, "A request outlasted server.drain_seconds.")
    return shutting_down()


async def wait_for_cancelled() -> None:
    """Gives the cancelled requests time to send their errors and to let go of the store."""
    cancelled = [task for task in asyncio.all_tasks() if task.cancelling()]
    if cancelled:
        await asyncio.wait(cancelled, timeout=_LAST_WORDS_SECONDS)


class RefuseCancelled:
    """Middleware for the endpoints that do not answer for their own failures."""

    def __init__(self, app: ASGIApp, observer: Observer) -> None:
        self._app = app
        self._observer = observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def note(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, receive, note)
        except asyncio.CancelledError:
            if has_started or scope["type"] != "http":
                raise
            await error_response(scope, report_cut_short(self._observer))(scope, receive, send)
