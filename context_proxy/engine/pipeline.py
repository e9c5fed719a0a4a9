"""How a prompt is made: an ordered list of steps, each of which works on one draft.

A step reads the draft, and writes what it decides into the draft's checkpoint: most often an edit of a message, or an
insert of the proxy's own text. Rendering, counting, storing and the inspector take it from there. docs/architecture.md
has an example.

Nothing here is stored, but for summaries, which belong to the history and not to a draft. So a turn can be prepared any
number of times, for the same model or another.
"""

from collections.abc import Awaitable, Callable

from context_proxy.prompt.auto import weigh
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.excerpt import excerpt
from context_proxy.prompt.fold import carry_over, fold, follow_previous, summarise
from context_proxy.prompt.media_caps import cap_media
from context_proxy.prompt.profile import add_profile, forget, renew_profile
from context_proxy.prompt.recall import check_passages, open_memory, recall
from context_proxy.prompt.render import render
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


async def prepare(draft: Draft) -> Draft:
    """Raises ContextLengthError for a request that cannot fit. `fold` does so before any summariser is called."""
    follow_previous(draft)  # the earlier request that this one goes on from
    await count_tokens(draft)  # as this model counts them, and the limits
    await carry_over(draft)  # start from that request's layout, so that the provider's cache stays warm
    for step in STEPS:
        await step(draft)
    await render(draft)
    return draft
