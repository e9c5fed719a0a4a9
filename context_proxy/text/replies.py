"""What any model's reply may hold besides the answer."""

import re

_REASONING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*\Z", re.DOTALL | re.IGNORECASE)
_REFUSAL = re.compile(
    r"(?:(?:i['’]m|i am) (?:so |very )?(?:sorry|afraid)|i apologi[sz]e|sorry|unfortunately|as an ai[\w ]*)?"
    r"[,. ]*(?:but )?(?:i|i['’]m|i am) (?:can['’]?t|cannot|can not|won['’]t|will not|unable|not able|must decline)",
    re.IGNORECASE,
)


def without_reasoning(reply: str) -> str:
    """Also when the server sent no opening tag, or the reply was cut off before the closing one."""
    return _REASONING.sub("", reply)


def is_refusal(reply: str) -> bool:
    return _REFUSAL.match(reply) is not None
