"""Which folded messages must still be forwarded, because they change a setting that no later folded one does.

Messages after the cut supersede nothing here. The turns before them were made under the old setting, and the client may
yet take them back.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from context_proxy.history.content import Effect, Role
from context_proxy.history.message import MessageReader, Path
from context_proxy.planning.checkpoint import Form


class Carrier(NamedTuple):
    """A message with effects."""

    effects: tuple[Effect, ...]
    form: Form  # the least of it that has them


def find_carriers(history: Path, indexes: Iterable[int], reader: MessageReader) -> dict[int, Carrier]:
    """By index, the latest first."""
    carriers = {}
    for index in sorted(indexes, reverse=True):
        message = history[index]
        if message.role is not Role.SYSTEM and not message.estimated_tokens:
            continue  # elsewhere, an effect is in an opaque part
        content = reader.content(message)
        if content.effects:
            is_whole = message.role in (Role.SYSTEM, Role.USER) or all(part.sealed for part in content.parts)
            carriers[index] = Carrier(content.effects, Form.WHOLE if is_whole else Form.SEALED)
    return carriers


def in_force(carriers: Mapping[int, Carrier], cut: int) -> list[int]:
    """Of the carriers before the cut, those whose effects add up to the same settings as all of them do."""
    kept = []
    settled: set[str] = set()
    reset: tuple[str, ...] = ()
    for index, carrier in carriers.items():
        keys = [effect.key for effect in carrier.effects]
        if index >= cut or all(key in settled or key.startswith(reset) for key in keys):
            continue
        kept.append(index)
        for effect in reversed(carrier.effects):
            settled.add(effect.key)
            if effect.needs:  # the provider refuses a reference that comes before any definition
                settled = {key for key in settled if not f"{key}/".startswith(f"{effect.needs}/")}
            if effect.resets:
                reset += (effect.key,)
    return kept
