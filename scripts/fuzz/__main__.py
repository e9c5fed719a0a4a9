"""Fuzzes a parser for ten minutes: python -m scripts.fuzz request|resent|stream|saved|text [libFuzzer flags]."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["context_proxy"]):
    from scripts.fuzz import files, protocols, texts

# Each fuzzer, and the inputs that it starts from.
_TARGETS = {
    "request": (protocols.request, protocols.seeds("request")),
    "resent": (protocols.resent, protocols.seeds("request")),
    "stream": (protocols.stream, protocols.seeds("stream")),
    "saved": (files.saved, files.seeds()),
    "text": (texts.text, texts.seeds()),
}


def main() -> None:
    name = "".join(sys.argv[1:2])
    if name not in _TARGETS:
        sys.exit(__doc__)
    target, seeds = _TARGETS[name]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-max_total_time=600", *sys.argv[2:]], target)
        atheris.Fuzz()


main()
