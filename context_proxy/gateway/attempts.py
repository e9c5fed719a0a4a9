"""Gets a provider to answer a turn.

The turn is prepared for its route and sent. If the provider refuses it for a reason that the proxy can put right, such
as a smaller window than was thought, it is prepared and sent again. If the route is down, the same is done for each of
its fallbacks. The client sees only the last attempt.

A turn in which the model uses the recall tool is forwarded once for each round. A round starts with the route that
answered the one before.
"""

import time
from collections.abc import Callable
from copy import copy
from typing import Self

from msgspec import Struct

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.engine import OpenTurn
from context_proxy.errors import ContextLengthError, ProxyError
from context_proxy.gateway.relay import Relay, ResponseWriter, context_headers, start_stream
from context_proxy.immutable import replace
from context_proxy.prompt.draft import Draft
from context_proxy.protocols.base import StreamAssembler
from context_proxy.protocols.media import count_images
from context_proxy.providers.discovery import ModelProfiles
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import (
    BrokenRule,
    Overflow,
    Quirk,
    Refusal,
    RefusedFields,
    TooManyBytes,
    TooManyImages,
    may_be_refusal,
    read_refusal,
    read_refused_fields,
)
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Target, UpstreamResponse
from context_proxy.telemetry.logs import DegradedMode, Observer, RequestTrace
from context_proxy.text import jsonio

_MOST_ATTEMPTS = 7  # on one route
_WORTH_A_FALLBACK = (401, 402, 403, 404, 408, 429)  # besides 5xx
_INVALID_REQUEST = (400, 422)


class Attempt(Struct, frozen=True):
    """One call to a provider."""

    draft: Draft
    response: UpstreamResponse
    relay: Relay | None = None  # for a stream
    refusal: Refusal | RefusedFields | None = None

    @property
    def failed(self) -> bool:
        return self.response.status != 200 or bool(self.relay and self.relay.refusal)

    def reason_for_fallback(self) -> str | None:
        """None if it was answered, or if another provider would refuse the request too."""
        status = self.response.status
        if status == 200:
            return "its stream opened with an error" if self.failed else None
        if (
            status >= 500
            or status in _WORTH_A_FALLBACK
            or isinstance(self.refusal, Overflow | TooManyImages | TooManyBytes)
        ):
            return f"it answered {status}"
        return None


class Attempts:
    """The attempts of one turn. The latest stays open until the next is sent, or the `async with` block ends."""

    def __init__(
        self,
        turn: OpenTurn,
        target: Target,
        writer: ResponseWriter,
        trace: RequestTrace,
        *,
        assembler_for: Callable[[Draft], StreamAssembler],
        providers: Providers,
        profiles: ModelProfiles,
        observer: Observer,
    ) -> None:
        self._turn = turn
        self._target = target
        self._fallbacks = list(target.route.fallbacks)  # still to be tried
        self._profile: ModelProfile | None = None  # under which the target last answered
        self._assembler_for = assembler_for
        self._writer = writer
        self._trace = trace
        self._providers = providers
        self._profiles = profiles
        self._observer = observer
        self._open: UpstreamResponse | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def _close(self) -> None:
        response, self._open = self._open, None
        if response and response.close:
            await response.close()

    async def send(self) -> Attempt:
        """The last attempt of a round, answered or not. Nothing of it but keep-alives has reached the client yet."""
        await self._close()
        while self._fallbacks:
            target = self._target
            try:
                attempt = await self._try_route(target)
            except ProxyError as error:
                if error.code == "invalid_request":
                    raise
                reason = error.code
            else:
                found = attempt.reason_for_fallback()
                if found is None:
                    return attempt
                reason = found
            await self._close()
            fallback = self._fallbacks.pop(0)
            self._observer.degraded(DegradedMode.FALLBACK, target.route.name, f"{reason}, so '{fallback}' is tried.")
            self._target, self._profile = self._providers.resolve(fallback), None
            self._trace.route = self._target.route.name
        return await self._try_route(self._target)

    async def _try_route(self, target: Target) -> Attempt:
        first = attempt = await self._first_attempt(target)
        for _ in range(_MOST_ATTEMPTS - 1):
            draft = await self._draft_after(attempt)
            if draft is None:
                break
            await self._close()
            attempt = await self._send(draft)
            if draft.profile.from_echo:
                break  # the caller's own words are worth one retry, but no search for a size that fits

        if attempt is not first and not attempt.failed:
            # The size of media is itself a guess, so a refusal of a prompt with media says little of the window.
            has_media = any(message.estimated_tokens for message in self._turn.resolved.path)
            await self._profiles.confirm(
                target, refused=first.draft.profile, answered=attempt.draft.profile, keep_guess=not has_media
            )
        self._profile = attempt.draft.profile
        return attempt

    async def _first_attempt(self, target: Target) -> Attempt:
        """A refusal may be one that another replica has already learned from."""
        attempt = await self._send(await self._turn.prepare(target, self._profile))
        if attempt.refusal is None:
            return attempt
        profile = await self._profiles.refreshed(target, attempt.draft.profile)
        if profile == attempt.draft.profile:
            return attempt
        await self._close()
        return await self._send(await self._turn.prepare(target, profile))

    async def _draft_after(self, attempt: Attempt) -> Draft | None:
        """A different draft that meets the attempt's refusal, if there is one."""
        draft, refusal = attempt.draft, attempt.refusal
        if isinstance(refusal, RefusedFields):  # the body stays as it is, since the bridge changes these fields
            again = copy(draft)
            again.profile = draft.profile.after_refused_fields(refusal)
            return again
        if isinstance(refusal, Overflow):
            again = await self._draft_smaller(draft, refusal)
        elif isinstance(refusal, TooManyImages | TooManyBytes):
            again = await self._draft_lighter(draft, refusal)
        elif refusal and draft.is_changed:
            again = await self._draft_by_the_rule(draft, refusal)
        else:
            return None  # a rule that is broken in a request which went as it came is the client's to keep
        return None if again.body == draft.body else again

    async def _draft_smaller(self, draft: Draft, overflow: Overflow) -> Draft:
        profile = draft.profile.after_overflow(overflow, forwarded=draft.forwarded_tokens, max_tokens=draft.max_tokens)
        try:
            return await self._turn.prepare(draft.target, profile)
        except ContextLengthError:
            if overflow.echoed:
                return draft  # the client gets the provider's own error, which may be about something else
            raise

    async def _draft_lighter(self, draft: Draft, refusal: TooManyImages | TooManyBytes) -> Draft:
        asked = self._turn.resolved.asked
        if isinstance(refusal, TooManyImages):
            listed = draft.body.get(asked.adapter.field)
            images = await run_sized(lambda: count_images(jsonio.expanded(listed)), parses=asked.body_bytes)
            profile = draft.profile.after_too_many_images(refusal, sent=images)
        else:
            size = await run_sized(lambda: sum(map(len, jsonio.pieces(draft.body))), parses=asked.body_bytes)
            profile = draft.profile.after_too_many_bytes(refusal, sent=size)
        return await self._turn.prepare(draft.target, profile)

    async def _draft_by_the_rule(self, draft: Draft, refusal: BrokenRule) -> Draft:
        again = await self._turn.prepare(draft.target, draft.profile.after_broken_rule(refusal))
        if again.body == draft.body:
            # With no system message to merge the summary into, the first remedy changes nothing. Go on to the second.
            again = await self._turn.prepare(draft.target, again.profile.after_broken_rule(refusal))
        return again

    async def _send(self, draft: Draft) -> Attempt:
        asked = self._turn.resolved.asked
        started = time.perf_counter()
        try:
            endpoint = "compact" if asked.compacts else asked.adapter.name
            target = replace(draft.target, profile=draft.profile) if self._is_bridged(draft) else draft.target
            response = self._open = await self._providers.send(target, endpoint, draft.body, asked.caller)
            if response.chunks is not None:
                return await self._open_stream(draft, response, Relay(response.chunks, self._assembler_for(draft)))
            if response.status == 200:
                return Attempt(draft, response)
            return Attempt(draft, response, refusal=await self._read_refusal(draft, response.status, response.body))
        finally:
            self._trace.upstream_seconds += time.perf_counter() - started

    def _is_bridged(self, draft: Draft) -> bool:
        return self._turn.resolved.adapter.name not in draft.target.protocols

    async def _open_stream(self, draft: Draft, response: UpstreamResponse, relay: Relay) -> Attempt:
        async def pass_on_keep_alives(data: bytes) -> None:
            await start_stream(self._writer, response, context_headers(draft, self._turn.warnings))
            await self._writer.write(data, last=False)

        await relay.open(pass_on_keep_alives)
        refusal = await self._read_refusal(draft, 400, relay.refusal) if relay.refusal else None
        return Attempt(draft, response, relay, refusal)

    async def _read_refusal(self, draft: Draft, status: int, error: bytes) -> Refusal | RefusedFields | None:
        if not may_be_refusal(status):
            return None
        asked = self._turn.resolved.asked

        def read() -> Refusal | RefusedFields | None:
            request = b"".join(jsonio.pieces([draft.body, dict(asked.caller.headers)]))
            fields = read_refused_fields(error, request) if status == 400 and self._is_bridged(draft) else None
            if fields and draft.profile.after_refused_fields(fields) != draft.profile:
                return fields
            return read_refusal(status, error, request, tokens=draft.forwarded_tokens + (draft.max_tokens or 0))

        return await run_sized(read, parses=asked.body_bytes) or self._blame_an_addition(draft, status, error)

    def _blame_an_addition(self, draft: Draft, status: int, error: bytes) -> BrokenRule | None:
        """A refusal in unknown words is worth one retry without what the proxy added, if that may have been its cause.

        It says something of the model's tools only if the recall tool was all that was added, and the request had none.
        """
        if status not in _INVALID_REQUEST:
            return None
        if draft.hides_usage and (b"stream_options" in error or b"include_usage" in error):
            return BrokenRule(Quirk.NO_STREAM_OPTIONS, echoed=False)
        if not draft.checkpoint.offers_tool or draft.checkpoint.tool_set:  # without hidden tools, that would not fit
            return None
        if draft.checkpoint.replays or self._turn.lookups.pending:
            return BrokenRule(Quirk.NO_TOOLS, echoed=True)
        if b"tool" in error.lower() or b"function" in error.lower():
            return BrokenRule(Quirk.NO_TOOLS, echoed=bool(self._turn.resolved.request.tools))
        return None
