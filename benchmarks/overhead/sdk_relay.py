"""A bare relay on the LiteLLM SDK: no store, no compression, no logging."""

import sys

import litellm
import orjson
from aiohttp import web

from benchmarks.overhead.serving import listen


async def relay(request: web.Request) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    answer = await litellm.acompletion(
        model=f"openai/{body['model']}",
        api_base=f"{sys.argv[2]}/v1",
        api_key="unused",
        max_retries=0,
        **{name: body[name] for name in ("messages", "stream", "seed", "tools", "top_p") if name in body},
    )
    if not body.get("stream"):
        return web.json_response(text=answer.model_dump_json())
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    async for chunk in answer:
        await response.write(f"data: {chunk.model_dump_json(exclude_none=True)}\n\n".encode())
    await response.write_eof(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    listen(relay)
