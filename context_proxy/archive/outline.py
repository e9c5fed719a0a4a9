"""A conversation's branches, named for people, and the stored messages of each.

A message belongs to the first branch that holds it: the newest, and then the others, oldest first. A request belongs to
the branch of its reply.
"""

from collections.abc import Sequence

from context_proxy.archive.branches import branch_ends, protocol_of
from context_proxy.archive.pages import Pages, Selection
from context_proxy.archive.prompt import role_name
from context_proxy.errors import ProxyError
from context_proxy.history.content import CountTokens, Role
from context_proxy.history.conversation import Conversation
from context_proxy.history.messages import Message, MessageReader, Path, unknown_tail
from context_proxy.history.titles import title_of
from context_proxy.protocols.registry import READERS
from context_proxy.text.jsonio import Object


def list_branches(conversation: Conversation, replies: Sequence[bytes]) -> Object:
    """`replies` has, for each request, the ID of its reply's last message."""
    branches: list[Object] = []
    holders: dict[bytes, Object] = {}
    for end in branch_ends(conversation):
        path = conversation.path_to(end)
        own = unknown_tail(path, holders)
        start = len(path) - len(own)
        parent = holders[path[start - 1].id] if start else None
        kind, name = _named(own, parent) if branches else ("newest", "Newest branch")
        branch: Object = {
            "id": end.hex(),
            "kind": kind,
            "name": name,
            "title": title_of(own),
            "parent": parent["id"] if parent else None,
            "start": start,
            "messages": len(path),
            "requests": [],
        }
        holders.update((message.id, branch) for message in own)
        branches.append(branch)
    for number, reply in enumerate(replies, 1):
        if reply in holders:
            holders[reply]["requests"].append(number)
    return {"object": "list", "data": branches, "messages": len(holders)}


def _named(own: Path, parent: Object | None) -> tuple[str, str]:
    first = own[0].index
    roles = [message.role for message in own]
    if parent is None:
        first_reply = roles.index(Role.ASSISTANT) if Role.ASSISTANT in roles else len(roles)
        goes_on = any(role is not Role.ASSISTANT for role in roles[first_reply:])
        return ("separate", "Separate thread") if goes_on else ("side", "Side request")
    if set(roles) == {Role.ASSISTANT}:
        return "reply", f"Other reply to #{first}"
    if roles[0] is Role.ASSISTANT or parent["messages"] == first:
        return "fork", f"Fork after #{first}"
    return "edit", f"Other version of #{first + 1}"


def branch_path(conversation: Conversation, branch: str) -> Path:
    """`branch` is an `id` of the list, or "newest"."""
    if branch in ("newest", conversation.state.head.hex()):
        return conversation.branch
    try:
        path = conversation.path_to(bytes.fromhex(branch))
    except ValueError:
        path = ()
    if not path:
        raise ProxyError(404, "branch_not_found", "This conversation has no such branch.")
    return path


def stored_messages(
    conversation: Conversation, path: Path, system_messages: list[Object], selection: Selection, count: CountTokens
) -> Object:
    pages = Pages(path, _reader(path, conversation, count), selection)

    def row(message: Message) -> Object:
        blocks = pages.blocks(message, pages.readable(message))
        return {"index": message.index, "role": role_name(message.role), "tokens": message.tokens, "blocks": blocks}

    system = [readable.describe(selection.search) for readable in pages.system_prompt(system_messages)]
    return {"messages": len(path), "system_blocks": system, **pages.page(row)}


def _reader(path: Path, conversation: Conversation, count: CountTokens) -> MessageReader:
    protocol = protocol_of(path, conversation) or "chat"  # an empty conversation may have none yet
    return MessageReader(protocol, READERS[protocol], count)
