"""How a prompt is made: an ordered list of steps, each of which works on one draft.

A step reads the draft, and writes what it decides into the draft's checkpoint: most often an edit of a message, or an
insert of the proxy's own text. Rendering, counting, storing and the inspector take it from there. docs/architecture.md
has an example.

Nothing here is stored, but for summaries and what a person asks to have forgotten, which belong to no draft. So a turn
can be prepared any number of times, for the same model or another.
"""

from collections.abc import Awaitable, Callable

from context_proxy.errors import ProxyError
from context_proxy.history.message import Path
from context_proxy.planning.compression import CannotFitError
from context_proxy.prompt.auto import weigh
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.excerpt import excerpt
from context_proxy.prompt.fold import carry_over, fold, follow_previous, summarise
from context_proxy.prompt.media_caps import cap_media
from context_proxy.prompt.observe import assume_summaries, assume_work_ahead, carry_summaries, observe, shadow_of
from context_proxy.prompt.profile import add_profile, forget, renew_profile
from context_proxy.prompt.recall import check_passages, open_memory, recall
from context_proxy.prompt.render import measure, render
from context_proxy.prompt.statements import keep_statements
from context_proxy.prompt.thinking import drop_stale_thinking
from context_proxy.prompt.tools import choose_tools
from context_proxy.prompt.window import count_tokens
from context_proxy.recall_tool.lookups import drop_orphans, offer_tool, replay_lookups

STEPS: list[Callable[[Draft], Awaitable[None]]] = [
    choose_tools,  # where the client has too many
    open_memory,  # the user's other conversations
    forget,
    check_passages,
    add_profile,
    replay_lookups,
    excerpt,  # of a message that is larger than the window
    weigh,  # under `auto`: whether to compress for the sake of the bill
    offer_tool,
    fold,  # if a limit is passed: pin, shorten and cut. It makes room for all that has been inserted so far
    summarise,
    keep_statements,
    renew_profile,
    recall,
    cap_media,
    drop_orphans,
    drop_stale_thinking,  # it depends on all the changes before it
]
# For a history that is observed. A request to forget holds in any conversation, and the provider's rules do too.
_WHOLE_STEPS = [open_memory, forget, cap_media, drop_orphans, drop_stale_thinking]


async def prepare(draft: Draft) -> Draft:
    """Raises ContextLengthError for a request that cannot fit. `fold` does so before any summariser is called."""
    await _start(draft)
    if draft.turn.asked.target.route.observe:
        observe(draft)
    for step in _WHOLE_STEPS if draft.is_observed else STEPS:
        await step(draft)
    await render(draft)
    return draft


async def plan_shadow(observed: Draft, reply: Path) -> Draft:
    """The draft that would have been sent in the place of an observed one. It has no body."""
    draft = shadow_of(observed)
    try:
        await _start(draft)
        for step in carry_summaries, *STEPS:
            await (assume_summaries if step is summarise else step)(draft)
        measure(draft)
        await assume_work_ahead(draft, reply)
    except (ProxyError, CannotFitError):  # the route's limits would have had it refused, which is no saving
        return observed
    return draft


async def _start(draft: Draft) -> None:
    follow_previous(draft)  # the earlier request that this one goes on from
    await count_tokens(draft)  # as this model counts them, and the limits
    await carry_over(draft)  # start from that request's layout, so that the provider's cache stays warm
