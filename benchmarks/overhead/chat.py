"""A client's side of one conversation. It keeps its messages as JSON, so that sending a long history is cheap."""

import random
from functools import lru_cache

import orjson

from benchmarks.overhead import text
from benchmarks.overhead.provider import MODEL


def _message(role: str, content: str) -> bytes:
    return orjson.dumps({"role": role, "content": content})


@lru_cache(2048)
def _past(name: str, messages: int) -> bytes:
    chance = random.Random(f"the past of {name}")
    turns = ((text.question(chance), text.sentence(chance, ".")) for _ in range(messages // 2))
    return b"".join(b"%b,%b," % (_message("user", asked), _message("assistant", said)) for asked, said in turns)


class Chat:
    """Its name is its seed. It starts with a past of so many messages, which its first request brings along."""

    def __init__(self, name: str, messages: int = 0, named: bool = True, user: str = "") -> None:
        self.messages = messages // 2 * 2
        self.headers = {"x-conversation-id": name} if named else {}
        if user:
            self.headers["x-user-id"] = user
        self._chance = random.Random(name)
        self._history = _past(name, messages)
        self._appends = False

    @property
    def text_bytes(self) -> int:
        """The size of what was said, without the JSON around it."""
        return sum(len(message["content"].encode()) for message in orjson.loads(b"[%b]" % self._history[:-1]))

    def append_from_now_on(self) -> None:
        self._appends = True
        self.headers["x-context-history"] = "append"

    def question(self) -> str:
        return text.question(self._chance)

    def ask(self, streamed: bool, pause_ms: int) -> tuple[str, bytes]:
        """A new question, and the request that carries it."""
        question = self.question()
        fields = {"model": MODEL, **({"stream": True} if streamed else {}), **({"seed": pause_ms} if pause_ms else {})}
        history = b"" if self._appends else self._history
        return question, b'%b,"messages":[%b%b]}' % (orjson.dumps(fields)[:-1], history, _message("user", question))

    def note(self, question: str, reply: str) -> None:
        self.messages += 2
        if not self._appends:
            self._history += b"%b,%b," % (_message("user", question), _message("assistant", reply))
