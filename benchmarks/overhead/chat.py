"""A client's side of one conversation. It keeps its messages as JSON, so that sending a long history is cheap."""

import base64
import random
from enum import StrEnum
from functools import cache, lru_cache

import orjson

from benchmarks.overhead import text
from benchmarks.overhead.provider import MODEL, RETAKE, ROOMY_MODEL

_IMAGE_BYTES = 750_000  # a megabyte in base64
_TOOLS, _INSTRUCTION_BYTES = 40, 30_000


class Habit(StrEnum):
    PLAIN = ""
    REGENERATES = "regenerating"  # it asks for each reply a second time, and keeps the second
    ALTERS = "reply not resent"  # it resends each reply without its last word
    AGENT = "agent"  # it has many tools and long instructions


def _message(role: str, content: object) -> bytes:
    return orjson.dumps({"role": role, "content": content})


@lru_cache(2048)
def _past(name: str, messages: int) -> bytes:
    chance = random.Random(f"the past of {name}")
    turns = ((text.question(chance), text.sentence(chance, ".")) for _ in range(messages // 2))
    return b"".join(b"%b,%b," % (_message("user", asked), _message("assistant", said)) for asked, said in turns)


def _picture(number: int) -> bytes:
    """A question that is a picture, and its reply."""
    data = base64.b64encode(random.Random(number).randbytes(_IMAGE_BYTES)).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
    return b"%b,%b," % (_message("user", [part]), _message("assistant", f"That is picture {number}."))


@cache
def _agent_tools() -> orjson.Fragment:
    chance = random.Random("tools")
    tools = []
    for number in range(_TOOLS):
        properties = {word: {"type": "string", "description": text.sentence(chance, ".", 10)} for word in "abc"}
        parameters = {"type": "object", "properties": properties}
        function = {"name": f"tool_{number}", "description": text.sentence(chance, "."), "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return orjson.Fragment(orjson.dumps(tools))


def _agent_instructions() -> bytes:
    return (
        _message("system", text.sentence(random.Random("rules"), ".", _INSTRUCTION_BYTES)[:_INSTRUCTION_BYTES]) + b","
    )


class Chat:
    """Its name is its seed. It starts with a past of so many messages, which its first request brings along."""

    def __init__(
        self,
        name: str,
        messages: int = 0,
        named: bool = True,
        user: str = "",
        *,
        habit: Habit = Habit.PLAIN,
        images: int = 0,
    ) -> None:
        self.messages = messages // 2 * 2
        self.headers = {"x-conversation-id": name} if named else {}
        if user:
            self.headers["x-user-id"] = user
        self._chance = random.Random(name)
        self._habit = habit
        self._fields: dict[str, object] = {"model": ROOMY_MODEL if images or habit is Habit.AGENT else MODEL}
        self._history = b"".join(map(_picture, range(images))) + _past(name, messages)
        if habit is Habit.AGENT:
            self._fields["tools"] = _agent_tools()
            self._history = _agent_instructions() + self._history
        self._appends = False
        self._retaken = ""  # the question whose reply is to be asked for again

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
        """The next question, and the request that carries it."""
        question = self._retaken or self.question()
        options = {"stream": streamed, "seed": pause_ms, RETAKE: 0.5 if self._retaken else 0}
        fields = {name: value for name, value in options.items() if value} | self._fields
        history = b"" if self._appends else self._history
        return question, b'%b,"messages":[%b%b]}' % (orjson.dumps(fields)[:-1], history, _message("user", question))

    def expected_reply(self, question: str, streamed: bool) -> str:
        return text.reply(question.encode(), streamed, is_retake=bool(self._retaken))

    def note(self, question: str, reply: str) -> None:
        if self._habit is Habit.REGENERATES:
            self._retaken = "" if self._retaken else question
            if self._retaken:
                return
        if self._habit is Habit.ALTERS:
            reply = reply.rpartition(" ")[0]
        self.messages += 2
        if not self._appends:
            self._history += b"%b,%b," % (_message("user", question), _message("assistant", reply))
