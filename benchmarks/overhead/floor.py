"""The least that a proxy which recognises a history can do: parse the body, hash each message, relay the bytes."""

import sys
from functools import cache
from hashlib import blake2b

import aiohttp
import orjson
from aiohttp import web

from benchmarks.overhead.serving import CHAT_PATH, listen


@cache
def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        sys.argv[2], connector=aiohttp.TCPConnector(limit=0), headers={"content-type": "application/json"}
    )


async def relay(request: web.Request) -> web.StreamResponse:
    data = await request.read()
    body, chain = orjson.loads(data), b""
    for message in body["messages"]:
        chain = blake2b(chain + orjson.dumps(message), digest_size=16).digest()
    async with _session().post(CHAT_PATH, data=data) as answer:
        headers = {"content-type": answer.content_type}
        if not body.get("stream"):
            return web.Response(status=answer.status, body=await answer.read(), headers=headers)
        response = web.StreamResponse(status=answer.status, headers=headers)
        await response.prepare(request)
        async for piece in answer.content.iter_any():
            await response.write(piece)
        return response


if __name__ == "__main__":
    listen(relay)
