"""A session log of Claude Code.

Its rows form a tree by `parentUuid`, and the conversation is the path to the last message. Three things bend that rule:

- Each block of a reply is a row, and each result hangs from its own call. So parallel calls fork the tree, and the
  forks that belong to a reply on the path are taken too.
- A compaction starts a new root, which names the row before it in `logicalParentUuid`. The path goes on there, and the
  summary is left out, since the messages that it stands for are read.
- Some rows name a parent that was never written. They follow the row before them.
"""

from collections.abc import Collection

from context_proxy.cli.saved.conversation import (
    EMPTY_MESSAGES,
    OTHER_BRANCHES,
    SUMMARIES,
    Billing,
    Saved,
    Skipped,
    Turn,
    as_messages,
    foreign,
    is_readable,
    of_type,
    path_to,
    read_time,
    text_blocks,
)
from context_proxy.history import client_wordings
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.parts import THINKING_TYPES
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_ROLES = ("user", "assistant")
_BLOCK_TYPES = ("image", "document", *THINKING_TYPES)
_TOOL_BLOCK_ENDINGS = ("tool_use", "tool_result")  # those of the provider's own tools too
_TITLE_FIELDS = {"custom-title": "customTitle", "ai-title": "aiTitle", "summary": "summary"}  # the best comes first


def is_row(row: Object) -> bool:
    return "type" in row and ("parentUuid" in row or "leafUuid" in row)


def read(rows: list[Object], skipped: Skipped) -> list[Saved | None]:
    tree = _tree(rows, skipped)
    parents = _parents(tree)
    leaves = {_session(row): uuid for uuid, row in tree.items() if row.get("type") in _ROLES}
    paths = {leaf: path_to(leaf, parents) for leaf in leaves.values()}
    # A resumed session may have a new ID, and hold the rows of the old one.
    continued = {uuid for path in paths.values() for uuid in path[:-1]}
    conversations = []
    unread = set(tree)
    for session, leaf in leaves.items():
        if leaf in continued and len(leaves) > 1:
            continue
        branch = _with_parallel_calls(set(paths[leaf]), tree, parents)
        unread -= branch.keys()
        document, times = as_messages(_turns(list(branch.values()), skipped), skipped)
        saved = foreign(document, times, own_id=session, title=_title(rows, session, branch))
        conversations.append(saved and saved._replace(billing=_billing(branch.values())))
    for uuid, row in tree.items():
        if uuid in unread:
            skipped[OTHER_BRANCHES if row.get("type") in _ROLES else of_type("rows", row.get("type"))] += 1
    return conversations


def _tree(rows: list[Object], skipped: Skipped) -> dict[str, Object]:
    """The linked rows by their ID. A subagent's are read only where the file is that subagent's own log."""
    has_main_chain = any(row.get("type") in _ROLES and not row.get("isSidechain") for row in rows)
    tree = {}
    for row in rows:
        uuid = as_text(row.get("uuid"))
        if not uuid or "parentUuid" not in row:
            skipped[of_type("rows", row.get("type"))] += 1
        elif has_main_chain and row.get("isSidechain"):
            skipped["rows of subagents"] += 1
        elif uuid in tree:
            skipped["repeated rows"] += 1
        else:
            tree[uuid] = row
    return tree


def _parents(tree: dict[str, Object]) -> dict[str, str]:
    parents: dict[str, str] = {}
    latest: dict[str, str] = {}  # by session
    for uuid, row in tree.items():
        parent, previous = as_text(row["parentUuid"]), latest.get(_session(row), "")
        if row.get("subtype") == "compact_boundary" and not parent:
            parent = as_text(row.get("logicalParentUuid"))
            if parent not in parents:  # a message that the compaction spared may be written after it
                parent = previous
        elif parent and parent not in tree:
            parent = previous
        parents[uuid] = parent
        latest[_session(row)] = uuid
    return parents


def _session(row: Object) -> str:
    session, agent = as_text(row.get("sessionId")), as_text(row.get("agentId"))
    return f"{session}-{agent}" if session and agent and row.get("isSidechain") else session


def _with_parallel_calls(path: set[str], tree: dict[str, Object], parents: dict[str, str]) -> dict[str, Object]:
    """The rows on the path and on those forks, in the file's order."""
    branch: dict[str, Object] = {}
    reply_id = None
    for uuid, row in tree.items():
        message, parent = as_object(row.get("message")), parents[uuid]
        if row.get("type") == "assistant":
            belongs = reply_id is not None and message.get("id") == reply_id
        elif row.get("type") == "user" and not row.get("isMeta"):
            belongs = _has_result(message)
        else:  # a note after a result, such as a skill's text, or a row that only links two others
            belongs = parent not in path or row.get("type") == "progress"
        if uuid in path or (belongs and parent in branch):
            branch[uuid] = row
            if row.get("type") == "assistant":
                reply_id = message.get("id")
    return branch


def _turns(rows: list[Object], skipped: Skipped) -> list[Turn]:
    turns = []
    reply = Turn("assistant", [])
    reply_id = None
    for row in rows:
        message, time = as_object(row.get("message")), read_time(row.get("timestamp"))
        if row.get("type") == "attachment":
            turns.append(Turn("user", _attachment_blocks(row, skipped), time))
        elif row.get("type") not in _ROLES:
            skipped[of_type("rows", row.get("type"))] += 1
        elif row.get("isCompactSummary") and reply.blocks:
            skipped[SUMMARIES] += 1
        elif row.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            skipped["error messages and other replies that no model wrote"] += 1
        elif client_wordings.LOCAL_COMMAND.match(as_text(message.get("content"))):
            skipped["rows of local commands"] += 1
        elif row["type"] == "user":
            if not (row.get("isMeta") or _has_result(message)):
                reply_id = None
            turns.append(Turn("user", _blocks(message.get("content"), skipped), time))
        elif reply_id is not None and message.get("id") == reply_id:
            # A tool may answer before the rest of the reply is written, and the reply still comes first.
            blocks = _blocks(message.get("content"), skipped)
            reply.blocks.extend([block for block in blocks if block not in reply.blocks])
        else:
            reply, reply_id = Turn("assistant", _blocks(message.get("content"), skipped), time), message.get("id")
            turns.append(reply)
    return turns


def _has_result(message: Object) -> bool:
    return any(block.get("type") == "tool_result" for block in as_objects(message.get("content")))


def _attachment_blocks(row: Object, skipped: Skipped) -> list[Object]:
    """What a person typed while a tool ran, or a note that was sent in their role, such as the project's rules."""
    attachment = as_object(row.get("attachment"))
    if attachment.get("type") == "queued_command":
        return _blocks(attachment.get("prompt"), skipped)
    if row.get("renderedRole") == "user":
        return [block for note in as_objects(row.get("rendered")) for block in _blocks(note.get("content"), skipped)]
    skipped[of_type("rows", "attachment")] += 1
    return []


def _blocks(content: object, skipped: Skipped) -> list[Object]:
    blocks = text_blocks(content)
    for block in as_objects(content):
        kind = as_text(block.get("type"))
        if kind == "text":
            blocks += text_blocks(block.get("text"))
        elif not is_readable("messages", {"role": "user", "content": [block]}):
            skipped["malformed parts"] += 1
        elif kind in _BLOCK_TYPES or kind.endswith(_TOOL_BLOCK_ENDINGS):
            blocks.append(block)
        else:
            skipped[of_type("parts", kind)] += 1
    if not blocks:
        skipped[EMPTY_MESSAGES] += 1
    return blocks


def _billing(rows: Collection[Object]) -> Billing:
    attachments = (as_object(row.get("attachment")) for row in rows)
    snapshots = [one for one in attachments if one.get("type") == "prompt_snapshot"]
    snapshot = next((one for one in snapshots if one.get("tools")), next(iter(snapshots), None))
    preamble = snapshot and [snapshot.get("systemPrompt"), snapshot.get("tools")]
    for row in rows:
        message = as_object(row.get("message"))
        if row.get("type") == "assistant" and message.get("model") != "<synthetic>":
            usage = ADAPTERS["messages"].reply({"usage": message.get("usage")}, None).usage
            return Billing(as_text(message.get("model")), usage.prompt or 0, usage.written_for_an_hour > 0, preamble)
    return Billing(preamble=preamble)


def _title(rows: list[Object], session: str, branch: dict[str, Object]) -> object:
    """A file may hold the summaries of other sessions."""
    own = [row for row in rows if row.get("sessionId") == session or as_text(row.get("leafUuid")) in branch]
    for kind, field in _TITLE_FIELDS.items():
        if titles := [row.get(field) for row in own if row.get("type") == kind]:
            return titles[-1]
    return None
