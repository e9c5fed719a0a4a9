"""The hashes by which a conversation with no ID is found. They are part of the store's format.

Each reply that the proxy relays leaves up to three: the ID of its last message, which fixes the whole opening up to
there; a hash of the reply alone, if that is long; and a hash of the step from the reply before it. It leaves them again
for each other way in which its turn may be resent: see resending.py.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import islice, product

from context_proxy.history.content import Content, CountTokens, Kind, Role
from context_proxy.history.message import Path, digest, message_id
from context_proxy.history.resending import questions_as_resent, replies_as_resent
from context_proxy.text import jsonio

# A shorter reply, such as a greeting, is said to many people.
_DISTINCTIVE_TOKENS = 20
_COUNTED_CHARACTERS = 1000  # enough to hold that many tokens
_LONGEST_STEP = 64  # messages
_MOST_BROUGHT = 256  # replies of a first request that are anchored; an app's examples come first


def reply_anchors(
    path: Path, start: int, content_at: Callable[[int], Content], count: CountTokens, *, is_first: bool
) -> list[bytes]:
    """Those of the reply from `start` on. The replies that a first request brings along are marked as such."""
    if start == len(path):
        return []
    replies = replies_as_resent(list(map(content_at, range(start, len(path)))))
    asked_at = run_start(lambda index: path[index].role is not Role.ASSISTANT, start)
    questions = questions_as_resent(list(map(content_at, range(asked_at, start))))
    parents = [path[start].parent, *(opening_anchor(path[asked_at].parent, asked) for asked in questions[1:])]
    found = [path[-1].id, *(opening_anchor(*turn) for turn in islice(product(parents, replies), 1, None))]

    before = previous_reply(lambda index: path[index].role, len(path) - 1)
    if before is not None:
        earlier = list(map(content_at, range(before, asked_at)))
        found += [step_anchor([*earlier, *asked, *reply]) for asked, reply in product(questions, replies)]
    found += [relayed_anchor(one.normal_form()) for reply in replies for one in reply if is_distinctive(one, count)]
    if is_first:
        indexes = islice((message.index for message in path[:start] if message.role is Role.ASSISTANT), _MOST_BROUGHT)
        brought = (content for content in map(content_at, indexes) if is_distinctive(content, count))
        found += [brought_anchor(content.normal_form()) for content in brought]
    return list(dict.fromkeys(found))


def run_start(belongs: Callable[[int], bool], end: int) -> int:
    """The index of the first of the messages in a row before `end` that belong together, as far as they are near."""
    earliest = max(end - _LONGEST_STEP, 0)
    return next((index + 1 for index in range(end - 1, earliest - 1, -1) if not belongs(index)), earliest)


def opening_anchor(parent: bytes, contents: Iterable[Content]) -> bytes:
    """The ID of the last of these messages."""
    return reduce(message_id, contents, parent)


def is_distinctive(content: Content, count: CountTokens) -> bool:
    """Whether it is a reply that is long enough to identify a conversation, without the thinking that clients drop."""
    if content.role is not Role.ASSISTANT:
        return False
    said = [part for part in content.parts if part.kind in (Kind.TEXT, Kind.CALL)]
    text = " ".join(filter(None, (field.strip() for part in said for field in (part.id, part.name, part.text))))
    return count(text[:_COUNTED_CHARACTERS]) >= _DISTINCTIVE_TOKENS


def relayed_anchor(normal_form: bytes) -> bytes:
    """A reply that the proxy relayed in the conversation."""
    return digest(b"relayed" + normal_form)


def brought_anchor(normal_form: bytes) -> bytes:
    """A reply that the conversation's first request brought along, such as an example that an app gives everyone."""
    return digest(b"brought" + normal_form)


def step_anchor(contents: Iterable[Content]) -> bytes:
    """Two replies in a row that the proxy relayed, with the messages between them."""
    return digest(b"step" + b"".join(content.normal_form() for content in contents if not content.is_reasoning))


def previous_reply(role_at: Callable[[int], Role], index: int) -> int | None:
    """The index of the last message of the reply before the one that has this index, if that is near."""
    earlier = range(index - 1, max(index - _LONGEST_STEP, -1), -1)
    return next((at for at in earlier if role_at(at) is Role.ASSISTANT and role_at(at + 1) is not Role.ASSISTANT), None)


def of_user(anchor: bytes, user: str | None) -> bytes:
    """As it is stored. Thousands of people may open with "hi", and a look-up then reads the rows of only one."""
    return digest(anchor + jsonio.encode_text(user)) if user else anchor
