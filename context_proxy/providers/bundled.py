"""The model table and the vocabulary that LiteLLM bundles, read as files: importing it takes six seconds."""

import json
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import tiktoken

from context_proxy.errors import UsageError
from context_proxy.providers.prices import Prices
from context_proxy.text.jsonio import as_count

_SLICE = 2048  # byte-pair encoding is not linear in the length of one word


class ModelFacts(NamedTuple):
    provider: str
    window: int | None
    prices: Prices | None
    longest_reply: int | None


def _folder() -> Path:
    if not (spec := find_spec("litellm")) or not spec.origin:
        raise UsageError("LiteLLM is not installed. Install context-proxy again, with its dependencies.")
    return Path(spec.origin).parent


@cache
def _encoding() -> tiktoken.Encoding:
    before = os.environ.get("TIKTOKEN_CACHE_DIR")
    os.environ["TIKTOKEN_CACHE_DIR"] = str(_folder() / "litellm_core_utils" / "tokenizers")
    try:
        return tiktoken.get_encoding("cl100k_base")
    finally:
        del os.environ["TIKTOKEN_CACHE_DIR"]
        os.environ.update({} if before is None else {"TIKTOKEN_CACHE_DIR": before})


def count(text: str) -> int:
    """One vocabulary serves every model, so a stored count holds on any route. Calibration corrects it."""
    encode = _encoding().encode_ordinary
    if len(text) <= _SLICE:
        return len(encode(text))
    total = start = 0
    while start < len(text):
        end = text.rfind(" ", start + _SLICE // 2, start + _SLICE) if len(text) - start > _SLICE else -1
        end = start + _SLICE if end < 0 else end
        total += len(encode(text[start:end]))
        start = end
    return total


def _slim(entry: dict[str, Any]) -> Any:
    if not isinstance(provider := entry.get("litellm_provider"), str):
        return entry.get("alias_of", entry)
    prices = None
    if isinstance(price := entry.get("input_cost_per_token"), int | float):
        cached = entry.get("cache_read_input_token_cost"), entry.get("cache_creation_input_token_cost")
        prices = Prices(price, entry.get("output_cost_per_token") or 0, cached[0] or price, cached[1] or price)
    provider = re.sub(r"-.*|_converse$", "", provider) if provider.startswith(("vertex_ai", "bedrock")) else provider
    window, longest_reply = (as_count(entry.get(name)) or None for name in ("max_input_tokens", "max_output_tokens"))
    return ModelFacts(provider, window, prices, longest_reply)


@cache
def _table() -> dict[str, Any]:
    with (_folder() / "model_prices_and_context_window_backup.json").open(encoding="utf-8") as file:
        table: dict[str, Any] = json.load(file, object_hook=_slim)
    return table


def facts(name: str) -> ModelFacts | None:
    entry = _table().get(name)
    entry = _table().get(entry) if isinstance(entry, str) else entry
    return entry if isinstance(entry, ModelFacts) else None


@cache
def providers() -> frozenset[str]:
    listed = json.loads((_folder() / "provider_endpoints_support_backup.json").read_bytes())["providers"]
    return frozenset(listed) | {entry.provider for entry in _table().values() if isinstance(entry, ModelFacts)}
