import zlib

import pytest

from context_proxy.history.conversation import QuotedUpTo, Span
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import (
    OPENING,
    TOOLS,
    Checkpoint,
    Clue,
    DateLine,
    Form,
    Passage,
    Pin,
    Reason,
    Recalled,
    RecallTool,
    Remembered,
    Shortened,
    SummaryLayout,
    decode_checkpoint,
    encode_checkpoint,
)
from context_proxy.prompt.media_caps import MediaLeftOut
from context_proxy.prompt.thinking import BoundThinking
from context_proxy.text import jsonio

FULL = Checkpoint(
    length=12,
    original_tokens=900,
    cut=8,
    start=1,
    pins={2: Pin(Reason.TASK), 5: Pin(Reason.STATE, Form.STUBS, (0, 2), 90)},
    standing=(4,),
    knows_standing=True,
    pruned={9: ("[cleared]",), 11: ("", "[pruned]")},
    summary=SummaryLayout(
        spans=(Span(0, 4), Span(4, 8)), carried=(3,), limit=200, trail_limit=50, placement="user", asks_for_json=True
    ),
    records={
        BoundThinking: {OPENING: BoundThinking("ab12", (Span(8, 10),))},
        MediaLeftOut: {9: MediaLeftOut((0, 2))},
        RecallTool: {TOOLS: RecallTool()},
        Recalled: {
            9: Recalled((Passage(1), Passage(2, 0, 40), Passage(2, 80, 120)), tokens=77),
            11: Recalled(
                (Passage(1), Passage(4)),
                tokens=60,
                clues=(Clue(4, "meaning"), Clue(1, "notes", "3fa"), Clue(4, "notes", "b0")),
                dates=(DateLine(1, 3), DateLine(4, None)),
                today=20_581,
                remembered=Remembered(Recalled((Passage(2**31),), tokens=20), (QuotedUpTo(2**31, b"\x01\xff"),)),
            ),
        },
        Shortened: {10: Shortened(160, tokens=50)},
    },
    scale=1.25,
)
# The same, as format 2 of the store has it.
RELEASED = {
    "version": 3,
    "length": 12,
    "original": 900,
    "cut": 8,
    "start": 1,
    "standing": [4],
    "searched": True,
    "pins": [[2, 0, 0, 0], [5, 4, 1, 90, 0, 2]],
    "pruned": [9, 2],
    "placeholders": [["[cleared]"], ["", "[pruned]"]],
    "placement": "user",
    "trail_limit": 50,
    "json": True,
    "carried": [3],
    "spans": [[0, 4], [4, 8]],
    "summary_limit": 200,
    "shortened": [[10, 160, 50]],
    "media": [[9, 0, 2]],
    "tool": True,
    "stale": [[8, 10]],
    "opening": "ab12",
    "scale": 1.25,
    "recalled": [
        [9, 77, [1, 1, 0], [[1, 0, 40], [2, 80, 120]]],
        [
            *(11, 60, [1, 3], []),
            {
                "dates": [20_581, [1, 3], [3, None]],
                "clues": [["meaning", [4], [""]], ["notes", [1, 3], ["3fa", "b0"]]],
                "remembered": [[20, [2**31], []], [[2**31, "01ff"]]],
            },
        ],
    ],
}


def stored(fields):
    return zlib.compress(jsonio.dumps(fields), wbits=-10)


@pytest.mark.parametrize("checkpoint", [Checkpoint(), FULL])
def test_a_checkpoint_survives_its_stored_form(checkpoint):
    assert decode_checkpoint(encode_checkpoint(checkpoint)) == checkpoint


def test_the_fields_of_an_older_form_become_records():
    assert decode_checkpoint(stored(RELEASED)) == replace(FULL, version=3)


def test_a_kind_of_record_that_no_step_writes_is_passed_over():
    records = {"shortened": [[1], [[160, 50]]], "retired": [[1], [["text", 4]]]}
    checkpoint = decode_checkpoint(stored({"version": 3, "length": 2, "original": 99, "records": records}))
    assert checkpoint.records == {Shortened: {1: Shortened(160, tokens=50)}}


@pytest.mark.parametrize(
    ("kind", "by_place", "first"),
    [
        (Shortened, {10: Shortened(160, tokens=70)}, 12),  # only counted otherwise
        (BoundThinking, {}, 12),  # no part of the prompt
        (Shortened, {10: Shortened(80, tokens=50)}, 10),
        (MediaLeftOut, {}, 9),
        (RecallTool, {}, TOOLS),
    ],
)
def test_the_first_change_is_found_in_any_kind_of_record(kind, by_place, first):
    assert FULL.with_records(kind, by_place).first_change(FULL) == first
    assert replace(FULL, cut=9).first_change(FULL) == OPENING
