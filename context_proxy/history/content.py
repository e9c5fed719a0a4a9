"""What a message says, whatever protocol carried it.

Each protocol's adapter reads its JSON into a `Content`: a role and a flat list of parts. A message's identity, its size
and its plain text all derive from that one form, so nothing else needs to know the protocols.
"""

from collections.abc import Callable
from enum import Enum, IntEnum
from typing import NamedTuple

from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

CountTokens = Callable[[str], int]

# Tokens that a chat template spends around the text.
MESSAGE_OVERHEAD = 4
_CALL_OVERHEAD = 16
_RESULT_OVERHEAD = 4
_TOOLS_OVERHEAD = 16

_LONGEST_NAME = 64


class Role(IntEnum):
    """The numbers are stored."""

    SYSTEM = 0
    USER = 1  # what a person wrote; a tool result is not one, even where the protocol sends it as the user's
    ASSISTANT = 2
    TOOL = 3
    MIXED = 4  # tool results, and after them what a person wrote: the Messages protocol allows both in one


USER_ROLES = (Role.USER, Role.MIXED)
RESULT_ROLES = (Role.TOOL, Role.MIXED)


class Kind(Enum):
    """The values are part of the normal form, and so of every stored ID."""

    TEXT = "text"
    CALL = "call"
    RESULT = "result"  # names the call that the parts after it answer
    MEDIA = "media"
    THINKING = "thinking"


def tool_tokens(definitions: object, count: CountTokens) -> int:
    """Providers spell tools out at more length than compact JSON takes."""
    return count(jsonio.dumps(definitions).decode()) * 6 // 5 + _TOOLS_OVERHEAD


class Part(NamedTuple):
    kind: Kind
    text: str = ""
    id: str = ""  # of a call; or whatever identifies media, or thinking that is an item of its own
    name: str = ""
    estimate: int = 0  # tokens that cannot be counted as text
    in_result: bool = False  # it is nested in a tool result, in a message that may also hold a person's words
    failed: bool = False  # of a result
    sealed: bool = False  # it is for the provider, as it stands: it is never edited, summarised or recalled
    source: Object | None = None  # of an opaque part, its JSON, from which a model's own count is worked out
    detail: str = ""  # whatever else of it the model is shown, such as a document's title

    @property
    def is_significant(self) -> bool:
        """Clients add empty parts and drop thinking when they send a message again, so those say nothing of which
        message it is. Thinking with an ID is an item of its own, and counts by that ID."""
        if self.kind is Kind.TEXT:
            return bool(self.id or self.detail) or (self.text != "" and not self.text.isspace())
        return bool(self.id) or self.kind is not Kind.THINKING

    def plain_text(self) -> str:
        """No thinking and no signatures, and a placeholder for media."""
        if self.sealed:
            return f"[{self.name}]"
        if self.kind is Kind.TEXT:
            return self.text
        if self.kind is Kind.CALL:
            return f"[calls {self.name} with {self.text}]"
        if self.kind is Kind.MEDIA:
            return f"[{self.name}] {self.text}".rstrip()
        return ""


class Speech(NamedTuple):
    """A stretch of a message's plain text that has one speaker."""

    speaker: str
    start: int
    end: int
    call_id: str | None = None  # of the result that it is, where results are told apart


class Effect(NamedTuple):
    """A setting that a message changes for the rest of the conversation, until a later one changes it again."""

    key: str
    needs: str = ""  # the key of an earlier effect that it refers to, or the start of several up to a slash
    resets: bool = False  # it also ends every effect whose key starts with its own


class Content(NamedTuple):
    role: Role
    parts: list[Part]
    name: str = ""
    continues: bool = False  # one of several items that make up a single reply
    tools: tuple[Object, ...] = ()  # definitions that it adds beside its parts
    settings: Object | None = None  # those that it changes for the model
    # The rest is no part of the normal form.
    effects: tuple[Effect, ...] = ()
    is_passing: bool = False  # the model is shown it only until the next user message
    opens: frozenset[str] = frozenset()  # the IDs of the provider's own calls that it leaves unanswered
    resumes: frozenset[str] = frozenset()  # those of earlier messages that it answers, or acts for

    @property
    def is_reasoning(self) -> bool:
        """Whether it holds nothing but thinking. A client may leave such an item out when it resends a reply."""
        return all(part.kind is Kind.THINKING for part in self.parts)

    @property
    def is_reply(self) -> bool:
        """A `configuration_update` is the client's, but has the assistant's role in stored IDs."""
        is_update = bool(self.parts) and self.parts[0].sealed and self.parts[0].name == "configuration_update"
        return self.role is Role.ASSISTANT and not is_update

    def significant_parts(self) -> list[Part]:
        return [part for part in self.parts if part.is_significant]

    def normal_form(self) -> bytes:
        """Bytes that are equal for two sendings of one message. This is part of the store's format."""
        details = [part.detail for part in self.parts if part.detail]
        if not (details or self.tools or self.settings):
            return self.form_without_details()
        places = [place for place, part in enumerate(self.significant_parts()) if part.detail]
        return self.form_without_details() + jsonio.dumps([places, details, self.tools, self.settings], sort=True)

    def form_without_details(self) -> bytes:
        """The normal form of most messages, and of all in stores before version 3."""
        parts = [
            (part.kind.value, part.id, part.name, "" if part.kind is Kind.THINKING else part.text.strip())
            for part in self.significant_parts()
        ]
        return jsonio.dumps([self.role.value, self.name, parts])

    def tokens(self, count: CountTokens) -> int:
        total = MESSAGE_OVERHEAD
        if self.name:
            total += count(self.name) + 1
        if self.tools:
            total += tool_tokens(self.tools, count)
        for part in self.parts:
            total += part.estimate
            if part.detail:
                total += count(part.detail)
            if part.kind is Kind.CALL:
                # Templates differ in how they spell a call; its escaped JSON is the longest spelling.
                total += _CALL_OVERHEAD + count(jsonio.dumps([part.id, part.name, part.text]).decode())
            elif part.kind is Kind.RESULT:
                total += _RESULT_OVERHEAD + count(part.id)
            elif part.text:
                total += count(part.text)
        return total

    def estimated_tokens(self) -> int:
        """The share of `tokens` that is a guess, because it stands for media or sealed thinking."""
        return sum(part.estimate for part in self.parts)

    def ids(self, kind: Kind) -> set[str]:
        return {part.id for part in self.parts if part.kind is kind}

    def text(self) -> str:
        """The plain text that the summariser, recall and people read. Stored passages are offsets into it."""
        if self.is_passing:
            return ""
        return "\n".join(filter(None, map(Part.plain_text, self.parts)))

    def speeches(self, *, by_result: bool = False) -> list[Speech]:
        """Who said which stretch of `text()`. A failed result has a speech of its own, even if it is empty."""
        speeches: list[Speech] = []
        start = 0
        failed = False
        result_id = None
        for part in () if self.is_passing else self.parts:
            if part.kind is Kind.RESULT:
                failed, result_id = part.failed, part.id
            length = len(part.plain_text())
            if not length and not part.failed:
                continue
            speaker = self._speaker_of(part, failed)
            call_id = result_id if by_result and speaker.startswith(Role.TOOL.name) else None
            if speeches and speeches[-1].speaker == speaker and speeches[-1].call_id == call_id:
                speeches[-1] = speeches[-1]._replace(end=start + length)
            else:
                speeches.append(Speech(speaker, start, start + length, call_id))
            if length:
                start += length + 1  # the line break between two parts
        return speeches

    def _speaker_of(self, part: Part, failed: bool) -> str:
        role = self.role
        if role is Role.MIXED:
            role = Role.TOOL if part.in_result or part.kind is Kind.RESULT else Role.USER
        if role is Role.TOOL and failed:
            return "TOOL (failed)"
        if not self.name:
            return role.name
        name_on_one_line = " ".join(self.name[:_LONGEST_NAME].split())
        return f"{role.name} ({name_on_one_line})"
