"""context-proxy demo"""

import asyncio
import signal
import sys
import tempfile
import threading
import webbrowser
from argparse import Namespace
from pathlib import Path

from context_proxy.cli import saved, serve
from context_proxy.cli.player import Player
from context_proxy.errors import UsageError
from context_proxy.history.conversation import ConversationKey
from context_proxy.store.rows import Overview
from context_proxy.telemetry import logs
from context_proxy.web.access import ANONYMOUS

WINDOW = 1500
_KEY = ConversationKey(ANONYMOUS, "demo")
_REQUEST = """\
  curl {address}/v1/chat/completions -H 'X-Conversation-Id: demo' -H 'X-Context-History: append' \\
    -d '{{"model": "demo", "messages": [{{"role": "user", "content": "Who is allergic to what?"}}]}}'"""


def run(options: Namespace) -> None:
    try:
        listener = serve.listen("127.0.0.1", 8000 if options.port is None else options.port)
    except UsageError:
        if options.port is not None:
            raise
        listener = serve.listen("127.0.0.1", 0)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="context-proxy-demo-") as folder:
        logs.configure("text")
        overview = asyncio.run(_fill(_player(folder)))
        inspector = f"{address}/ui/#/c/{_KEY.name}"
        print(f"A sample conversation of {overview.length} messages went through a window of {WINDOW:,} tokens,")
        print(f"with {overview.compressions} compressions. The model is a built-in stand-in that only quotes.")
        print(f"\nInspector: {inspector}\n\nAsk about something that was folded:\n{_REQUEST.format(address=address)}")
        print("\nCtrl-C stops the demo, and nothing is kept.", flush=True)
        if not options.no_browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=(inspector,), daemon=True).start()
        serve.serve(_player(folder).app, listener)


def _player(folder: str) -> Player:
    return Player(Path(folder), "demo", "gpt-4o", WINDOW)


async def _fill(player: Player) -> Overview:
    (conversation,) = saved.read(Path(__file__).with_name("demo.jsonl"))
    async with player.app.opened() as app:
        async for refusal in player.play(conversation, _KEY):
            if refusal:
                raise refusal
        return await app.archive.find(*_KEY)
