"""What a model is shown of a request, by the ways in which chat templates treat system messages.

A server reports nothing when its template skips one, so a test of what reaches the model asserts on this text.
"""

from collections.abc import Callable

from context_proxy.text.jsonio import Object, as_objects, as_text

_Pick = Callable[[list[str]], list[str]]
TEMPLATES: dict[str, _Pick] = {
    "first": lambda texts: texts[:1],  # SmolLM3, gpt-oss, MiniMax-M2
    "last": lambda texts: texts[-1:],  # Gemini, behind its compatible endpoint
    "joined": lambda texts: texts,  # DeepSeek
    "none": lambda texts: [],
}


def render(body: Object, template: str) -> str:
    """For a request in any of the three protocols."""
    messages = as_objects(body.get("messages") or body.get("input"))
    system = [_text(body[field]) for field in ("system", "instructions") if body.get(field)]
    turns = []
    for message in messages:
        role, text = message.get("role", "tool"), _text(message.get("content") or message.get("output"))
        if role not in ("system", "developer"):
            turns.append(f"<|{role}|>{text}")
        elif text:
            system.append(text)
    return "\n".join([*(f"<|system|>{text}" for text in TEMPLATES[template](system)), *turns])


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(as_text(part.get("text")) or _text(part.get("content")) for part in as_objects(content))
