"""What a provider's refusal says about the fields of a bridged request, for a model that is not in the model table.

An Azure deployment has a name of its owner's choosing, and LiteLLM takes every model of Ollama's to reason. Agents
always ask for reasoning and for a long reply, so without this they could not use such a model at all.
"""

import re

from msgspec import Struct

from context_proxy.providers.echoes import Echoes
from context_proxy.providers.refusals import error_text

_LONGEST_REPLY = re.compile(
    r"supports at most (\d{1,9}) completion tokens"
    r"|valid range of max_tokens is \[1, (\d{1,9})\]"
    r"|> (\d{1,9}), which is the maximum allowed number of output tokens"
    r"|max_(?:completion_)?tokens\W{0,2} must be less than or equal to \W?(\d{1,9})"
)
_NO_REASONING = re.compile(
    r"does not support (?:thinking|reasoning)"
    r"|(?:unsupported parameter|unrecognized request argument supplied): \W{0,2}reasoning"
    r"|reasoning.effort\W{0,2} is not supported with this model"
)


class RefusedFields(Struct, frozen=True):
    longest_reply: int | None
    reasoning: bool
    echoed: bool


def read_refused_fields(error: bytes, request: bytes) -> RefusedFields | None:
    """`request` is all that the caller had a hand in, as for `read_refusal`."""
    text = error_text(error)
    limit, reasoning = _LONGEST_REPLY.search(text), _NO_REASONING.search(text)
    wordings = [match for match in (limit, reasoning) if match]
    if not wordings:
        return None
    return RefusedFields(
        longest_reply=int("".join(limit.groups(""))) if limit else None,
        reasoning=reasoning is not None,
        echoed=any(map(Echoes(request).holds, wordings)),
    )
