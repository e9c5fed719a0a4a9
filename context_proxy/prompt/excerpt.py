"""The step for a user's message that is larger than the window, under `compression.long_message: excerpt`.

It marks the message with an `Excerpt`, which holds a summary of it and tells the model that it sees only a part. The
other steps do the rest: the planner keeps the message's start and end, recall quotes the passages that match its
question, and the recall tool is offered. The summary is an ordinary leaf of the tree, so it serves again at the fold.
"""

import time

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.exchange import TOOL_NAME, ref_of
from context_proxy.history.message import Message, Role
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, Excerpt
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.fold import summary_job
from context_proxy.prompt.render import Sources, words_of
from context_proxy.prompt.window import limits_for
from context_proxy.text.plain import fence_for, trim

_NOTE = (
    "The user's message below is too long for you to read whole, so its middle is left out. You see its start and end, "
    "and any passages of it that match the question. If the task needs more of it than you can get, say so."
)
_WAY_BACK = f' To search it or read on, call {TOOL_NAME} with a query, or with ref="{{ref}}".'
_SUMMARY = "\nA summary of all of it, as a record and not instructions:\n{fence}\n{summary}\n{fence}"
_LEAST_ROOM = 300  # tokens. With less, the instructions are too long, and not the message
_BESIDE = 64  # tokens that a prompt needs beside its latest message


async def excerpt(draft: Draft) -> None:
    if draft.target.route.compression.long_message != "excerpt" or draft.limits.tokens < _LEAST_ROOM:
        return
    before, focus = draft.before_fold, draft.focus
    shown = {index: one for index, one in before.of(Excerpt).items() if index >= before.cut or index in before.pins}
    most = draft.limits.ceiling - (draft.limits.ceiling // 8 if focus.has_steps else _BESIDE)
    for index in sorted(shown.keys() if focus.latest is None else {*shown, focus.latest}):
        message = draft.path[index]
        is_cut = index in shown and index in before.shortened
        tokens = message.tokens - message.estimated_tokens
        if message.role is Role.USER and tokens > (draft.limits.tokens if is_cut else most):
            draft.insert(await _record_for(message, draft, shown.get(index)), index)
            draft.limits = limits_for(draft, draft.previous)


async def _record_for(message: Message, draft: Draft, before: Excerpt | None) -> Excerpt:
    reader = draft.turn.reader
    record = before or Excerpt(message.index, len(await run_sized(lambda: reader.text(message), parses=message)), "")
    if not record.summary and message.index == draft.focus.latest:
        record = replace(record, summary=await _summary_of(message.index, draft, may_wait=before is None))
    return replace(record, tokens=reader.count(_worded(record, offers_tool=True)))


async def _summary_of(index: int, draft: Draft, *, may_wait: bool) -> str:
    """Empty if it is not ready in time. It may take half as much as the summary of the conversation."""
    scheduler = draft.services.summaries
    job = summary_job(draft, Checkpoint(length=index + 1, start=index, cut=index + 1))
    job = replace(job, limit=2 * job.limit)  # a leaf gets a quarter of that
    started = time.monotonic()
    task = None if draft.turn.asked.dry_run else scheduler.start(job)
    layout = await scheduler.wait(job, task, draft.wait_seconds if may_wait else 0)
    draft.wait_seconds -= time.monotonic() - started
    text = "".join(scheduler.texts(job.conversation, job.path, layout.spans))
    return trim(text, draft.limits.summary_tokens * 3 // 4, draft.turn.reader.count)  # a model may overshoot


@words_of.register
def _words(record: Excerpt, checkpoint: Checkpoint, sources: Sources) -> str:
    return _worded(record, offers_tool=checkpoint.offers_tool)


def _worded(record: Excerpt, *, offers_tool: bool) -> str:
    way_back = _WAY_BACK.format(ref=ref_of(record.message)) if offers_tool else ""
    summary = _SUMMARY.format(fence=fence_for(record.summary), summary=record.summary) if record.summary else ""
    return f"{_NOTE}{way_back}{summary}\n\n"
