"""A conversation's branches, named for people, and the stored messages of each.

A message belongs to the first branch that holds it: the newest, and then the others, oldest first. A request belongs to
the branch of its reply. A turn that the client resent without its thinking or its reminder, or with a speaker's name,
is stored twice. The first sending is not listed, and counts as part of the branch that has the second.
"""

from collections.abc import Sequence
from itertools import pairwise

from context_proxy.archive.branches import branch_ends, protocol_of
from context_proxy.archive.pages import Pages, Selection
from context_proxy.errors import ProxyError
from context_proxy.history.content import Content, CountTokens, Role
from context_proxy.history.conversation import Conversation
from context_proxy.history.message import Message, MessageReader, Path, unknown_tail
from context_proxy.history.resending import form_of, is_same_reply, questions_as_resent
from context_proxy.history.titles import title_of
from context_proxy.inspector.prompt import role_name
from context_proxy.protocols.registry import READERS
from context_proxy.text.jsonio import Object

_MOST_EDITS = 16  # versions of one turn that are compared


def list_branches(conversation: Conversation, replies: Sequence[bytes], count: CountTokens) -> Object:
    """`replies` has, for each request, the ID of its reply's last message."""
    branches: list[Object] = []
    holders: dict[bytes, Object] = {}
    first_sendings = _first_sendings(conversation, count)
    for end in branch_ends(conversation):
        if end in first_sendings:
            continue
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
    for end, resent in first_sendings.items():
        own = unknown_tail(conversation.path_to(end), holders)
        holders |= dict.fromkeys((message.id for message in own), holders[resent])
    for number, reply in enumerate(replies, 1):
        if reply in holders:
            holders[reply]["requests"].append(number)
    return {"object": "list", "data": branches, "messages": len(holders)}


def _first_sendings(conversation: Conversation, count: CountTokens) -> dict[bytes, bytes]:
    """By the end of each branch whose last turn another one goes on from: the ID of its reply in that one."""
    found = {}
    ends = branch_ends(conversation)
    longer: dict[bytes, list[Path]] = {}  # by the message before them: the turns that another turn follows
    lasts: dict[bytes, tuple[bytes, Path]] = {}
    seen: set[bytes] = set()
    for end in ends:
        path = conversation.path_to(end)
        known = len(path) - len(unknown_tail(path, seen))
        start = next((at for at in range(min(known, len(path) - 1), 0, -1) if _opens_a_turn(path, at)), 0)
        seen.update(message.id for message in path[known:])
        cuts = [start, *(at for at in range(start + 1, len(path)) if _opens_a_turn(path, at))]
        for first, following in pairwise(cuts):
            longer.setdefault(path[first].parent, []).append(path[first:following])
        if path and end != ends[0]:
            lasts[end] = path[cuts[-1]].parent, path[cuts[-1] :]
    for end, (parent, turn) in lasts.items():
        reader = _reader(conversation.path_to(end), conversation, count)
        resent = next((one for one in longer.get(parent, ())[:_MOST_EDITS] if _is_same(turn, one, reader)), None)
        if resent:
            found[end] = resent[-1].id
    return found


def _opens_a_turn(path: Path, index: int) -> bool:
    return path[index - 1].role is Role.ASSISTANT and path[index].role is not Role.ASSISTANT


def _is_same(first: Path, resent: Path, reader: MessageReader) -> bool:
    try:
        (asked, reply), (asked_again, reply_again) = (_halves(turn, reader) for turn in (first, resent))
    except ValueError:
        return False  # a row is damaged
    questions = [*questions_as_resent(asked), asked[:-1]]  # a reminder in no tag is known only once it is gone
    return bool(reply) and form_of(asked_again) in map(form_of, questions) and is_same_reply(reply, reply_again)


def _halves(turn: Path, reader: MessageReader) -> tuple[list[Content], list[Content]]:
    contents = [reader.read(message.item()) for message in turn]
    end = max((place + 1 for place, one in enumerate(contents) if one.role is not Role.ASSISTANT), default=0)
    return contents[:end], contents[end:]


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
