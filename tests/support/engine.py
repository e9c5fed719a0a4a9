"""A turn through the library, for items that the mock provider does not know."""

import asyncio

from context_proxy import Engine
from tests.support.rig import settings_for


def prepared(provider, folder, protocol, *exchanges, **route):
    """The turn of each body, in one conversation. A body that comes in a pair is committed with that reply."""

    async def run():
        turns = []
        async with Engine.open(settings_for(provider, f"sqlite:///{folder}/store.db", **route)) as engine:
            for exchange in exchanges:
                body, reply = exchange if isinstance(exchange, tuple) else (exchange, None)
                asked = {"model": "chat", **body}
                async with engine.turn(asked, conversation="talk", protocol=protocol, recall_tool=True) as turn:
                    turns.append(turn)
                    if reply:
                        await turn.commit(reply(turn) if callable(reply) else reply)
        return turns

    return asyncio.run(run())
