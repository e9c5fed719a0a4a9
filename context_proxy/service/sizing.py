"""A turn's limits on one target."""

from functools import lru_cache

from cachetools import LRUCache

from context_proxy.concurrency.background import HEAVY_BYTES, compute
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.content import RESULTS, Count
from context_proxy.history.messages import Message
from context_proxy.planning import budget
from context_proxy.planning.budget import UNLIMITED, Limits
from context_proxy.planning.planner import CannotFitError, Measure
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.service.turn import Turn
from context_proxy.text import jsonio

_REPLY_PRIMER = 3
_TRAFFIC_WINDOW = 64  # messages


class Sizing:
    def __init__(self, count: Count) -> None:
        self._count = count
        self._fixed: LRUCache[tuple[str, int], int] = LRUCache(4096)

    async def fixed(self, turn: Turn) -> int:
        """The tokens of the system messages and tools, which an agent sends again at every step."""
        try:
            spelt = jsonio.dumps([turn.call.adapter.name, turn.system_messages, turn.request.tools])
            key = turn.call.caller.tenant, hash(spelt)
            if (tokens := self._fixed.get(key)) is None:
                tokens = self._fixed[key] = await compute(len(spelt) > HEAVY_BYTES, lambda: self._count_fixed(turn))
        except ValueError as error:
            raise invalid(turn.call.adapter.field, f"has a system message or tool that is not valid: {error}") from None
        return tokens

    def measure(self, turn: Turn, path: list[Message]) -> Measure:
        """`path` is the turn's history, or that and its reply."""
        adapter = turn.call.adapter
        item = lru_cache(8)(lambda index: turn.item(index) if index < len(turn.path) else path[index].item())
        return lambda index, keep: adapter.read(adapter.shorten(item(index), keep)).tokens(self._count)

    def _count_fixed(self, turn: Turn) -> int:
        jsonio.check_depth([turn.system_messages, turn.request.tools])
        tokens = sum(turn.call.adapter.read(item).tokens(self._count) for item in turn.system_messages)
        # Providers spell tools out at more length than compact JSON takes.
        tools = sum(self._count(jsonio.dumps(part).decode()) * 6 // 5 + 16 for part in turn.request.tools)
        return _REPLY_PRIMER + tokens + tools


def limits_for(turn: Turn, target: Target, knowledge: ModelProfile, fixed: int) -> Limits:
    route, adapter = target.route, turn.call.adapter
    cap = route.compression.max_tokens
    whole, ceiling = knowledge.room(turn.request.max_tokens, cap)
    room = whole - fixed
    tool_traffic = any(node.role in RESULTS for node in turn.path[-_TRAFFIC_WINDOW:])
    placement = knowledge.placement(route.summary.placement)
    stands_alone = placement == "system" or (placement == "merged" and not turn.system_messages)
    summary, recall = route.summary.max_tokens, route.recall.max_tokens
    return Limits(
        tokens=room,
        ceiling=ceiling - fixed,
        messages=route.compression.max_messages or UNLIMITED,
        system_messages=adapter.count_messages(turn.system_messages),
        summary_is_message=adapter.summary_is_message and stands_alone,
        compress_to=route.compression.compress_to,
        summary=budget.summary_share(room) if summary is None else min(summary, max(room // 2, 0)),
        recall=budget.recall_share(room, tool_traffic) if recall is None else recall,
    )


def too_large(error: CannotFitError, turn: Turn, target: Target, knowledge: ModelProfile, fixed: int) -> ProxyError:
    route, window, scale = target.route, knowledge.named, (knowledge.measured and knowledge.scale) or 1
    if error.unit == "messages":
        text = (
            f"The request cannot be folded below {error.needed} messages, and the route '{route.name}' has "
            f"compression.max_messages: {error.allowed}. Raise it, or send fewer system messages or parallel calls."
        )
    else:
        sources = [f"a window of {window.tokens} tokens"] if window else []
        if window and turn.request.max_tokens and not window.input_only:
            sources[0] += f", {window.reserve(turn.request.max_tokens)} of them kept for the reply"
        sources += [f"compression.max_tokens: {route.compression.max_tokens}"] if route.compression.max_tokens else []
        system, latest, allowed = (round(tokens * scale) for tokens in (fixed, error.needed, fixed + error.allowed))
        text = (
            f"The prompt is too long: what must be kept word for word takes {system + latest} tokens ({system} in "
            f"system messages and tools, {latest} in the latest turn). The route '{route.name}' allows {allowed}, with "
            f"{' and '.join(sources)}. Shorten those, or use a route with a larger window."
        )
    return ProxyError(400, "context_length_exceeded", text, turn.call.adapter.field)
