"""Plays a saved conversation through the real service, with the stand-in giving the saved replies."""

import secrets
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from context_proxy.app import App
from context_proxy.cli.saved import Saved
from context_proxy.cli.stand_in import SUMMARISER, StandIn
from context_proxy.errors import ProxyError
from context_proxy.history.content import Role
from context_proxy.history.conversation import ConversationKey
from context_proxy.protocols.adapter import Prompt
from context_proxy.providers.upstream import Caller, Headers
from context_proxy.service.turn import Call
from context_proxy.settings.schema import Settings
from context_proxy.telemetry.observer import RequestTrace
from context_proxy.text import jsonio


class _Unheard:
    async def start(self, status: int, headers: Headers, length: int | None) -> None:
        pass

    async def write(self, data: bytes, last: bool) -> None:
        pass


class Player:
    def __init__(self, folder: Path, route: str, model: str, window: int) -> None:
        shared = {
            "model": model,
            "context_window": window,
            "transport": "direct",
            "api_base": "http://stand-in.invalid",
        }
        routes = [
            {"name": route, "summary": {"route": SUMMARISER}, "cache_breakpoints": False, **shared},
            {"name": SUMMARISER, "protocols": ["chat"], **shared},
        ]
        settings = Settings.model_validate({"store": f"sqlite:///{folder / 'store.db'}", "routes": routes})
        self._route, self._stand_in = route, StandIn(settings.routes)
        self.app = App(settings, self._stand_in)

    async def play(self, saved: Saved, key: ConversationKey) -> AsyncIterator[ProxyError | None]:
        """Makes one request for each saved reply, and yields the refusal of each one that cannot fit."""
        adapter, request = saved
        caller = Caller(key.tenant, {"x-conversation-id": key.name, "x-context-history": "append"})
        stored = 0
        for start, end in replies(saved):
            body = adapter.assemble(request, Prompt(request.system_messages, request.items[stored:start]))
            call = Call(caller, adapter, jsonio.dumps({**body, "model": self._route}), _trace(adapter.name))
            self._stand_in.scripted = request.items[start:end]
            try:
                await self.app.proxy.converse(call, _Unheard())
                stored = end
                await self.app.means.background.idle()
                yield None
            except ProxyError as error:
                if error.code != "context_length_exceeded":
                    raise
                yield error
            finally:
                self._stand_in.scripted = None


def replies(saved: Saved) -> Iterator[tuple[int, int]]:
    """The bounds of each reply. A last question with none gets an empty one."""
    contents = [saved.adapter.read(item) for item in saved.request.items]
    end = 0
    for start, content in enumerate(contents):
        if content.role is Role.ASSISTANT and start > end:
            end = start + 1
            while end < len(contents) and contents[end].continues:
                end += 1
            yield start, end
    if end < len(contents) and contents[-1].role is not Role.ASSISTANT:
        yield len(contents), len(contents)


def _trace(protocol: str) -> RequestTrace:
    return RequestTrace(f"req_{secrets.token_hex(8)}", protocol)
