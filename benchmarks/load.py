"""Sends one proxy more than it has room for, under a cap of 3 GB, and asks for /healthz meanwhile.

Each case gets a new process on the default settings, two tenants, and a provider that takes a second. It needs Linux.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import re
import resource
import secrets
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from benchmarks.overhead.meters import hardware
from testbed.process import ProxyProcess

MEMORY_CAP = 3_000_000_000
MB = 10**6
_EXPECTED = {200, 400, 413, 503}


def _blob(size: int) -> str:
    return base64.b64encode(random.randbytes(size * 3 // 4)).decode()


def _picture(size: int, ending: str = "") -> dict[str, Any]:
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{_blob(size)}{ending}"}
    return {"role": "user", "content": [part]}


def _tool_result(size: int) -> list[dict[str, Any]]:
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "line of a log\n" * (size // 15)}
    return [{"role": "user", "content": "Read it."}, call, output]


def _body(items: object = "Go on.", **fields: object) -> bytes:
    return json.dumps({"model": "chat", "input": items, **fields}, ensure_ascii=False).encode()


async def _provide(request: web.Request) -> web.Response:
    """It draws a picture where a short request asks for one."""
    start = await request.content.read(200)
    while await request.content.readany():
        pass
    await asyncio.sleep(1)
    name = secrets.token_hex(8)
    item: dict[str, Any] = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]}
    if b"Draw." in start and (request.content_length or MB) < 200:
        item = {"type": "image_generation_call", "status": "completed", "result": _blob(8 * MB)}
    output = [item | {"id": f"item_{name}"}]
    return web.json_response({"id": f"resp_{name}", "object": "response", "status": "completed", "output": output})


class Load:
    """The client's side of one case. A request's number picks its tenant."""

    def __init__(self, http: aiohttp.ClientSession, proxy: ProxyProcess, restart: Callable[[], ProxyProcess]) -> None:
        self.http, self.proxy, self._restart = http, proxy, restart

    async def restart(self) -> None:
        """So that the conversations are no longer in memory."""
        self.proxy = await asyncio.to_thread(self._restart)

    async def stored(self, number: int, body: bytes, path: str = "/v1/responses") -> Any:
        async with self.http.post(self.proxy.url + path, data=io.BytesIO(body), headers=_key(number)) as reply:
            reply.raise_for_status()
            return await reply.json()

    async def status(self, number: int, body: bytes | None, path: str = "/v1/responses", **headers: str) -> int:
        method, data = ("POST", io.BytesIO(body)) if body else ("GET", None)
        async with self.http.request(method, self.proxy.url + path, data=data, headers=_key(number) | headers) as reply:
            await asyncio.sleep(1)  # as a slow reader would
            while await reply.content.readany():
                pass
            return reply.status

    def same(self, times: int, body: bytes, **headers: str) -> list[Awaitable[int]]:
        return [self.status(number, body, "/v1/responses", **headers) for number in range(times)]


def _key(number: int) -> dict[str, str]:
    return {"authorization": f"Bearer key-{number % 2}"}


Requests = Iterable[Awaitable[int]]


async def pictures(load: Load) -> Requests:
    """12 bodies with a 60 MB picture"""
    return load.same(12, _body([_picture(60 * MB)]))


async def wide_pictures(load: Load) -> Requests:
    """8 such bodies with an emoji in that string, which makes Python use four bytes a character"""
    return load.same(8, _body([_picture(60 * MB, "🙂")]))


async def small_pictures(load: Load) -> Requests:
    """100 bodies with a 5 MB picture"""
    return load.same(100, _body([_picture(5 * MB)]))


async def tool_results(load: Load) -> Requests:
    """3 bodies with a 60 MB tool result"""
    return load.same(3, _body(_tool_result(60 * MB)))


async def values(load: Load) -> Requests:
    """8 bodies of just under 2,000,000 values"""
    return load.same(8, _body(padding=[[]] * 990_000))


async def tiny_values(load: Load) -> Requests:
    """2 bodies of 60 MB of tiny values"""
    return load.same(2, _body()[:-1] + b',"padding":[' + b"[[[[]]]]," * 6_600_000 + b"0]}")


async def bombs(load: Load) -> Requests:
    """100 bodies of 1 MB that decompress to 1 GB"""
    packer = zlib.compressobj()
    bomb = b"".join(packer.compress(b" " * MB) for _ in range(1000)) + packer.flush()
    return load.same(100, bomb, **{"content-encoding": "deflate"})


async def references(load: Load) -> Requests:
    """24 requests that name a stored 8 MB picture 7 times, and 24 that name it 400 times"""
    drawn = [(await load.stored(tenant, _body("Draw.")))["output"][0]["id"] for tenant in (0, 1)]
    named = [[{"type": "item_reference", "id": drawn[n % 2]}] * (7 if n < 24 else 400) for n in range(48)]
    return [load.status(n, _body([*items, {"role": "user", "content": "Which?"}])) for n, items in enumerate(named)]


async def follow_ups(load: Load) -> Requests:
    """48 follow-ups to a response with 40 MB of pictures"""
    first = [await load.stored(tenant, _body([_picture(8 * MB) for _ in range(5)])) for tenant in (0, 1)]
    return [load.status(n, _body(previous_response_id=first[n % 2]["id"])) for n in range(48)]


async def long_follow_ups(load: Load) -> Requests:
    """200 follow-ups to a response with 12 MB of text"""
    first = [await load.stored(tenant, _body(_tool_result(12 * MB), model="vast")) for tenant in (0, 1)]
    return [load.status(n, _body(model="vast", previous_response_id=first[n % 2]["id"])) for n in range(200)]


async def cold_follow_ups(load: Load) -> Requests:
    """Follow-ups in 8 conversations that each have a 60 MB picture with an emoji, after a restart"""
    body = _body([_picture(60 * MB, "🙂")])
    first = [await load.stored(n, body) for n in range(8)]
    await load.restart()
    return [load.status(n, _body(previous_response_id=one["id"])) for n, one in enumerate(first)]


async def exports(load: Load) -> Requests:
    """24 exports and 24 item lists of a conversation with 200 MB of pictures"""
    name = (await load.stored(0, b"{}", "/v1/conversations"))["id"]
    items = f"/v1/conversations/{name}/items"
    for _ in range(5):
        await load.stored(0, json.dumps({"items": [_picture(8 * MB) for _ in range(5)]}).encode(), items)
    return [load.status(0, None, path) for path in (f"{items}?limit=100", f"/context/conversations/{name}/export") * 24]


async def responses(load: Load) -> Requests:
    """400 reads of a stored response with an 8 MB picture"""
    drawn = [await load.stored(tenant, _body("Draw.")) for tenant in (0, 1)]
    return [load.status(n, None, f"/v1/responses/{drawn[n % 2]['id']}") for n in range(400)]


Case = Callable[[Load], Awaitable[Requests]]
CASES: list[Case] = [
    *(pictures, wide_pictures, small_pictures, tool_results, values, tiny_values, bombs),
    *(references, follow_ups, long_follow_ups, cold_follow_ups, exports, responses),
]


async def _measure(case: Case, load: Load) -> tuple[bool, str]:
    sending = asyncio.gather(*await case(load), return_exceptions=True)
    peaks = {"VmHWM": 0.0, "VmData": 0.0}

    async def sample() -> None:
        while load.proxy.process.poll() is None:
            status = Path(f"/proc/{load.proxy.process.pid}/status").read_text()
            for name, kilobytes in re.findall(r"(VmHWM|VmData):\s+(\d+)", status):
                peaks[name] = max(peaks[name], int(kilobytes) * 1024 / 1e9)
            await asyncio.sleep(0.01)

    sampling, longest_probe = asyncio.create_task(sample()), 0.0
    try:
        while not sending.done():
            await asyncio.sleep(0.1)
            asked = time.monotonic()
            async with load.http.get(f"{load.proxy.url}/healthz", raise_for_status=True):
                longest_probe = max(longest_probe, time.monotonic() - asked)
    except aiohttp.ClientError:
        await sending
        return False, f"| {case.__doc__} | No answer to /healthz. Exit status: {load.proxy.process.poll()} | | | |"
    finally:
        sampling.cancel()
    counts = Counter(one if isinstance(one, int) else type(one).__name__ for one in sending.result())
    answers = ", ".join(f"{counts[status]} × {status}" for status in sorted(counts, key=str))
    figures = f"{peaks['VmHWM']:.1f} GB | {peaks['VmData']:.1f} GB | {longest_probe:.1f} s"
    return counts.keys() <= _EXPECTED, f"| {case.__doc__} | {answers} | {figures} |"


async def run(case: Case) -> tuple[bool, str]:
    """Whether the proxy bore it, and a row of the table."""
    provider = web.ServerRunner(web.Server(_provide))  # type: ignore[arg-type]
    await provider.setup()
    await web.TCPSite(provider, "127.0.0.1", 0).start()
    upstream = {"model": "openai/m", "api_base": f"http://127.0.0.1:{provider.addresses[0][1]}/v1", "api_key": "none"}
    windows = {"chat": 128_000, "vast": 10_000_000}
    routes = [
        {"name": name, "context_window": windows[name], "protocols": ["responses"], **upstream} for name in windows
    ]
    started: list[ProxyProcess] = []
    with tempfile.TemporaryDirectory(prefix="load-") as folder:

        def restart() -> ProxyProcess:
            for earlier in started:
                earlier.kill()
            started.append(ProxyProcess(Path(folder), {"routes": routes}).__enter__())
            resource.prlimit(started[-1].process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            return started[-1]

        try:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                return await _measure(case, Load(http, await asyncio.to_thread(restart), restart))
        finally:
            for proxy in started:
                proxy.kill()
            await provider.cleanup()


def main() -> None:
    by_name = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name, metavar="CASE", help=", ".join(by_name))
    names = parser.parse_args().only
    print(
        f"{hardware()}\n\n| Sent at once | Answers | Resident | Reserved | Slowest `/healthz` |\n|---|---|---|---|---|"
    )
    has_failed = False
    for name in names:
        has_borne, row = asyncio.run(run(by_name[name]))
        has_failed |= not has_borne
        print(row, flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
