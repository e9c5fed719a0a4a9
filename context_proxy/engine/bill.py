"""What a request cost, against what it would have cost with no proxy.

Where the provider reports a count, that is what was forwarded. The original is that of the request before, and what the
history has gained since: so what the provider once counted is not estimated again after it has been folded.

The bill without the proxy is one that nobody got, so it has to assume how much would have been cached. It assumes only
what the provider was seen to do. Each prompt shares a start with the one before. If the provider read most of that from
its cache, it would have read the whole of the previous request's original too. If not, it would have read no more than
it did. A prompt that shares too little to tell, as after a compression, goes by the last one that could.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from context_proxy.history.conversation import Bill, RequestRecord
from context_proxy.history.exchange import Exchange, encode_exchange
from context_proxy.history.message import Path, last_id, total_tokens
from context_proxy.immutable import replace
from context_proxy.planning.budget import UNLIMITED, calibrate, looks_truncated
from context_proxy.planning.checkpoint import TOOLS, Cause, encode_checkpoint
from context_proxy.prompt.auto import has_expired, helper_prices
from context_proxy.prompt.draft import Answered, Draft
from context_proxy.prompt.observe import packed
from context_proxy.prompt.render import marks_for
from context_proxy.protocols.base import Usage
from context_proxy.protocols.cache_marks import Marks
from context_proxy.providers.model_profile import CACHE_MINIMUM, Prices
from context_proxy.settings.schema import has_summariser

_TELLING_TOKENS = 256  # of history; providers cache in blocks of up to 128

# The script of a prompt is judged from the openings of its last messages.
_SAMPLE_MESSAGES = 8
_SAMPLE_BYTES = 2000


class Caching(NamedTuple):
    """What a turn's first prompt shares with the request before, in the proxy's own tokens."""

    shared: int
    shared_without_proxy: int
    was_seen: bool  # the provider caches this conversation's history, by the latest request that could show it
    applies: bool  # and so it is taken to have for this one


class _RoundUsage(NamedTuple):
    """One round, in the provider's tokens."""

    prompt: int
    cached: int
    written: int
    output: int
    is_estimate: bool
    ratio: float  # of `prompt` to the proxy's own count
    billed_prompt: int  # more than `prompt` if the provider ran tools of its own
    billed_cached: int

    def dollars(self, prices: Prices) -> float:
        prompt = prices.prompt(self.billed_prompt, cached=self.billed_cached, written=self.written)
        return prompt + self.output * prices.output


def is_truncated(draft: Draft, usage: Usage) -> bool:
    """Whether the provider counted so few tokens that it must have dropped part of the prompt."""
    counted, reported = draft.forwarded_tokens, _prompt_size(draft, usage) or 0
    if usage.was_cleared or not looks_truncated(counted=counted, reported=reported, latin_script=True):
        return False  # by the stricter of the two tests
    sample = b"".join(message.payload[:_SAMPLE_BYTES] for message in draft.turn.path[-_SAMPLE_MESSAGES:])
    mostly_one_byte_characters = len(sample.decode("utf-8", "replace")) > 0.9 * len(sample)
    return _is_text_only(draft) and looks_truncated(
        counted=counted, reported=reported, latin_script=mostly_one_byte_characters
    )


def request_record(
    rounds: Sequence[Answered], exchange: Exchange | None, path: Path, shadow: Draft | None, *, now: float
) -> tuple[RequestRecord, Exchange | None]:
    """Most requests have one round. The record shows the last one's prompt, and its dollars count them all.

    `path` ends with the reply. The exchange comes back with the figures of its rounds. An observed request has a
    `shadow`.
    """
    first, draft = rounds[0], rounds[-1].draft
    turn, scale = draft.turn, draft.profile.scale
    reported = _prompt_size(draft, first.reply.usage)
    is_comparable = first.draft.target is draft.target and not first.reply.usage.was_cleared
    if reported and is_comparable and _is_text_only(first.draft):
        scale = calibrate(scale, counted=first.draft.forwarded_tokens, reported=reported)

    caching = _caching(first, now)
    outputs = [one.output_tokens for one in exchange.rounds] if exchange else [total_tokens(path[len(turn.path) :])]
    calls = _calls(rounds, outputs, caching)
    last, original = calls[-1], _original(first.draft, calls[0])
    prices, cost, saved = draft.profile.prices_at(last.billed_prompt), None, None
    if prices:
        cost = 0.0
        for one, call in zip(rounds, calls, strict=True):
            cost += call.dollars(
                (one.draft.profile.prices_at(call.billed_prompt) or prices).charged_for(one.reply.usage)
            )
        direct = _without_proxy(first.draft, calls, caching, original)
        direct_prices = draft.profile.prices_at(direct.billed_prompt) or prices
        saved = direct.dollars(direct_prices.charged_for(first.reply.usage)) - cost
        prices = prices.charged_for(first.reply.usage)
    if exchange:
        exchange = _with_figures(exchange, calls)

    causes = draft.causes
    for one, call in zip(rounds, calls, strict=True):
        if call.is_estimate and one.reply.usage.prompt:
            causes += (Cause.COUNT_TOO_LOW if is_truncated(one.draft, one.reply.usage) else Cause.COUNT_HAS_MORE,)
    record = RequestRecord(
        id=turn.asked.id,
        time=now,
        route=draft.target.name,
        protocol=turn.adapter.name,
        action=draft.action,
        compression=draft.is_compression,
        last_message=last_id(turn.path, turn.adapter.name),
        length=len(turn.path),
        reply=last_id(path, turn.adapter.name),
        system_id=turn.system_prompt.id,
        # Scaling and margins make an unlimited budget somewhat smaller.
        budget=round(draft.budget * max(draft.profile.scale or 1, 1)) if draft.budget < UNLIMITED // 8 else None,
        original_tokens=original,
        forwarded_tokens=last.prompt,
        cached_tokens=last.cached,
        saved_dollars=saved,
        checkpoint=encode_checkpoint(replace(draft.checkpoint, scale=scale, causes=causes)),
        exchange=encode_exchange(exchange) if exchange else b"",
        bill=Bill(
            model=draft.target.litellm_model,
            prices=prices.per_million() if prices else None,
            dollars=cost,
            output_tokens=sum(call.output for call in calls),
            is_estimate=any(call.is_estimate for call in calls),
            caches_history=caching.was_seen,
            counted_original=draft.original_tokens,
            counted_forwarded=draft.forwarded_tokens,
            priced_as=draft.profile.priced_as,
            lacks_a_price=draft.is_compression and _has_unpriced_helper(draft),
            shadow=packed(shadow, caches_history=caching.was_seen or _is_marked(shadow)) if shadow else (),
            would_save=_would_save(shadow, first, calls[0], caching, now) if shadow else 0,
        ),
    )
    return record, exchange


def cacheable_prefix(draft: Draft, now: float) -> int:
    """The tokens that a provider with a cache would read from it."""
    return 0 if has_expired(draft, now) else _shared_prefixes(draft)[0]


def _original(draft: Draft, call: _RoundUsage) -> int:
    """The provider's count of the whole history, as far as it is known."""
    before = draft.previous_request
    if not draft.checkpoint.changes_prompt or not before or before.is_estimate or not draft.previous.length:
        return round(draft.original_tokens * call.ratio)
    gained = draft.original_tokens - before.counted_original
    if not call.is_estimate and draft.forwarded_tokens - before.counted_forwarded == gained:
        return before.original_tokens + call.prompt - before.forwarded_tokens  # the prompt has gained just that
    return max(before.original_tokens + round(gained * call.ratio), 0)


def _has_unpriced_helper(draft: Draft) -> bool:
    route = draft.target.route
    helpers = [
        route.summary.route if has_summariser(route) else None,
        route.recall.notes_route,
        route.recall.query_route,
    ]
    return any(helper_prices(draft, name) is None for name in helpers)


def _calls(rounds: Sequence[Answered], outputs: Sequence[int], caching: Caching) -> list[_RoundUsage]:
    """`outputs` are the proxy's own counts of the replies."""
    shared = [caching.shared]
    for before, one in pairwise(rounds):
        is_extended = one.draft.checkpoint == before.draft.checkpoint
        shared.append(_cacheable(before.draft.forwarded_tokens if is_extended else one.draft.fixed_tokens))
    return [_call(one, output, tokens, caching) for one, output, tokens in zip(rounds, outputs, shared, strict=True)]


def _call(answered: Answered, output: int, shared: int, caching: Caching) -> _RoundUsage:
    draft, usage = answered.draft, answered.reply.usage
    reported = None if is_truncated(draft, usage) else _prompt_size(draft, usage)
    ratio = reported / draft.forwarded_tokens if reported else draft.profile.scale or 1
    prompt = reported or round(draft.forwarded_tokens * ratio)
    cached = usage.cached or 0
    if not usage.prompt and usage.cached is None and caching.applies:
        cached = round(shared * ratio)
    written = usage.cache_written or 0  # a provider that charges for writes reports them
    if not usage.prompt and usage.cache_written is None and caching.was_seen and prompt >= CACHE_MINIMUM:
        written = max(prompt - cached, 0)
    return _RoundUsage(
        prompt=prompt,
        cached=min(cached, prompt),
        written=written,
        output=usage.completion or output,
        is_estimate=not reported,
        ratio=ratio,
        billed_prompt=usage.prompt or prompt,
        billed_cached=cached,
    )


def _caching(first: Answered, now: float) -> Caching:
    draft, usage, before = first.draft, first.reply.usage, first.draft.previous_request
    shared, shared_without_proxy = _shared_prefixes(draft)
    was_seen = bool(before and before.bill and before.bill.caches_history)
    is_fresh = not has_expired(draft, now)
    if not usage.prompt and usage.cached is None:
        return Caching(shared, shared_without_proxy, was_seen, applies=was_seen and is_fresh)

    # Some clients mark only their system prompt for caching, so only what lies after that tells.
    ratio = usage.prompt / draft.forwarded_tokens if usage.prompt else 1
    read = (usage.cached or 0) / ratio - draft.fixed_tokens
    written = (usage.cache_written or 0) / ratio
    if _is_telling(draft, shared):
        is_hit = read >= (shared - draft.fixed_tokens) / 2
        return Caching(shared, shared_without_proxy, was_seen=is_hit or (was_seen and not is_fresh), applies=is_hit)
    was_seen = was_seen or read + written >= _TELLING_TOKENS
    return Caching(shared, shared_without_proxy, was_seen, applies=was_seen and is_fresh)


def _is_telling(draft: Draft, shared: int) -> bool:
    """What a compression leaves unchanged may end at no breakpoint, so a miss then is the proxy's doing."""
    return shared - draft.fixed_tokens >= _TELLING_TOKENS and not draft.is_compression


def _without_proxy(draft: Draft, calls: Sequence[_RoundUsage], caching: Caching, original: int) -> _RoundUsage:
    """The first round with the whole history for its prompt, and the last one's reply."""
    call, before = calls[0], draft.previous_request
    added = original - call.prompt
    call = call._replace(output=calls[-1].output, billed_prompt=call.billed_prompt + added)
    if draft.most_cached_without_proxy is not None:
        cached = min(round(draft.most_cached_without_proxy * call.ratio), call.cached)
        return call._replace(billed_cached=cached, written=0)
    more_cached = 0
    if before and caching.applies and caching.shared_without_proxy != caching.shared:
        # What the provider missed of a shared history, such as its last block, it would have missed anyway.
        shared = before.forwarded_tokens * caching.shared / before.counted_forwarded
        missed = max(shared - call.cached, 0) if _is_telling(draft, caching.shared) else 0
        whole = before.original_tokens * caching.shared_without_proxy / before.counted_original
        more_cached = max(round(whole - missed) - call.cached, 0)
    more_written = added - more_cached if caching.was_seen and call.written else 0
    return call._replace(billed_cached=call.billed_cached + more_cached, written=max(call.written + more_written, 0))


def _would_save(shadow: Draft, sent: Answered, call: _RoundUsage, caching: Caching, now: float) -> float:
    """The shadow's prompt is taken to be cached as the observed one was, or else as the proxy's marks would have it."""
    prompt, before = round(shadow.forwarded_tokens * call.ratio), shadow.previous_request
    billed = call.billed_prompt - call.prompt + prompt
    prices, shadow_prices = sent.draft.profile.prices_at(call.billed_prompt), shadow.profile.prices_at(billed)
    is_alike = not (shadow.checkpoint.changes_prompt or shadow.previous.changes_prompt or _is_marked(shadow))
    if is_alike or not (prices and shadow_prices):
        return 0 - shadow.assumed_dollars
    prefix = cacheable_prefix(shadow, now)
    if prefix <= shadow.fixed_tokens and shadow.checkpoint.summary.placement in ("joined", "merged"):
        prefix = _cacheable(min(prefix, shadow.tool_tokens))  # a new summary changes the system message
    shared = round(prefix * call.ratio)
    cached = min(shared, call.cached)
    if caching.applies:  # what the provider missed, such as its last block, it would have missed anyway
        cached = max(shared - max(round(caching.shared * call.ratio) - call.cached, 0), 0)
    elif _is_marked(shadow) and before and before.bill and before.bill.caches_history:
        cached = shared
    writes_history = _is_marked(shadow) or (caching.was_seen and call.written)
    planned = call._replace(
        billed_prompt=billed,
        billed_cached=call.billed_cached - call.cached + cached,
        written=prompt - cached if writes_history else call.written,
    )
    usage = sent.reply.usage
    spared = call.dollars(prices.charged_for(usage)) - planned.dollars(shadow_prices.charged_for(usage))
    return spared - shadow.assumed_dollars


def _is_marked(shadow: Draft) -> bool:
    return marks_for(shadow) is Marks.ANTHROPIC


def _with_figures(exchange: Exchange, calls: Sequence[_RoundUsage]) -> Exchange:
    rounds = (
        one._replace(input_tokens=call.prompt, cached_tokens=call.cached, output_tokens=call.output)
        for one, call in zip(exchange.rounds, calls, strict=True)
    )
    return exchange._replace(rounds=tuple(rounds))


def _shared_prefixes(draft: Draft) -> tuple[int, int]:
    """The tokens that this prompt shares with the one before, if enough to cache; and the same for the originals."""
    before = draft.previous_request
    if not before or before.system_id != draft.turn.system_prompt.id:
        return 0, 0
    original = draft.fixed_tokens + draft.unloaded_tokens + draft.previous.original_tokens
    return (
        _cacheable(min(_unchanged_prefix(draft), before.counted_forwarded)),
        _cacheable(min(original, before.counted_original)),
    )


def _prompt_size(draft: Draft, usage: Usage) -> int | None:
    """The provider's count of what was forwarded. None if it has counted text of its own with it."""
    request = draft.turn.request
    if request.continues_thread or "web_search_options" in request.body:
        return None
    return usage.prompt_size


def _is_text_only(draft: Draft) -> bool:
    turn, checkpoint = draft.turn, draft.checkpoint
    kept = (index for index in turn.history.totals.metered if index >= checkpoint.cut or index in checkpoint.pins)
    return not any(turn.path[index].estimated_tokens for index in kept)


def _cacheable(prefix_tokens: int) -> int:
    return prefix_tokens if prefix_tokens >= CACHE_MINIMUM else 0


def _unchanged_prefix(draft: Draft) -> int:
    """How many of the forwarded tokens also opened the previous request."""
    after = draft.checkpoint
    first_change = after.first_change(draft.previous)
    if first_change < 0:
        return 0 if first_change == TOOLS else draft.fixed_tokens  # tools come first of all
    later = [index for index in after.pins if index >= first_change]
    later += range(max(first_change, after.cut), len(draft.path))
    return draft.forwarded_tokens - sum(after.tokens_of(draft.path[index]) for index in later)
