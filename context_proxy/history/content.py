"""What a message says, whatever protocol carried it. Identity, size and plain text all derive from this form."""

from collections.abc import Callable
from enum import Enum, IntEnum
from typing import NamedTuple

from context_proxy.text import jsonio

Count = Callable[[str], int]
MESSAGE_OVERHEAD = 4


class Role(IntEnum):
    """The numbers are stored."""

    SYSTEM = 0
    USER = 1  # what a person wrote; a tool result is not one, even where the protocol sends it as the user's
    ASSISTANT = 2
    TOOL = 3
    MIXED = 4  # tool results, and after them what a person wrote: the Messages protocol allows both in one


SPEECH = (Role.USER, Role.MIXED)
RESULTS = (Role.TOOL, Role.MIXED)
SPEAKERS = ["SYSTEM", "USER", "ASSISTANT", "TOOL", "TOOL (and then the user)"]


class Kind(Enum):
    TEXT = "text"
    CALL = "call"
    RESULT = "result"  # names the call that the parts after it answer
    MEDIA = "media"
    THINKING = "thinking"


class Part(NamedTuple):
    kind: Kind
    text: str = ""
    id: str = ""  # of a call; or whatever identifies media, or thinking that is an item of its own
    name: str = ""
    estimate: int = 0  # tokens that cannot be counted as text
    in_result: bool = False  # it is nested in a tool result, in a message that may also hold a person's words


class Content(NamedTuple):
    role: Role
    parts: list[Part]
    name: str = ""
    continues: bool = False  # one of several items that make up a single reply

    def normal_form(self) -> bytes:
        """Equal for two sendings of one message. Thinking inside it is left out, since clients may drop it."""
        parts = [
            (part.kind.value, part.id, part.name, "" if part.kind is Kind.THINKING else part.text.strip())
            for part in self.parts
            if part.id or (part.kind is not Kind.THINKING and (part.kind is not Kind.TEXT or part.text.strip()))
        ]
        return jsonio.dumps([self.role.value, self.name, parts])

    def tokens(self, count: Count) -> int:
        total = MESSAGE_OVERHEAD + (count(self.name) + 1 if self.name else 0)
        for part in self.parts:
            total += part.estimate
            if part.kind is Kind.CALL:
                # Templates differ in how they spell a call; its escaped JSON is the longest spelling.
                total += 16 + count(jsonio.dumps([part.id, part.name, part.text]).decode())
            elif part.kind is Kind.RESULT:
                total += 4 + count(part.id)
            elif part.text:
                total += count(part.text)
        return total

    def estimated(self) -> int:
        return sum(part.estimate for part in self.parts)

    def ids(self, kind: Kind) -> set[str]:
        return {part.id for part in self.parts if part.kind is kind}

    def text(self) -> str:
        """For the summariser, recall and people: no thinking, no signatures, and a placeholder for media."""
        lines = []
        for part in self.parts:
            if part.kind is Kind.TEXT and part.text:
                lines.append(part.text)
            elif part.kind is Kind.CALL:
                lines.append(f"[calls {part.name} with {part.text}]")
            elif part.kind is Kind.MEDIA:
                lines.append(f"[{part.name}] {part.text}".rstrip())
        return "\n".join(lines)

    def speaker(self) -> str:
        return f"{SPEAKERS[self.role]} ({self.name[:64]})" if self.name else SPEAKERS[self.role]
