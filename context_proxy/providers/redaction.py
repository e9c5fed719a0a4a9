"""Removes the provider's key from its reply. Some providers quote it, in a body of any status or in a header."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from functools import partial
from urllib.parse import quote

from context_proxy.immutable import replace
from context_proxy.providers import upstream
from context_proxy.providers.upstream import Caller, Headers, Target, UpstreamResponse
from context_proxy.text import jsonio

_ERROR = b'"error"'

# What people write for a server that checks no key: a few letters, or some of these words. A reply may well hold it.
_PLACEHOLDER = re.compile(
    r"""
    .{0,7}
    | (?: (?: sk|lm|studio|llama|ollama|cpp|vllm|local|not|none|no|api|key|token|needed|required|used|unused|dummy|fake
            | empty|placeholder|your|here|anything|any|whatever|something|password|changeme|test ) [-_. ]? ){1,8}+
    """,
    re.VERBOSE | re.IGNORECASE,
)


def without_keys(response: UpstreamResponse, target: Target, caller: Caller, request: object) -> UpstreamResponse:
    """Some providers quote their key, in a body of any status, an event or a header.

    The operator's keys are removed everywhere. A caller's own key is no secret from that caller, and is removed only
    from errors, which get logged. A key that the request itself holds stays in a successful reply: an agent that has
    read it from a file may have to write it back. `request` is the JSON that was sent, or None.
    """
    own_key = caller.provider_key if target.route.forward_key else None
    if not target.secrets and not own_key:
        return response
    headers = _headers_without(response.headers, target.secrets)
    remover = _Remover(target.secrets, own_key, request if response.status < 300 else None)
    if response.chunks is not None:
        chunks = _cleaned(response.chunks, remover)
        return replace(response, headers=headers, chunks=chunks, close=partial(_close, response, chunks))
    return replace(response, headers=headers, body=remover.clean(response.body, is_error=response.status >= 300))


def spellings(keys: Iterable[str | None]) -> tuple[bytes, ...]:
    """The keys that are no placeholders, also as JSON and URLs escape them. One that may hold another comes first."""
    found = set()
    for key in keys:
        if key and not _PLACEHOLDER.fullmatch(key):
            in_json = jsonio.dumps(key)[1:-1]
            found |= {jsonio.encode_text(key), in_json, in_json.replace(b"/", b"\\/")}
            found |= {in_json.replace(b"+", b"\\u002B"), in_json.replace(b"=", b"\\u003d")}
            found.add(quote(jsonio.encode_text(key), safe="").encode())
    return tuple(sorted((key for key in found if b"\n" not in key), key=len, reverse=True))


def _headers_without(headers: Headers, keys: Sequence[bytes]) -> Headers:
    removed = upstream.KEY_REMOVED.decode()
    for key in map(jsonio.decode_text, keys):
        headers = [(name, value.replace(key, removed)) for name, value in headers]
    return headers


class _Remover:
    def __init__(self, secrets: Sequence[bytes], own_key: str | None, request: object) -> None:
        self.signs = (*secrets, _ERROR) if own_key else secrets  # data with none of these is clean
        self._secrets = secrets
        self._own_key = own_key
        self._request = request
        self._was_sent: dict[bytes, bool] = {}

    def clean(self, data: bytes, *, is_error: bool = False) -> bytes:
        keys = self._secrets
        if self._own_key and (is_error or _ERROR in data):
            keys = (*keys, *spellings([self._own_key]))
        for key in keys:
            if key in data and not self._is_in_request(key):
                data = data.replace(key, upstream.KEY_REMOVED)
        return data

    def start_of_key(self, data: bytes) -> int:
        """Where the data ends in the start of a key, or else its length."""
        earliest = len(data)
        for key in self._secrets:
            start = data.find(key[0], max(len(data) - len(key) + 1, 0), earliest)
            while start >= 0 and not key.startswith(data[start:]):
                start = data.find(key[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest

    def _is_in_request(self, key: bytes) -> bool:
        if key not in self._was_sent:
            self._was_sent[key] = key in b"".join(jsonio.pieces(self._request))
        return self._was_sent[key]


async def _cleaned(chunks: AsyncIterator[bytes], remover: _Remover) -> AsyncGenerator[bytes, None]:
    """A stream is cut anywhere, so the end of a chunk waits for the next if a key could start there.

    An event ends in a line break, which is no part of a key, so a whole event never waits.
    """
    held, signs = b"", remover.signs
    async for chunk in chunks:
        data, held = held + chunk, b""
        for sign in signs:  # this runs for every event, and most need no more than this
            if sign in data:
                data = remover.clean(data)
                break
        if data[-1:] != b"\n":
            end = remover.start_of_key(data)
            data, held = data[:end], data[end:]
        if data:
            yield data
    if held:
        yield held


async def _close(response: UpstreamResponse, cleaned: AsyncGenerator[bytes, None]) -> None:
    if response.close:
        await response.close()
    await cleaned.aclose()
