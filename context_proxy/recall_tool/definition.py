"""The recall tool, as the model is told of it.

Its definition stands near the start of a prompt, so any change to it empties the provider's cache.
"""

from context_proxy.text.jsonio import Object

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
