"""What the inspector shows of one conversation: its requests, their prompts, its branches and their messages."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from os.path import commonprefix

from context_proxy.archive.conversations import snapshot_of
from context_proxy.archive.damage import damage_field, damaged_parts, newest_remains
from context_proxy.archive.export_import import branch_ends, protocol_of
from context_proxy.archive.usage import describe_request
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.commit import title_of
from context_proxy.errors import ProxyError, damaged
from context_proxy.history.anchors import form_of, is_same_reply, questions_as_resent
from context_proxy.history.conversation import Conversation
from context_proxy.history.exchange import decode_exchange
from context_proxy.history.message import Content, CountTokens, Message, MessageReader, Path, Role, unknown_tail
from context_proxy.history.tree import UNDECODABLE
from context_proxy.inspector.pages import Pages, Selection
from context_proxy.inspector.prompt import read_sources, reader_for, sources_of, speaker_of
from context_proxy.inspector.reasons import Explanation
from context_proxy.planning.checkpoint import decode_checkpoint
from context_proxy.protocols import READERS
from context_proxy.store.cache import ConversationCache
from context_proxy.store.conversations import Overview, read_exchanges, read_request_ends, read_request_log
from context_proxy.store.driver import Store
from context_proxy.store.turns import read_system_prompt
from context_proxy.text.jsonio import Object

_MOST_EDITS = 16  # versions of one turn that are compared
_DIFFERENCE_CHARACTERS = 120
_DIFFERENCE_LEAD = 20  # of those, before the first that differs


class Inspection:
    def __init__(self, store: Store, cache: ConversationCache, count: CountTokens) -> None:
        self._store = store
        self._cache = cache
        self._count = count

    async def ledger(self, overview: Overview, *, start: int, limit: int) -> Object:
        end = min(start + limit, overview.requests)
        requests = await read_request_log(self._store, overview.uid, start=start, end=end)
        numbered = [(number, request) for number, request in enumerate(requests, start + 1) if request]
        rows = await run_heavy(lambda: [describe_request(number, request) for number, request in numbered])
        return {"object": "list", "data": rows, "has_more": end < overview.requests}

    async def explain(self, overview: Overview, number: int, selection: Selection) -> Object:
        return await self._explain(overview, number, lambda explanation: explanation.describe(selection))

    async def prompt(self, overview: Overview, number: int, *, start: int, limit: int, outline: bool) -> Object:
        describe = partial(Explanation.describe_prompt, start=start, limit=limit, outline=outline)
        return await self._explain(overview, number, describe)

    async def _explain(self, overview: Overview, number: int, describe: Callable[[Explanation], Object]) -> Object:
        if not 0 < number <= overview.requests:
            raise ProxyError(404, "request_not_found", f"This conversation's requests are 1 to {overview.requests}.")
        (request,) = await read_request_log(self._store, overview.uid, start=number - 1, end=number)
        conversation = await snapshot_of(self._cache, overview)
        lost = [part for part in await run_heavy(lambda: damaged_parts(request)) if part != "bill"]
        if request is None or lost:
            raise damaged(f"This request's {' and '.join(lost)} cannot be read.")
        if conversation.losses.messages and not await run_heavy(lambda: conversation.path_to(request.reply)):
            raise damaged("A message of this request is lost.")
        system_prompt = await read_system_prompt(self._store, overview.uid, request.system_id)
        checkpoint = await run_heavy(lambda: decode_checkpoint(request.checkpoint))
        replayed = [replay.request for replay in checkpoint.replays.values()]
        exchanges = await read_exchanges(self._store, overview.uid, replayed) if replayed else {}
        try:
            await run_heavy(lambda: list(map(decode_exchange, exchanges.values())))
        except UNDECODABLE:
            raise damaged("The earlier look-ups that this request held cannot be read.") from None
        sources = [] if overview.is_shared else await run_heavy(lambda: sources_of(request, checkpoint, exchanges))
        reader_of = partial(reader_for, version=checkpoint.version, count=self._count)
        pasts = await read_sources(self._store, self._cache, overview.tenant, sources, reader_of)

        def explain() -> Object:
            system_messages, reader = system_prompt.messages(), reader_of(request.protocol)
            explanation = Explanation(conversation, request, checkpoint, system_messages, exchanges, pasts, reader)
            return {"request": describe_request(number, request), **describe(explanation)}

        return await run_heavy(explain)

    async def branches(self, overview: Overview) -> Object:
        conversation = await snapshot_of(self._cache, overview)
        ends = await read_request_ends(self._store, overview.uid)
        listed = await run_heavy(lambda: list_branches(conversation, [reply for reply, _ in ends], self._count))
        return listed | await self._damage(overview, conversation)

    async def damage(self, overview: Overview) -> Object:
        return await self._damage(overview, await snapshot_of(self._cache, overview))

    async def _damage(self, overview: Overview, conversation: Conversation) -> Object:
        newest = await newest_remains(self._store, overview, conversation)
        return await damage_field(self._store, overview, conversation, newest)

    async def messages(self, overview: Overview, branch: str, selection: Selection) -> Object:
        """With the system prompt of the request that ends the branch."""
        conversation = await snapshot_of(self._cache, overview)
        path = await run_heavy(lambda: branch_path(conversation, branch))
        system_prompt = conversation.system_prompt
        if path is conversation.branch and conversation.is_broken:
            raise damaged("This branch has lost a message. The export has the others.")
        if path is not conversation.branch:
            system_id = dict(await read_request_ends(self._store, overview.uid)).get(path[-1].id, b"")
            system_prompt = await read_system_prompt(self._store, overview.uid, system_id)
        return await run_heavy(
            lambda: stored_messages(conversation, path, system_prompt.messages(), selection, self._count)
        )


def list_branches(conversation: Conversation, replies: Sequence[bytes], count: CountTokens) -> Object:
    """`replies` has, for each request, the ID of its reply's last message.

    A message belongs to the first branch that holds it: the newest, and then the others, oldest first. A request
    belongs to the branch of its reply. A turn that the client resent without its thinking or its reminder, or with a
    speaker's name, is stored twice. The first sending is not listed, and counts as part of the branch that has the
    second.
    """
    branches: list[Object] = []
    holders: dict[bytes, Object] = {}
    names: Counter[str] = Counter()
    openings: dict[tuple[bytes, int], dict[bytes, str]] = {}  # by where branches part: how each goes on
    first_sendings = _first_sendings(conversation, count)
    for end in branch_ends(conversation):
        if end in first_sendings:
            continue
        path = conversation.path_to(end)
        own = unknown_tail(path, holders)
        start = len(path) - len(own)
        parent = holders[path[start - 1].id] if start else None
        kind, name = _named(own, parent) if branches else ("newest", "Newest branch")
        names[name] += 1
        if parent:
            reader, rivals = _reader(path, conversation, count), openings.setdefault((own[0].parent, start), {})
            rivals[end] = _opening(own, reader)
            if (parents_end := bytes.fromhex(parent["id"])) not in rivals:
                rivals[parents_end] = _opening(conversation.path_to(parents_end)[start:], reader)
        branch: Object = {
            "id": end.hex(),
            "kind": kind,
            "name": f"{name} ({names[name]})" if names[name] > 1 else name,
            "title": title_of(own),
            "difference": "",
            "parent": parent["id"] if parent else None,
            "start": start,
            "messages": len(path),
            "requests": [],
        }
        holders.update((message.id, branch) for message in own)
        branches.append(branch)
    for (_, start), rivals in openings.items():
        for end, difference in _differences(rivals):
            if holders[end]["start"] == start:
                holders[end]["difference"] = difference
    for end, resent in first_sendings.items():
        own = unknown_tail(conversation.path_to(end), holders)
        holders |= dict.fromkeys((message.id for message in own), holders[resent])
    for number, reply in enumerate(replies, 1):
        if reply in holders:
            holders[reply]["requests"].append(number)
    return {"object": "list", "data": branches, "messages": len(holders)}


def _opening(messages: Path, reader: MessageReader) -> str:
    try:
        return " ".join(next(filter(None, map(reader.text, messages)), "").split())
    except ValueError:
        return ""  # a row is damaged


def _differences(texts: dict[bytes, str]) -> Iterator[tuple[bytes, str]]:
    """Each from shortly before the place where it parts from the one that is most like it."""
    ends = sorted(texts, key=texts.__getitem__)
    shared = [0, *(len(commonprefix([texts[one], texts[other]])) for one, other in pairwise(ends)), 0]  # noqa: RUF071
    for end, with_neighbours in zip(ends, pairwise(shared), strict=True):
        text, place = texts[end], max(with_neighbours)
        start = max(place - _DIFFERENCE_LEAD, 0)
        start = text.find(" ", start, place) + 1 or start if start else 0
        yield end, ("…" if start else "") + text[start : start + _DIFFERENCE_CHARACTERS]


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
    reader = _reader(path, conversation, count)
    pages = Pages(path, reader, selection)

    def row(message: Message) -> Object:
        blocks = pages.blocks(message, pages.readable(message))
        return {
            "index": message.index,
            **speaker_of(reader.content(message)),
            "tokens": message.tokens,
            "blocks": blocks,
        }

    system = [readable.describe(selection.search) for readable in pages.system_prompt(system_messages)]
    return {"messages": len(path), "system_blocks": system, **pages.page(row)}


def _reader(path: Path, conversation: Conversation, count: CountTokens) -> MessageReader:
    protocol = protocol_of(path, conversation) or "chat"  # an empty conversation may have none yet
    return MessageReader(protocol, READERS[protocol], count)
