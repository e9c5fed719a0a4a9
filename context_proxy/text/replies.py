"""What any model's reply may hold besides the answer."""

import re

# How reasoning opens and closes, where the server has not taken it out of the reply.
_TAGS = "think|thinking|thought|reasoning|seed:think|mm:think"
_MARKUP = (
    (f"<(?:{_TAGS})>", f"</(?:{_TAGS})>"),
    (r"\[think\]", r"\[/think\]"),  # Magistral
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|start_thinking\|>", r"<\|end_thinking\|>"),  # Command
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (r"<\|channel\|>\s*(?:analysis|commentary)", r"<\|channel\|>\s*final[^<]{0,40}<\|message\|>"),  # Harmony
    (r"\Aanalysis(?-i:(?=[A-Z]))", "assistantfinal"),  # Harmony, decoded without its special tokens
)
_OPENING = re.compile("|".join(opening for opening, _ in _MARKUP), re.IGNORECASE)
_CLOSING = re.compile("|".join(closing for _, closing in _MARKUP), re.IGNORECASE)
_AROUND_THE_ANSWER = re.compile(
    r"<\|start\|>assistant|<\|(?:end|return|(?:start|end)_response|(?:begin|end)_of_solution)\|>"
    r"|\A\s*<(?:answer|final)>|</(?:answer|final)>\s*\Z",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"(?:(?:i['’]m|i am) (?:so |very )?(?:sorry|afraid)|i apologi[sz]e|sorry|unfortunately|as an ai[\w ]*)?"
    r"[,. ]*(?:but )?(?:i|i['’]m|i am) (?:can['’]?t|cannot|can not|won['’]t|will not|unable|not able|must decline)",
    re.IGNORECASE,
)


def without_reasoning(reply: str) -> str:
    """Also when the server sent no opening tag, or the reply was cut off before the closing one."""
    after_reasoning = _CLOSING.split(reply)[-1]
    return _AROUND_THE_ANSWER.sub("", _OPENING.split(after_reasoning, maxsplit=1)[0])


def is_refusal(reply: str) -> bool:
    return _REFUSAL.match(reply) is not None
