"""The recall tool, as the model is told of it.

Its definition stands near the start of a prompt, so any change to it empties the provider's cache.
"""

from context_proxy.history.addresses import conversation_of, index_of
from context_proxy.text.jsonio import Object

NAME = "context_recall"
DESCRIPTION = (
    "Fetch, word for word, earlier parts of this conversation that were summarised or shortened: messages, tool calls "
    "and tool results. Give either query or ref."
)
DESCRIPTION_WITH_MEMORY = (
    "Fetch, word for word, what was said in this user's other conversations, and earlier parts of this one that were "
    "summarised or shortened: messages, tool calls and tool results. Give either query or ref."
)
PARAMETERS: Object = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "Words to search for, or exact text such as a line of code."},
        "ref": {"type": "string", "description": "A message to read, as a stub or an earlier result names it."},
        "offset": {"type": "integer", "description": "For the next page, as the last result gives it."},
    },
}


def ref_of(index: int) -> str:
    """A ref is a place on the request's own branch, or on the newest of one of its user's other conversations.

    `m12` is the twelfth message, as the inspector numbers them. `m12.3` is the third tool result in it. `c7m12` is the
    twelfth of another conversation.
    """
    uid = conversation_of(index)
    return f"c{uid}m{index_of(index) + 1}" if uid else f"m{index + 1}"
