import pytest

from context_proxy.history.conversation import Span
from context_proxy.planning.checkpoint import (
    Checkpoint,
    Clue,
    DateLine,
    Form,
    Passage,
    Pin,
    Reason,
    Recalled,
    Shortened,
    decode_checkpoint,
    encode_checkpoint,
)

FULL = Checkpoint(
    length=12,
    original_tokens=900,
    cut=8,
    start=1,
    pins={2: Pin(Reason.TASK), 5: Pin(Reason.STATE, Form.STUBS, (0, 2), 90)},
    standing=(4,),
    knows_standing=True,
    pruned={9: ("[cleared]",), 11: ("", "[pruned]")},
    placement="user",
    trail_limit=50,
    asks_for_json=True,
    shortened={10: Shortened(160, 50)},
    carried=(3,),
    spans=(Span(0, 4), Span(4, 8)),
    summary_limit=200,
    recalled={
        9: Recalled((Passage(1), Passage(2, 0, 40), Passage(2, 80, 120)), 77),
        11: Recalled(
            (Passage(1), Passage(4)),
            60,
            clues=(Clue(4, "meaning"), Clue(1, "notes", "3fa"), Clue(4, "notes", "b0")),
            dates=(DateLine(1, 3), DateLine(4, None)),
            today=20_581,
        ),
    },
    scale=1.25,
)


@pytest.mark.parametrize("checkpoint", [Checkpoint(), FULL])
def test_a_checkpoint_survives_its_stored_form(checkpoint):
    assert decode_checkpoint(encode_checkpoint(checkpoint)) == checkpoint
