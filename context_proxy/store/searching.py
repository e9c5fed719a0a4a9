"""A search in any case, in SQL that gives the same answer in both stores.

SQLite's `lower` knows only ASCII, and PostgreSQL's knows what the database's locale does, which may be no more. So the
other capitals are named, but only those that the search has need of.
"""

from collections.abc import Sequence

_FINAL_SIGMA = {"\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}"}


def condition(text: str, search: str) -> dict[str, Sequence[str]]:
    """That the SQL expression `text` holds the search; and the condition's arguments."""
    small = "".join(map(_small, search))
    escaped = small.replace("!", "!!").replace("%", "!%").replace("_", "!_")
    forms = {*search, *search.upper(), *_FINAL_SIGMA}
    others = "".join(sorted(one for one in forms if not one.isascii() and one != _small(one) and _small(one) in small))
    if not others:
        return {f"lower({text}) LIKE ? ESCAPE '!'": (f"%{escaped}%",)}
    return {f"lower(translate({text}, ?, ?)) LIKE ? ESCAPE '!'": (others, "".join(map(_small, others)), f"%{escaped}%")}


def translate(text: str, old: str, new: str) -> str:
    """PostgreSQL's function of this name, for SQLite."""
    for one, other in zip(old, new, strict=True):
        text = text.replace(one, other)
    return text


def _small(letter: str) -> str:
    return _FINAL_SIGMA.get(letter) or letter.lower()[0]
