"""Random bytes are seldom JSON, so the fuzzers also damage well-formed JSON."""

from typing import Any

from context_proxy.text import jsonio

_SWAPS: list[Any] = [
    None,
    True,
    -1,
    2**70,
    1.5,
    "",
    "\ud83d",
    "x " * 400,
    [],
    [None],
    [[]],
    [{}],
    ["x"],
    {},
    {"type": []},
]
_WORDS = """role content type text tool_calls function arguments id name index delta choices finish_reason usage error
    thinking signature tool_use tool_result input output call_id reasoning reasoning_content thinking_blocks custom
    function_call item_reference image_url system developer user assistant tool source document citation summary"""


def damaged(value: Any, choices: bytes) -> Any:
    """Each pair of bytes swaps one value, or renames one key."""
    words = _WORDS.split()
    for place, action in zip(choices[::2], choices[1::2], strict=False):
        slots: list[tuple[Any, Any]] = []
        pending = [value]
        while pending and len(slots) < 256:
            parent = pending.pop()
            for key in parent if isinstance(parent, dict) else range(len(parent)) if isinstance(parent, list) else ():
                slots.append((parent, key))
                pending.append(parent[key])
        if slots and action:
            parent, key = slots[place % len(slots)]
            if action < 128:
                parent[key] = jsonio.loads(jsonio.dumps([*_SWAPS, *words][action % (len(_SWAPS) + len(words))]))
            elif isinstance(parent, dict):
                parent[words[action % len(words)]] = parent.pop(key)
    return value
