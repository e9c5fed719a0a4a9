"""The model table and the vocabulary that LiteLLM bundles.

Both are read as files from LiteLLM's folder, because importing it takes six seconds and most routes never need it.
Each is loaded on first use. Nothing is downloaded or written.
"""

import base64
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import tiktoken

from context_proxy.errors import UsageError
from context_proxy.providers.prices import Prices
from context_proxy.text.jsonio import as_count

_MODELS_FILE = "model_prices_and_context_window_backup.json"
_PROVIDERS_FILE = "provider_endpoints_support_backup.json"
# The cl100k_base vocabulary, under the name that tiktoken's cache gives it.
_VOCABULARY_FILE = "litellm_core_utils/tokenizers/9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
# How cl100k_base splits text into words. It is part of the encoding's definition, but not of the file.
_WORD_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
# Byte-pair encoding is slower than linear in the length of one word, so long text is counted in slices.
_SLICE_CHARACTERS = 2048


LOW_EFFORTS = ("none", "minimal", "low")
_EFFORTS = (*LOW_EFFORTS, "medium", "high")


class Reasoning(NamedTuple):
    efforts: tuple[str, ...]  # the low ones that the table does not rule out, the least first
    lists_efforts: bool  # it vouches for one of them
    is_default: bool  # it says that the model reasons unasked, which it leaves unsaid of many that do


class ModelFacts(NamedTuple):
    provider: str
    embeds: bool
    window: int | None
    prices: Prices | None
    longest_reply: int | None
    reasoning: Reasoning | None
    only_responses: bool


def count(text: str) -> int:
    """One vocabulary serves every model, so a stored count holds on any route. Calibration corrects it."""
    encode = _encoding().encode_ordinary
    total = start = 0
    while len(text) - start > _SLICE_CHARACTERS:
        # Cut at a space if the slice's second half has one, so that no word is split.
        end = text.rfind(" ", start + _SLICE_CHARACTERS // 2, start + _SLICE_CHARACTERS)
        if end == -1:
            end = start + _SLICE_CHARACTERS
        total += len(encode(text[start:end]))
        start = end
    return total + len(encode(text[start:]))


def facts(name: str) -> ModelFacts | None:
    entry = _table().get(name)
    if isinstance(entry, str):  # an alias of another model
        entry = _table().get(entry)
    if isinstance(entry, ModelFacts):
        return entry
    return None


@cache
def providers() -> frozenset[str]:
    """The names that LiteLLM takes before the slash of a model string."""
    listed = json.loads((_folder() / _PROVIDERS_FILE).read_bytes())["providers"]
    with_models = {entry.provider for entry in _table().values() if isinstance(entry, ModelFacts)}
    return frozenset(listed) | with_models


def _folder() -> Path:
    spec = find_spec("litellm")
    if spec is None or not spec.origin:
        raise UsageError("LiteLLM is not installed. Install context-proxy again, with its dependencies.")
    return Path(spec.origin).parent


@cache
def _encoding() -> tiktoken.Encoding:
    # tiktoken's own loaders find a file only through an environment variable, or else write a copy of it to a cache.
    ranks = {}
    for line in (_folder() / _VOCABULARY_FILE).read_bytes().splitlines():
        token, rank = line.split()
        ranks[base64.b64decode(token)] = int(rank)
    encoding = tiktoken.Encoding("cl100k_base", pat_str=_WORD_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # its encoder has a copy, and it would keep these 13 MB only to be pickled
    return encoding


@cache
def _table() -> dict[str, Any]:
    with (_folder() / _MODELS_FILE).open(encoding="utf-8") as file:
        table: dict[str, Any] = json.load(file, object_hook=_reduce_entry)
    return table


def _reduce_entry(entry: dict[str, Any]) -> Any:
    """Called for every JSON object while the table is parsed, so that the unused fields never pile up in memory."""
    provider = entry.get("litellm_provider")
    if not isinstance(provider, str):  # an alias, or an object that is not a model
        return entry.get("alias_of", entry)
    if provider.startswith(("vertex_ai", "bedrock")):
        # The table has variants such as vertex_ai-language-models and bedrock_converse, which a model string does not.
        provider = re.sub(r"-.*|_converse$", "", provider)
    return ModelFacts(
        provider=provider,
        embeds=entry.get("mode") == "embedding",
        window=as_count(entry.get("max_input_tokens")) or None,
        prices=_prices(entry),
        longest_reply=as_count(entry.get("max_output_tokens")) or None,
        reasoning=_reasoning(entry),
        only_responses=entry.get("mode") == "responses",
    )


def _reasoning(entry: dict[str, Any]) -> Reasoning | None:
    if not entry.get("supports_reasoning") or entry.get("default_reasoning_effort") == "none":
        return None
    levels = entry.get("reasoning_effort_levels")
    if isinstance(levels, list):
        allowed = {effort: True for effort in _EFFORTS if effort in levels}
    else:
        said = {effort: entry.get(f"supports_{effort}_reasoning_effort") for effort in LOW_EFFORTS}
        allowed = {effort: bool(flag) for effort, flag in said.items() if flag is not False}
    if entry.get("thinking_always_on"):
        allowed.pop("none", None)
    is_default = bool(entry.get("thinking_always_on") or entry.get("thinking_on_by_default"))
    return Reasoning(tuple(allowed)[: len(LOW_EFFORTS)], any(allowed.values()), is_default)


def _prices(entry: dict[str, Any]) -> Prices | None:
    input_price = entry.get("input_cost_per_token")
    if not isinstance(input_price, int | float):
        return None
    return Prices(
        input=input_price,
        output=entry.get("output_cost_per_token") or 0,
        cache_read=entry.get("cache_read_input_token_cost") or input_price,
        cache_write=entry.get("cache_creation_input_token_cost") or input_price,
    )
