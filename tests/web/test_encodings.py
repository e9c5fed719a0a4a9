import asyncio
import gzip
import json
import random
import tracemalloc
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.web.bodies import decoded, zstd
from tests.support.clients import user

CHAT = "/v1/chat/completions"
BODY = json.dumps({"model": "chat", "messages": [user("Squeezed.")]}).encode()
PACKERS = [
    ("zstd", zstd.compress),
    ("gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
]


def post(rig, encoding, content):
    return rig.http.post(CHAT, content=content, headers={"content-encoding": encoding})


def test_a_compressed_body_is_read(start, provider):
    rig = start()
    for encoding, pack in PACKERS:
        assert post(rig, encoding.upper(), pack(BODY)).status_code == 200
        assert provider.last.body["messages"] == [user("Squeezed.")]
    assert len(provider.seen) == len(PACKERS)


@settings(max_examples=40)
@given(
    st.sampled_from(PACKERS), st.lists(st.sampled_from([0, 1, 2**18, 2**18 + 1, 600_000]), max_size=3), st.integers()
)
def test_frames_in_a_row_decode_alike_wherever_they_are_split(packer, sizes, seed):
    (encoding, pack), chance = packer, random.Random(seed)
    frames = [(chance.randbytes(50) * (size // 50 + 1))[:size] for size in sizes]
    packed = b"".join(map(pack, frames))
    cuts = sorted(chance.randint(0, len(packed)) for _ in range(chance.randrange(8)))

    async def chunks():
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            yield packed[start:end]

    async def read():
        return b"".join([piece async for piece in decoded(chunks(), encoding)])

    assert asyncio.run(read()) == b"".join(frames)


@pytest.mark.parametrize(("encoding", "pack"), PACKERS[:2])
def test_a_bomb_is_refused_before_it_is_decoded(start, encoding, pack):
    rig, bomb = start({"server": {"max_body_mb": 1}}), pack(b" " * 30_000_000)
    tracemalloc.start()
    try:
        assert post(rig, encoding, bomb).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_body_that_cannot_be_decoded_is_refused(start):
    rig, large_window = start(), zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    faulty = [("zstd", large_window.compress(BODY) + large_window.flush())]
    for encoding, pack in PACKERS:
        packed = pack(BODY)
        faulty += [(encoding, one) for one in (packed[:-3], packed + b"\xff" * 9, pack(b"") * 2000 + packed)]
    for encoding, content in faulty:
        assert post(rig, encoding, content).json()["error"]["code"] == "invalid_encoding"
    for encoding in ("br", "gzip, gzip"):
        assert post(rig, encoding, gzip.compress(BODY)).status_code == 415
