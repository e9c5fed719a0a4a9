"""Which of a branch's text the model lacks, section by section."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

from context_proxy.history.addresses import conversation_of
from context_proxy.history.content import Role
from context_proxy.history.exchange import Ref
from context_proxy.memory.references import JoinedPath
from context_proxy.planning.checkpoint import Checkpoint, Form
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.protocols.shortening import Clip
from context_proxy.recall.sections import Section, sections_of

_NOTHING = range(0)


class Branch:
    """A path as one look-up reads it. No message is decoded twice."""

    def __init__(self, path: JoinedPath, checkpoint: Checkpoint) -> None:
        self.path = path
        self.reader = path.reader
        self._checkpoint = checkpoint
        self._sections: dict[int, list[Section]] = {}
        self._hidden: dict[Section, range] = {}
        # A recalled reply does not count, since its calls are quoted with their escapes.
        self._recalled = {
            passage.message
            for recalled in checkpoint.recalled.values()
            for passage in recalled.passages
            if passage.is_whole and path[passage.message].role is not Role.ASSISTANT
        }

    def sections(self, index: int) -> list[Section]:
        if index not in self._sections:
            self._sections[index] = sections_of(self.reader.content(self.path[index]), index)
        return self._sections[index]

    def sections_at(self, ref: Ref) -> list[Section]:
        """Empty for a result that the message does not have."""
        sections = self.sections(ref.message)
        if ref.result is None:
            return sections
        results = [section for section in sections if section.result]
        return results[ref.result - 1 : ref.result] if ref.result else []

    def hidden(self, section: Section) -> range:
        """From the first character that the model lacks to the last."""
        if section not in self._hidden:
            self._hidden.update(self._hidden_in(section.ref.message))
        return self._hidden[section]

    def _hidden_in(self, index: int) -> dict[Section, range]:
        checkpoint, sections = self._checkpoint, self.sections(index)
        whole = {section: range(len(section.text)) for section in sections}
        pin = checkpoint.pins.get(index)
        if conversation_of(index):
            return whole
        if index in self._recalled:
            return dict.fromkeys(sections, _NOTHING)
        if not checkpoint.is_hidden(index):
            lacks_results = pin is not None and pin.form is Form.WORDS
            return {section: whole[section] if lacks_results and section.result else _NOTHING for section in sections}

        is_forwarded = pin.form is Form.WHOLE if pin else index >= checkpoint.cut
        if not is_forwarded or index in checkpoint.pruned:
            return whole
        item = ADAPTERS[self.reader.protocol].shorten(self.path[index].item(), Clip(checkpoint.shortened[index].keep))
        shortened = sections_of(self.reader.read(item), index)
        if len(shortened) != len(sections):
            return whole
        return {full: _left_out(full.text, short.text) for full, short in zip(sections, shortened, strict=True)}


def _left_out(text: str, shortened: str) -> range:
    head = _agreeing(text, shortened)
    tail = _agreeing(reversed(text), reversed(shortened))
    return range(head, len(text) - tail)


def _agreeing(first: Iterable[str], second: Iterable[str]) -> int:
    """How many characters are the same before the first that differs."""
    return sum(takewhile(bool, map(eq, first, second)))
