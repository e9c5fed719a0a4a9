"""How much a turn's rounds with the recall tool may add to its prompt, if that is compressed to make room for them."""

from context_proxy.history.message import Path
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.cuts import safe_cuts
from context_proxy.planning.focus import Focus
from context_proxy.planning.joins import added_messages, find_joins


def tokens_for_rounds(history: Path, checkpoint: Checkpoint, limits: Limits, focus: Focus) -> int:
    """What the prompt leaves, or what a compression could free without losing a pin: two thirds of the room at most."""
    room = limits.tokens
    needed = {*checkpoint.pins, *(index for index in focus.essentials() if index >= checkpoint.cut)}
    last_step = {*range(next(safe_cuts(history, checkpoint.cut)), len(history))} - needed
    beside_pins = room - limits.summary_tokens - sum(checkpoint.tokens_of(history[index]) for index in needed)
    beside_step = beside_pins - sum(checkpoint.tokens_of(history[index]) for index in last_step) - room // 16
    # The model is about to act on the last step. It is clipped only to give look-ups a fifth, and keeps an eighth.
    could_be_freed = min(room * 2 // 3, max(beside_step, room // 5), beside_pins - room // 8)
    return max(room - checkpoint.occupied_tokens(history), could_be_freed)


def messages_for_rounds(history: Path, checkpoint: Checkpoint, limits: Limits, focus: Focus) -> int:
    """What `max_messages` leaves beside the summary, the pins and the last step."""
    last_step = next(safe_cuts(history, checkpoint.cut))
    pins = sorted(index for index in {*checkpoint.pins, *focus.essentials()} if index < last_step)
    joins = find_joins(history, [*pins, last_step], checkpoint.start)
    fewest = len(pins) + added_messages(joins) + len(history) - last_step
    return limits.messages - limits.message_count(fewest, folds=True)
