"""What a provider's refusal says about the fields of a bridged request, for a model that is not in the model table.

An Azure deployment has a name of its owner's choosing, and LiteLLM takes every model of Ollama's to reason. Agents
always ask for reasoning and for a long reply, so without this they could not use such a model at all.
"""

import re
from typing import Any, NamedTuple

from context_proxy.providers.model_fields import Takes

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


class RefusedFields(NamedTuple):
    longest_reply: int | None = None
    reasoning: bool = False

    def after(self, refusal: str) -> "RefusedFields":
        text = refusal.lower()
        limit = _LONGEST_REPLY.search(text)
        return RefusedFields(
            longest_reply=int("".join(limit.groups(""))) if limit else self.longest_reply,
            reasoning=self.reasoning or bool(_NO_REASONING.search(text)),
        )

    def narrow(self, takes: Takes) -> Takes:
        def takes_still(name: str, value: Any) -> bool:
            return not (self.reasoning and name in ("reasoning_effort", "thinking")) and takes(name, value)

        return takes_still
