"""How the provider and the two relays listen. Each is run as `python -m MODULE PORT [PROVIDER_URL]`."""

import sys

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

CHAT_PATH = "/v1/chat/completions"
HEALTH_PATH = "/healthz"


async def _healthy(_: web.Request) -> web.Response:
    return web.Response()


def listen(chat: Handler, *others: web.RouteDef) -> None:
    app = web.Application(client_max_size=64 * 2**20)
    app.add_routes([web.post(CHAT_PATH, chat), web.get(HEALTH_PATH, _healthy), *others])
    port, loop = int(sys.argv[1]), uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, access_log=None, shutdown_timeout=1, loop=loop)
