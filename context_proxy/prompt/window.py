"""Counts a turn as one model does, and works out its limits there.

An agent sends the same system prompt, tools and pictures at every step, so their counts are kept. The planner works on
a recounted copy of the history, which the store never sees.
"""

import re
import secrets
from collections.abc import Callable, Hashable
from itertools import islice
from typing import Any, NamedTuple

from xxhash import xxh3_128_intdigest

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import ContextLengthError, invalid
from context_proxy.history.message import MESSAGE_OVERHEAD, RESULT_ROLES, Message, Path, Role, tool_tokens, total_tokens
from context_proxy.immutable import replace
from context_proxy.planning import budget
from context_proxy.planning.budget import UNLIMITED, Limits
from context_proxy.planning.checkpoint import Checkpoint, Excerpt, Reason
from context_proxy.planning.compression import CannotFitError
from context_proxy.prompt.draft import Draft, ResolvedTurn
from context_proxy.protocols.base import is_words
from context_proxy.protocols.media_tokens import Meter, deferred_tools
from context_proxy.providers.catalog import FAMILIES, Api
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.settings.schema import Route, has_memory
from context_proxy.summaries.message import JSON_NOTE_TOKENS
from context_proxy.text import jsonio

_REPLY_PRIMER = 3  # the tokens with which a template opens the reply
_RECENT_MESSAGES = 64  # a tool result among these makes it an agent's conversation
_MOST_RECOUNTED = 2048  # folded messages are recounted too, since they may be unfolded; but only so many
_SEED = secrets.randbits(64)
_OPENAI, _CHATGPT = "api.openai.com", "chatgpt.com"
_OPENAIS_OWN = re.compile(r"(?:ft:)?(?:gpt-(?!oss)|chatgpt|codex|o\d)")


class _Count(NamedTuple):
    tokens: int
    estimated_tokens: int
    is_passing: bool


async def count_tokens(draft: Draft) -> None:
    turn, target = draft.turn, draft.target
    # Chat Completions has no deferred tools, and a bridge to another protocol sends them in full.
    defers = turn.adapter.name != "chat" and target.speaks(turn.adapter.name)
    deferred = deferred_tools(turn.request.body.get("tools")) if defers else {}
    draft.meter = Meter(turn.reader.count, target.profile.vision, defers, deferred)
    system_tokens, _ = await _counted(
        draft, turn.system_messages, lambda item: draft.meter.tokens(turn.adapter.read(item))
    )
    draft.tool_tokens, draft.tools_key = await _counted(
        draft, turn.request.tools, lambda part: tool_tokens(draft.meter.shown(part), draft.meter.count)
    )
    draft.fixed_tokens = _REPLY_PRIMER + system_tokens + draft.tool_tokens
    if turn.history.totals.metered:
        draft.path = await _recounted(draft)
    draft.limits = limits_for(draft, draft.previous)
    draft.budget = draft.limits.tokens + draft.fixed_tokens


async def _counted(draft: Draft, parts: list[Any], tokens_of: Callable[[Any], int]) -> tuple[int, Hashable]:
    """Their tokens, and the key that those are kept under."""
    turn, counts = draft.turn, draft.services.counts
    if not parts:
        return 0, None

    def count() -> int:
        jsonio.check_depth([parts])
        return sum(map(tokens_of, parts))

    try:
        spelt = jsonio.dumps(parts)
        key = turn.asked.caller.tenant, turn.adapter.name, draft.meter.defers_tools, xxh3_128_intdigest(spelt, _SEED)
        tokens: int | None = counts.get(key)
        if tokens is None:
            tokens = counts[key] = await run_sized(count, analyses=spelt)
    except ValueError as error:
        raise invalid(turn.adapter.field, f"has a system message or tool that is not valid: {error}") from None
    return tokens, key


async def _recounted(draft: Draft) -> Path:
    turn, meter, previous, path, kept = draft.turn, draft.meter, draft.previous, draft.path, draft.services.counts
    first = max(previous.start, min(previous.cut, len(path) - _MOST_RECOUNTED))
    messages = [path[index] for index in turn.history.totals.metered if index >= first or index in previous.pins]
    if not messages:
        return path

    rules = hash((turn.asked.caller.tenant, turn.adapter.name, meter.vision, meter.defers_tools, *meter.deferred))
    counts: dict[Message, _Count | None] = {message: kept.get((rules, message.fingerprint)) for message in messages}
    unknown = [message for message, count in counts.items() if count is None]
    if unknown:
        fresh = await run_sized(lambda: [_count(turn, message, meter) for message in unknown], analyses=unknown)
        for message, counted in zip(unknown, fresh, strict=True):
            counts[message] = kept[rules, message.fingerprint] = counted

    # A tool's result is a user message to the provider, and clears a passing system message like any other.
    clearing = (one.index for one in reversed(path) if one.role not in (Role.SYSTEM, Role.ASSISTANT))
    cleared_before = next(clearing, 0)
    recounted = list(path)
    for message, count in counts.items():
        if count and count.is_passing and message.index < cleared_before:
            recounted[message.index] = replace(message, tokens=MESSAGE_OVERHEAD)
        elif count and count.tokens != message.tokens:
            recounted[message.index] = replace(message, tokens=count.tokens, estimated_tokens=count.estimated_tokens)
    return tuple(recounted)


def _count(turn: ResolvedTurn, message: Message, meter: Meter) -> _Count:
    content = turn.adapter.read(turn.item(message.index))
    measured = meter.measured(content)
    if message.role is Role.SYSTEM:
        return _Count(measured.tokens(meter.count), measured.estimated_tokens(), content.is_passing)
    # Only the estimates differ, so its text need not be counted again.
    estimated = measured.estimated_tokens()
    return _Count(message.tokens - message.estimated_tokens + estimated, estimated, is_passing=False)


def limits_for(draft: Draft, previous: Checkpoint) -> Limits:
    """Beside the system prompt, the tools, and the inserts that do not last."""
    turn, profile, path, route = draft.turn, draft.profile, draft.path, draft.target.route
    fixed_tokens = draft.fixed_tokens + draft.checkpoint.tokens_set_aside()
    reserved = reserved_for_reply(draft)
    window = profile.room(reserved, None)
    is_auto, wish = is_auto_for(route, profile), wish_of(route, profile)
    wished = profile.room(reserved, wish).budget if wish else window.budget
    if turn.request.json_mode:
        fixed_tokens += JSON_NOTE_TOKENS
    most = window.budget - fixed_tokens
    room, loaded = most, 0
    if wished < window.budget:
        # Tools that were loaded are as far beyond the proxy's reach as those that the request defines.
        loaded = sum(previous.tokens_of(path[at]) for at, pin in previous.pins.items() if pin.reason is Reason.EFFECT)
        room = min(max(wished - fixed_tokens, wished // 2 + loaded), most)
    shared = min(room - loaded, budget.AUTO_ROOM if is_auto else UNLIMITED)
    tool_traffic = any(message.role in RESULT_ROLES for message in turn.path[-_RECENT_MESSAGES:])

    summary_tokens, extra_summary_tokens = summary_size(route, shared), 0
    if is_auto and tool_traffic and route.summary.max_tokens is None:
        summary_tokens = min(summary_tokens, budget.AUTO_AGENT_SUMMARY)
    elif summary_grows(route) and not tool_traffic:
        extra_summary_tokens = budget.extra_summary_share(shared, turn.history.totals.tokens_in(path, previous.start))
    recall_tokens = route.recall.max_tokens
    if recall_tokens is None:
        recall_tokens = min(
            budget.recall_share(shared, tool_traffic), _affordable(draft, room) if is_auto else UNLIMITED
        )
    pin_tokens = route.pin.max_tokens
    if pin_tokens is None:
        pin_tokens = min(wished, fixed_tokens + budget.AUTO_ROOM if is_auto else UNLIMITED) // 4
    compress_to = route.compression.compress_to
    if tool_traffic and room < most and "compress_to" not in route.compression.model_fields_set:
        compress_to = budget.agent_compress_to(shared, compress_to)
    stands_alone = route.compression.max_messages and placement_for(draft) in ("system", "developer")

    return Limits(
        tokens=room,
        ceiling=window.ceiling - fixed_tokens,
        leeway=most - room,
        passes_wish=room > wished - fixed_tokens,
        messages=route.compression.max_messages or UNLIMITED,
        system_messages=turn.adapter.count_messages(turn.system_messages),
        summary_is_message=turn.adapter.summary_is_message and bool(stands_alone),
        compress_to=0 if draft.folds_all else compress_to,
        keeps=budget.AUTO_KEEPS if is_auto else None,
        summary_tokens=summary_tokens,
        extra_summary_tokens=extra_summary_tokens,
        trail_tokens=budget.trail_share(summary_tokens) if tool_traffic and pin_tokens else 0,
        recall_tokens=recall_tokens,
        pin_tokens=pin_tokens,
        excerpted=frozenset(draft.checkpoint.of(Excerpt)),
        folds_all=draft.folds_all,
    )


def summary_size(route: Route, room: int) -> int:
    configured = route.summary.max_tokens
    return budget.summary_share(room) if configured is None else min(configured, max(room // 2, 0))


def summary_grows(route: Route) -> bool:
    """Whether a chat's summary may take the room of recall."""
    return route.summary.max_tokens is None and route.recall.max_tokens == 0


def is_auto_for(route: Route, profile: ModelProfile) -> bool:
    """With no price there is nothing to save, so `auto` is the window."""
    return route.compression.max_tokens == "auto" and profile.prices is not None and profile.prices.input > 0


def wish_of(route: Route, profile: ModelProfile) -> int | None:
    """The size that a route's prompts are kept under, to save money."""
    if profile.tier and is_auto_for(route, profile):
        return int(profile.tier.above * (1 - budget.MARGIN))
    return route.compression.fixed_limit


def _affordable(draft: Draft, room: int) -> int:
    """The most tokens to recall, where a history is folded only to save money."""
    prices, history = draft.profile.prices, draft.turn.history
    tokens = history.totals.tokens_in(draft.path, 0)
    if (
        not (prices and prices.cache_write)
        or tokens > room
        or draft.target.route.compression.max_messages
        or has_memory(draft.target.route)
    ):
        return UNLIMITED
    return budget.affordable_recall(tokens, read_price=prices.cache_read, write_price=prices.cache_write)


def reserved_for_reply(draft: Draft) -> int | None:
    reply_tokens = draft.target.route.compression.reply_tokens
    return budget.reserved_for_reply(draft.profile.window, draft.turn.request.max_tokens, reply_tokens)


def window_room(draft: Draft) -> budget.PromptRoom:
    """What the window allows, whatever `compression.max_tokens` says."""
    return draft.profile.room(reserved_for_reply(draft), None)


def placement_for(draft: Draft) -> str:
    """Where the summary goes, as `place_summary` in protocols/base.py names it."""
    turn, target, profile = draft.turn, draft.target, draft.profile
    configured = target.route.summary.placement
    if Quirk.NO_SYSTEM in profile.quirks or configured == "user":
        return "user"
    leading = list(filter(is_words, turn.system_messages))
    if leading and configured == "merged":
        return "merged"
    if leading and (Quirk.ONE_SYSTEM in profile.quirks or (configured == "auto" and not _reads_several(target))):
        return "joined"
    later = (index for index in reversed(turn.history.totals.metered) if turn.path[index].role is Role.SYSTEM)
    own = [*turn.system_messages, *map(turn.item, islice(later, 1))]
    refuses_system = is_chatgpt(target)
    return "developer" if refuses_system or any(one.get("role") == "developer" for one in own) else "system"


def is_chatgpt(target: Target) -> bool:
    return target.place.startswith(_CHATGPT)


def _reads_several(target: Target) -> bool:
    """Whether the model is known to read every system message. Any server may answer to the name of a GPT."""
    is_at_openai = target.place.startswith((_OPENAI, _CHATGPT)) or target.traits.api is Api.AZURE
    return target.profile.family is FAMILIES["claude"] or (is_at_openai and bool(_OPENAIS_OWN.match(target.model)))


def too_large(error: CannotFitError, draft: Draft) -> ContextLengthError:
    turn, route = draft.turn, draft.target.route
    fixed_tokens = draft.fixed_tokens + draft.checkpoint.tokens_set_aside()
    if error.unit == "messages":
        text = (
            f"The request cannot be folded below {error.needed} messages, and the route '{route.name}' has "
            f"compression.max_messages: {error.allowed}. Raise it, or send fewer system messages or parallel calls."
        )
    else:
        scale = (
            draft.profile.measured_scale or 1
        )  # so that the figures are in the provider's tokens, where those are known
        system, latest = round(fixed_tokens * scale), round(error.needed * scale)
        allowed = round((fixed_tokens + error.allowed) * scale)
        text = (
            f"The prompt is too long: what must be kept word for word takes {system + latest} tokens ({system} in "
            f"system messages and tools, {latest} in the latest turn). The route '{route.name}' allows {allowed}, with "
            f"{_describe_window(draft)}. Shorten those, or use a route with a larger window."
        )
        if error.needed > error.allowed > 0 and route.compression.long_message == "refuse":
            text += " With compression.long_message: excerpt, the model would get a part of a message that is too long."
    original_tokens = draft.fixed_tokens + draft.unloaded_tokens + total_tokens(turn.path[turn.history.superseded :])
    return ContextLengthError(text, turn.adapter.field, original_tokens=original_tokens)


def _describe_window(draft: Draft) -> str:
    window = draft.profile.named_window
    assert window, "only a window that is known gets a request refused"
    if draft.turn.request.max_tokens and not window.input_only:
        reserve = window.reserve(reserved_for_reply(draft))
        return f"a window of {window.tokens} tokens, {reserve} of them kept for the reply"
    return f"a window of {window.tokens} tokens"
