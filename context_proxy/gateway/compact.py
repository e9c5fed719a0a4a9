"""Answers `/responses/compact`, with which a client trades its history for a shorter one.

An upstream that speaks Responses is asked first, with the history made to fit its window. Where there is none, or it
has no such endpoint, the proxy folds all that it can, and answers with the result. Either way the old history is
stored, so that it can be recalled later: see engine/references.py.

A request to `/responses` that ends in a `compaction_trigger` asks for the same. It comes here only if its upstream does
not speak Responses.
"""

import secrets
import time

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.engine import OpenTurn
from context_proxy.engine.references import key_at
from context_proxy.errors import invalid
from context_proxy.gateway.attempts import Attempts
from context_proxy.gateway.relay import ResponseWriter, context_headers, send_whole
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import GAP_TEXT
from context_proxy.prompt.draft import Draft, TurnRequest
from context_proxy.protocols import base
from context_proxy.protocols.parts import parse_reply
from context_proxy.protocols.responses.compaction import (
    as_response,
    as_stream,
    compacted_response,
    is_compaction,
    key_of,
    pack,
)
from context_proxy.protocols.responses.request import without_instructions
from context_proxy.providers.upstream import Target, UpstreamResponse
from context_proxy.telemetry.logs import RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects

_NO_SUCH_ENDPOINT = (404, 405, 501)


def for_relaying(target: Target) -> Target:
    """The upstream's item is of use only to itself, so no fallback may make it. The summary goes into a user message,
    since clients drop the system messages of a compacted history."""
    summary = target.route.summary.model_copy(update={"placement": "user"})
    return replace(target, route=target.route.model_copy(update={"fallbacks": (), "summary": summary}))


def without_trigger(asked: TurnRequest) -> TurnRequest:
    request = asked.request
    if len(request.items) == 1 or request.echo:
        problem = "ends in a compaction_trigger, which on this route needs the whole history before it"
        raise invalid("input", f"{problem}. Send that, or use /v1/responses/compact")
    return replace(asked, request=replace(request, items=request.items[:-1]))


async def compact(turn: OpenTurn, attempts: Attempts, writer: ResponseWriter, trace: RequestTrace) -> None:
    target = turn.resolved.asked.target
    relayed = await _by_the_upstream(turn, attempts) if target.relays("responses") else None
    draft, response = relayed or await _by_the_proxy(turn, target)
    trace.action = draft.action
    trace.original = draft.original_tokens
    trace.forwarded = draft.forwarded_tokens if relayed else 0
    await send_whole(writer, turn.resolved.adapter, response, context_headers(draft, turn.warnings))


async def _by_the_upstream(turn: OpenTurn, attempts: Attempts) -> tuple[Draft, UpstreamResponse] | None:
    """None if it has no such endpoint. Some servers answer 200 to any path."""
    async with attempts:
        attempt = await attempts.send()
    response = attempt.response
    if response.status != 200:
        return None if response.status in _NO_SUCH_ENDPOINT else (attempt.draft, response)
    output = await run_sized(lambda: _output_of(response.body), parses=response.body)
    if not output:
        return None
    keys = [key_of(item) for item in output if is_compaction(item)]
    await turn.commit_compacted([*keys, *(key_at(key, attempt.draft.target) for key in keys)])
    return attempt.draft, response


async def _by_the_proxy(turn: OpenTurn, target: Target) -> tuple[Draft, UpstreamResponse]:
    resolved, draft = turn.resolved, await turn.prepare(target, folds_all=True)
    # The client keeps nothing but this answer. Without a whole summary it gets its history back, to be folded later.
    summary = draft.summary.text if draft.summary and not draft.checkpoint.is_degraded else None
    unique = secrets.token_hex(16)
    items = _folded(draft, summary) if summary else await turn.unfolded()

    def packed() -> Object:
        return pack(f"cmp_{unique}", without_instructions(resolved.system_messages), items)

    item = await run_sized(packed, parses=resolved.path)
    await turn.commit_compacted([key_of(item)] if summary else [])
    body = compacted_response(
        item,
        response_id=f"resp_{unique}",
        time=int(time.time()),
        input_tokens=draft.original_tokens,
        output_tokens=draft.forwarded_tokens if summary else draft.original_tokens,
    )
    if resolved.request.asks_to_compact:
        body = as_response(body, resolved.request)
    if resolved.request.stream:
        return draft, UpstreamResponse(200, [("content-type", "text/event-stream")], as_stream(body))
    return draft, UpstreamResponse(200, [("content-type", "application/json")], jsonio.dumps(body))


def _folded(draft: Draft, summary: str) -> list[Object]:
    given: list[Object] = draft.body["input"]
    kept = given[base.count_system_messages(given) :]
    if kept[0] == {"role": "user", "content": GAP_TEXT}:
        kept = kept[1:]  # the summary takes its place
    opening = [{"role": "user", "content": summary}]
    if kept[0].get("role") == "user":
        # Beside the task, the summary would be pinned with it through every later compaction.
        opening.append({"role": "assistant", "content": GAP_TEXT})
    return opening + kept


def _output_of(body: bytes) -> list[Object]:
    try:
        return as_objects(as_object(parse_reply(body)).get("output"))
    except ValueError:
        return []
