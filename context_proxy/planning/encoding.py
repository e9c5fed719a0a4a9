"""The stored form of a checkpoint. It is part of the store's format, so every form that was ever written is read.

One is written for each request, so it is kept small: deflated JSON, with empty fields left out. Layout version 1 is an
array of ten fields. Later versions are objects that name their version.
"""

import zlib
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter

from context_proxy.history.addresses import QuotedUpTo
from context_proxy.history.records import Span
from context_proxy.planning.checkpoint import (
    Checkpoint,
    Clue,
    DateLine,
    Form,
    Passage,
    Pin,
    Reason,
    Recalled,
    Remembered,
    Replay,
    Shortened,
)
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_WINDOW_BITS = -10  # a raw stream with a small window: zlib's default would allocate 256 kB for a hundred bytes
_VERSION_1_FIELDS = (
    *("length", "original", "cut", "pinned", "shortened"),
    *("carried", "spans", "summary_limit", "recalled", "scale"),
)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    fields = {
        "version": checkpoint.version,
        "length": checkpoint.length,
        "original": checkpoint.original_tokens,
        "cut": checkpoint.cut or None,
        "start": checkpoint.start or None,
        "pins": [[index, int(p.reason), int(p.form), p.tokens, *p.parts] for index, p in checkpoint.pins.items()],
        "standing": list(checkpoint.standing),
        "searched": checkpoint.knows_standing or None,
        "pruned": _steps(list(checkpoint.pruned)),
        "placeholders": list(checkpoint.pruned.values()),
        "placement": None if checkpoint.placement == "system" else checkpoint.placement,
        "trail_limit": checkpoint.trail_limit or None,
        "json": checkpoint.asks_for_json or None,
        "shortened": [[index, short.keep, short.tokens] for index, short in checkpoint.shortened.items()],
        "media": [[index, *places] for index, places in checkpoint.media_left_out.items()],
        "carried": list(checkpoint.carried),
        "spans": [list(span) for span in checkpoint.spans],
        "digest": checkpoint.is_digest or None,
        "summary_limit": checkpoint.summary_limit or None,
        "recalled": [[index, *_pack_recalled(found)] for index, found in checkpoint.recalled.items()],
        "tool": checkpoint.offers_tool or None,
        "replays": [
            [index, replay.request, replay.length, replay.tokens, replay.messages, replay.is_rebound, *replay.orphans]
            for index, replay in checkpoint.replays.items()
        ],
        "orphans": _steps(sorted(checkpoint.orphans)),
        "stale": [list(span) for span in checkpoint.stale_thinking],
        "opening": checkpoint.opening or None,
        "scale": checkpoint.scale,
    }
    present = {name: value for name, value in fields.items() if value not in (None, [])}
    compressor = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=2)
    return compressor.compress(jsonio.dumps(present)) + compressor.flush()


def decode_checkpoint(data: bytes) -> Checkpoint:
    fields = jsonio.loads(zlib.decompress(data, wbits=_WINDOW_BITS))
    if isinstance(fields, list):
        fields = dict(zip(_VERSION_1_FIELDS, fields, strict=True), version=1)
        if fields["pinned"] is not None:
            fields["pins"] = [[fields["pinned"], Reason.TASK, Form.WORDS, 0]]
    return Checkpoint(
        version=fields["version"],
        length=fields["length"],
        original_tokens=fields["original"],
        cut=fields.get("cut", 0),
        start=fields.get("start", 0),
        pins={
            index: Pin(Reason(reason), Form(form), tuple(parts), tokens)
            for index, reason, form, tokens, *parts in fields.get("pins", ())
        },
        standing=tuple(fields.get("standing", ())),
        knows_standing=fields.get("searched", False),
        pruned=dict(zip(accumulate(fields.get("pruned", ())), map(tuple, fields.get("placeholders", ())), strict=True)),
        placement=fields.get("placement", "system"),
        trail_limit=fields.get("trail_limit", 0),
        asks_for_json=fields.get("json", False),
        shortened={index: Shortened(keep, tokens) for index, keep, tokens in fields.get("shortened", ())},
        media_left_out={index: tuple(places) for index, *places in fields.get("media", ())},
        carried=tuple(fields.get("carried", ())),
        spans=tuple(Span(start, end) for start, end in fields.get("spans", ())),
        is_digest=fields.get("digest", False),
        summary_limit=fields.get("summary_limit", 0),
        recalled={index: _unpack_recalled(*packed) for index, *packed in fields.get("recalled", ())},
        offers_tool=fields.get("tool", False),
        replays={
            index: Replay(request, length, tokens, messages, is_rebound, tuple(orphans))
            for index, request, length, tokens, messages, is_rebound, *orphans in fields.get("replays", ())
        },
        orphans=frozenset(accumulate(fields.get("orphans", ()))),
        stale_thinking=tuple(Span(start, end) for start, end in fields.get("stale", ())),
        opening=fields.get("opening", ""),
        scale=fields.get("scale"),
    )


def _steps(indexes: Sequence[int]) -> list[int]:
    """Each index as its distance from the one before, which deflates well."""
    return [after - before for before, after in pairwise([0, *indexes])]


def _pack_recalled(recalled: Recalled) -> list[object]:
    """Dates, clues and passages of other conversations are in a last field, which most have no need of."""
    extras: Object = {}
    if recalled.dates:
        steps = _steps([line.message for line in recalled.dates])
        extras["dates"] = [recalled.today, steps, [line.days_ago for line in recalled.dates]]
    for source, group in groupby(recalled.clues, attrgetter("source")):
        clues = list(group)
        packed = [source, _steps([clue.message for clue in clues]), [clue.key for clue in clues]]
        extras.setdefault("clues", []).append(packed)
    if recalled.remembered:
        quoted, sources = recalled.remembered
        extras["remembered"] = [_pack_recalled(quoted), [[source.address, source.id.hex()] for source in sources]]
    return [recalled.tokens, *_pack(recalled.passages), *([extras] if extras else [])]


def _unpack_recalled(tokens: int, steps: list[int], offsets: list[list[int]], extras: Object | None = None) -> Recalled:
    extras = extras or {}
    today, date_steps, days_ago = extras.get("dates", (0, (), ()))
    clues = tuple(
        Clue(message, source, key)
        for source, clue_steps, keys in extras.get("clues", ())
        for message, key in zip(accumulate(clue_steps), keys, strict=True)
    )
    dates = tuple(map(DateLine, accumulate(date_steps), days_ago))
    remembered = None
    if "remembered" in extras:
        quoted, sources = extras["remembered"]
        ends = tuple(QuotedUpTo(address, bytes.fromhex(message_id)) for address, message_id in sources)
        remembered = Remembered(_unpack_recalled(*quoted), ends)
    return Recalled(_unpack(steps, offsets), tokens, clues, dates, today, remembered)


def _pack(passages: Sequence[Passage]) -> tuple[list[int], list[list[int]]]:
    """The messages' indexes, and offsets only for the passages that have any."""
    steps = _steps([passage.message for passage in passages])
    offsets = [[place, passage.start, passage.end] for place, passage in enumerate(passages) if not passage.is_whole]
    return steps, offsets


def _unpack(steps: list[int], offsets: list[list[int]]) -> tuple[Passage, ...]:
    passages = list(map(Passage, accumulate(steps)))
    for place, start, end in offsets:
        passages[place] = Passage(passages[place].message, start, end)
    return tuple(passages)
