"""The limits on what a client or a provider may send. docs/promises.md states them."""

from typing import Any

from context_proxy.errors import invalid

MAX_MESSAGES = 200_000
MAX_VALUES = 2_000_000  # of JSON in a body: ten for each message, and about 500 MB at worst once parsed
MAX_ARGUMENT_VALUES = 200_000  # in one tool call's arguments: more than a model can write in a reply
MAX_NAME = 256

MAX_REPLY_BYTES = 64 * 2**20
MAX_REPLY_VALUES = 4_000_000  # `top_logprobs: 20` gives about 170 for each token
MAX_EMBEDDINGS_BYTES = 256 * 2**20  # a full batch of 2,048 long vectors is about 130 MB as text
MAX_STREAM_BYTES = 256 * 2**20  # 128,000 tokens are about 40 MB as events


def is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable()


def check_name(field: str, value: Any) -> str:
    if value is None:
        raise invalid(field, "is required")
    if not is_name(value):
        raise invalid(field, f"must be a string of 1 to {MAX_NAME} printable characters")
    return str(value)
