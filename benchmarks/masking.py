"""Shows that masking credentials takes linear time on the texts that are worst for it: python -m benchmarks.masking."""

import sys
import time
import timeit

from context_proxy.text.credentials import masked

_BEGIN, _END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
# Each opens something that a pattern looks for, and never closes it.
_PIECES = (
    "sk-",
    "eyJ-",
    "eyJaaaaaaaa.",
    "://a:",
    "://a:{",
    ":\\",
    "\\",
    "a",
    _BEGIN,
    f"{_END} a ",
    "secret_access_key=",
)
_SMALL, _LARGE = 40_000, 400_000  # characters
_MOST_RATIO = 30  # linear time gives 10, and quadratic time 100
_NOISE_SECONDS = 0.05


def _seconds(piece: str, size: int) -> float:
    text = f"{_BEGIN} ://a:" + piece * (size // len(piece))
    return min(timeit.repeat(lambda: masked(text), timer=time.process_time, repeat=2, number=1))  # with no GC


def main() -> None:
    print(f"{'Repeated piece':40}{_SMALL:>12,}{_LARGE:>12,} characters")
    slow = []
    for piece in _PIECES:
        small, large = _seconds(piece, _SMALL), _seconds(piece, _LARGE)
        print(f"{piece!r:40}{small * 1000:>9.1f} ms{large * 1000:>9.1f} ms")
        if large > _MOST_RATIO * small + _NOISE_SECONDS:
            slow.append(piece)
    if slow:
        sys.exit(f"The time is not linear for {slow}.")


if __name__ == "__main__":
    main()
