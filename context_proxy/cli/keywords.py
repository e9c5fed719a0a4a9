"""A summariser that is no model at all, for replay and the demo. It says so in everything that it writes."""

import re
from collections import Counter

from context_proxy.planning.budget import Window
from context_proxy.providers.bundled import count
from context_proxy.providers.helper_model import Completion
from context_proxy.providers.upstream import Caller, Target
from context_proxy.recall.keywords import plain_terms
from context_proxy.text.plain import trim

_LABEL = "Stand-in summary (keywords, no model):"
_LABELS_AND_JSON_RESULTS = re.compile(r"^(TOOL: [\[{].*|[A-Z]+:)", re.MULTILINE)
_LONG_WORD = re.compile(r"\b[^\W_]{4,}\b")


class KeywordSummariser:
    """Lists a transcript's most telling words, up to about the length that a model would write."""

    def reply_limit(self, target: Target, max_tokens: int, window: Window | None) -> int:
        return max_tokens

    async def complete(
        self, target: Target, caller: Caller, prompt: str, *, max_tokens: int, window: Window | None
    ) -> Completion:
        tokens = max_tokens * 5 // 7  # the rest of the limit is room to finish a sentence
        transcript = prompt.rpartition("</transcript")[0].partition("\n<transcript")[2].replace(_LABEL, "")
        uses = Counter(_LONG_WORD.findall(_LABELS_AND_JSON_RESULTS.sub("", transcript)))
        ranked = sorted(filter(plain_terms, uses), key=lambda word: -uses[word] * len(word))
        text = trim(f"{_LABEL} {', '.join(ranked[:tokens]) or 'none'}.", tokens, count)
        if text.endswith("…"):
            text = (text.rpartition(",")[0] or text) + "."
        return Completion(text)
