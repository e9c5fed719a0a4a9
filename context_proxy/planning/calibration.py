"""How far the proxy's own count can be trusted.

Every model's text is counted with one vocabulary. A conversation's *scale* is the provider's count divided by ours, as
its `usage` has shown. Until there is one, a wider margin stands in for it.
"""

MARGIN = 0.10
CALIBRATED_MARGIN = 0.04
# Calibration may use up the margin and no more, so a server that truncates silently cannot talk us past its window.
SMALLEST_SCALE = 1 - CALIBRATED_MARGIN
LARGEST_SCALE = 5.0
_FEWEST_TOKENS_TO_CALIBRATE = 400  # below this, a template's fixed overhead swamps the ratio

# A provider that reports less than this share of our count has dropped part of the prompt. Outside Latin script a newer
# vocabulary can need a third of our count, so the bar is lower there.
_TRUNCATED_LATIN_SHARE = 0.65
_TRUNCATED_OTHER_SHARE = 0.25
_FEWEST_TOKENS_TO_JUDGE = 1000


def margin_for(scale: float | None) -> float:
    return MARGIN if scale is None else CALIBRATED_MARGIN


def calibrate(scale: float | None, *, counted: int, reported: int) -> float | None:
    """Rise at once, since an undercount gets a request refused. Fall by halves, so that one odd `usage` fades."""
    if counted < _FEWEST_TOKENS_TO_CALIBRATE or reported < counted / 2:
        return scale
    ratio = min(max(reported / counted, SMALLEST_SCALE), LARGEST_SCALE)
    if scale is not None and ratio < scale:
        ratio = (scale + ratio) / 2
    return round(ratio, 3)


def looks_truncated(*, counted: int, reported: int, latin_script: bool) -> bool:
    share = _TRUNCATED_LATIN_SHARE if latin_script else _TRUNCATED_OTHER_SHARE
    return counted >= _FEWEST_TOKENS_TO_JUDGE and 0 < reported < counted * share
