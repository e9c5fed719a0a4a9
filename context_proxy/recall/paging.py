"""Fitting excerpts into one result. Every candidate is worded and counted whole, so no estimate can be wrong."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from context_proxy.history.content import CountTokens
from context_proxy.history.exchange import Ref
from context_proxy.recall.arguments import Arguments
from context_proxy.recall.sections import Section
from context_proxy.recall.wording import Excerpt, Wording, next_page
from context_proxy.recall_tool.search import FIRST_MARGIN, MARGIN, WIDEST_MARGIN, Hit

MOST_HITS = 24  # on one page
_MOST_CHARACTERS_PER_TOKEN = 12  # so that a huge message is not counted whole; prose has about four


class Page(NamedTuple):
    text: str
    excerpts: Sequence[Excerpt]


class Pager:
    def __init__(self, wording: Wording, count: CountTokens, tokens: int) -> None:
        self._wording = wording
        self._count = count
        self._tokens = tokens
        self._most_characters = tokens * _MOST_CHARACTERS_PER_TOKEN

    def of_message(self, sections: Sequence[Section], ref: Ref, offset: int) -> Page | None:
        """As much as fits from `offset` on. None if not even one character does."""
        total = sum(len(section.text) for section in sections)

        def page(length: int) -> Page:
            end = offset + length
            return self._page(_stretch(sections, offset, end), next_page(ref, end) if end < total else "")

        return self._largest(page, least=1, most=min(total - offset, self._most_characters))

    def of_hits(self, hits: Sequence[Hit], arguments: Arguments, note: str) -> Page | None:
        """The first hit gets its margin, then as many others as fit get theirs, and then all grow as far as they may.

        `hits` start at the call's offset, and go beyond `MOST_HITS` if there are more.
        """

        def page(shown: Sequence[Hit], first_margin: int, margin: int) -> Page:
            lines = [note] if note else []
            if len(shown) < len(hits):
                lines.append(self._wording.next_hits(arguments, arguments.offset + len(shown)))
            return self._page(_excerpts(shown, first_margin, margin), "\n".join(lines))

        first = hits[0]
        if not self._fits(page([first], 0, 0)):
            return self._largest(lambda length: page([_start_of(first, length)], 0, 0), least=1, most=len(first.match))
        if not self._fits(page([first], FIRST_MARGIN, 0)):
            return self._largest(lambda margin: page([first], margin, 0), least=0, most=FIRST_MARGIN)

        shown = 1
        while shown < min(len(hits), MOST_HITS) and self._fits(page(hits[: shown + 1], FIRST_MARGIN, MARGIN)):
            shown += 1
        return self._largest(
            lambda margin: page(hits[:shown], max(margin, FIRST_MARGIN), margin),
            least=MARGIN,
            most=WIDEST_MARGIN,
        )

    def _page(self, excerpts: Sequence[Excerpt], ending: str) -> Page:
        return Page(self._wording.record(excerpts, ending), excerpts)

    def _fits(self, page: Page) -> bool:
        is_plainly_too_long = len(page.text) > 2 * self._most_characters
        return not is_plainly_too_long and self._count(page.text) <= self._tokens

    def _largest(self, page_of: Callable[[int], Page], *, least: int, most: int) -> Page | None:
        """A binary search. A larger page can have fewer tokens, so only one that has been counted is returned."""
        best = None
        size = most  # the usual case is that everything fits
        while least <= most:
            page = page_of(size)
            if self._fits(page):
                best, least = page, size + 1
            else:
                most = size - 1
            size = (least + most) // 2
        return best


def _stretch(sections: Sequence[Section], start: int, end: int) -> list[Excerpt]:
    excerpts = []
    for section in sections:
        length = len(section.text)
        if max(start, 0) < min(end, length):
            excerpts.append(Excerpt(section, max(start, 0), min(end, length)))
        start, end = start - length, end - length
    return excerpts


def _start_of(hit: Hit, length: int) -> Hit:
    return hit._replace(match=hit.match[:length])


def _excerpts(hits: Sequence[Hit], first_margin: int, margin: int) -> list[Excerpt]:
    """Excerpts that touch are joined, and one that another has word for word is dropped."""
    joined: list[Excerpt] = []
    for place, hit in enumerate(hits):
        around = hit.around(margin if place else first_margin)
        new = Excerpt(hit.section, around.start, around.stop, by_words=not hit.is_exact)
        touching = [
            old for old in joined if old.section is new.section and old.start <= new.end and new.start <= old.end
        ]
        if not touching:
            joined.append(new)
            continue
        start = min(excerpt.start for excerpt in (new, *touching))
        end = max(excerpt.end for excerpt in (new, *touching))
        joined[joined.index(touching[0])] = touching[0]._replace(start=start, end=end)
        for absorbed in touching[1:]:
            joined.remove(absorbed)

    distinct: list[Excerpt] = []
    for excerpt in joined:
        # A short message inside a longer one is still worth its line, since it has another speaker or date.
        if len(excerpt.text) < MARGIN or not any(excerpt.text in earlier.text for earlier in distinct):
            distinct.append(excerpt)
    return distinct
