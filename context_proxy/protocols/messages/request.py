"""The adapter for Anthropic Messages.

The system prompt is a field of the body, which is handed to the rest of the proxy as one system message. Tool calls,
tool results and thinking are all blocks in a message's content. Results are sent under the role "user", so that role
does not show that a person spoke: `read` looks at the blocks to tell results, speech and a mix of both apart.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from context_proxy.errors import ProxyError, invalid
from context_proxy.history.message import Content, Kind, Part, Role
from context_proxy.protocols import base
from context_proxy.protocols.base import (
    Placed,
    Prompt,
    ProtocolAdapter,
    Reply,
    Request,
    StreamAssembler,
    anthropic_error,
)
from context_proxy.protocols.clip import TOOL_BLOCK_TYPES, Clip, shorten_content, shorten_parsed_arguments
from context_proxy.protocols.messages.hidden_tool import MessagesTools
from context_proxy.protocols.messages.reply import MessagesAssembler, read_reply
from context_proxy.protocols.parts import (
    SEALED_TYPES,
    THINKING_TYPES,
    as_parts,
    effects_of_message,
    read_call,
    read_content,
    read_part,
    with_prefix,
    with_suffix,
)
from context_proxy.protocols.provider_tools import with_report
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_SOURCE_TYPES = ("document", "search_result", "web_search_result")
_INDEX_FIELDS = {"document": "document_index", "search_result": "search_result_index"}
_NOTE = {"type": "text", "text": "[Tool use left out.]"}
_CITING_FIELDS = ("content", "content_block", "delta", "citations", "citation")

# By the citation's field: the client's number for each forwarded source, and for the one that would come next.
Numbers = Mapping[str, Sequence[int | None]]

# Any other role is read as the user's.
_ROLES = {"system": Role.SYSTEM, "assistant": Role.ASSISTANT}

_LEADING_TYPES = ("tool_result", "compaction")  # the API wants these first in their message

# Besides the client's own tools, those that Anthropic defines and the client runs. Their types end in a date.
_CLIENT_TYPE_PREFIXES = ("custom", "bash_", "text_editor_", "computer_", "memory_")

_MIN_THINKING_BUDGET = 1024  # the smallest `budget_tokens` that the API accepts


class Messages(ProtocolAdapter):
    name = "messages"
    hidden_tools = MessagesTools
    field = "messages"
    system_field = "system"
    summary_is_message = False

    def parse(self, body: Object) -> Request:
        items = base.items_of(body, "messages")
        system = body.get("system")
        if not isinstance(system, str | list | None):
            raise invalid("system", "must be a string or a list of text blocks")
        system_messages = [{"role": "system", "content": system}] if system else []
        return Request(
            body=body,
            system_messages=system_messages,
            items=items,
            offset=0,
            tools=base.tools_of(body, "tools", "output_config"),
            max_tokens=base.max_tokens_of(body, "max_tokens"),
            stream=base.stream_of(body),
            model=base.model_of(body),
            continues_thread=as_object(body.get("thread")).get("type") == "continue",
        )

    def read(self, item: Object) -> Content:
        role_name = as_text(item.get("role"))
        if not role_name:
            raise ValueError("it has no 'role'")
        role = _ROLES.get(role_name, Role.USER)
        content = item.get("content")
        effects = effects_of_message(item)
        is_passing = role is Role.SYSTEM and item.get("clear_at") == "next_user_message"
        settings = {field: item[field] for field in ("output_config", "clear_at") if item.get(field)} or None
        if not isinstance(content, list):
            return Content(role, read_content(content), settings=settings, effects=effects, is_passing=is_passing)

        parts = []
        for block in content:
            parts += _read_block(block)
        if role_name == "user" and any(part.kind is Kind.RESULT for part in parts):
            role = Role.MIXED if any(map(_is_speech, content)) else Role.TOOL
        opens, resumes = _open_ends(as_objects(content) if role is Role.ASSISTANT else [])
        return Content(
            role, parts, settings=settings, effects=effects, is_passing=is_passing, opens=opens, resumes=resumes
        )

    def has_client_tools(self, body: Object) -> bool:
        types = [as_text(tool.get("type")) or "custom" for tool in as_objects(body.get("tools"))]
        return any(tool_type.startswith(_CLIENT_TYPE_PREFIXES) for tool_type in types)

    def count_messages(self, system_messages: list[Object]) -> int:
        return 0

    def shorten(self, item: Object, clip: Clip) -> Object:
        content = item.get("content")
        if not content:
            return item
        shortened = shorten_content(content, clip)
        if not isinstance(content, list):
            return {**item, "content": shortened}

        # That has left the calls and results as they were. They divide the characters among themselves.
        tool_types = [block_type for block_type in map(_type_of, content) if block_type in TOOL_BLOCK_TYPES]
        share = clip.shared_by(len(tool_types))
        has_results = "tool_result" in tool_types

        blocks = []
        for original, short, own_clip in zip(content, shortened, _clips_of(content, share), strict=True):
            if has_results and _is_speech(original):
                # The results are what makes such a message large. What the person wrote beside them stays whole.
                blocks.append(original)
            else:
                blocks.append(_shorten_tool_block(short, own_clip))
        return {**item, "content": blocks}

    def shorten_other_results(self, item: Object, clip: Clip, spared: Container[str]) -> Object:
        content = as_parts(item.get("content"))
        blocks = [
            _shorten_tool_block(block, own_clip)
            if _type_of(block) == "tool_result" and as_text(block.get("tool_use_id")) not in spared
            else block
            for block, own_clip in zip(content, _clips_of(content, clip), strict=True)
        ]
        return {**item, "content": blocks}

    def without_results(self, item: Object) -> Object:
        content = item.get("content")
        if not isinstance(content, list):
            return item
        return {**item, "content": [block for block in content if _type_of(block) != "tool_result"]}

    def with_placeholders(self, item: Object, placeholders: Sequence[str]) -> Object:
        blocks = list(item["content"])
        results = [place for place, block in enumerate(blocks) if _type_of(block) == "tool_result"]
        for place, placeholder in zip(results, placeholders, strict=True):
            if placeholder:
                blocks[place] = {**blocks[place], "content": placeholder}
        return {**item, "content": blocks}

    def only_sealed(self, item: Object) -> Object:
        return {**item, "content": [block for block in item["content"] if _type_of(block) in SEALED_TYPES]}

    def relinked(self, items: list[Object]) -> list[Object]:
        """The API refuses a block that points at nothing: a server tool's call or result alone, or a citation."""
        replies = {place: as_objects(item.get("content")) for place, item in enumerate(items) if _is_reply(item)}
        blocks = [block for reply in replies.values() for block in reply]
        calls = _calls(blocks)
        last = replies[max(replies)] if replies else []
        running = _calls(last) | _callers(last)
        whole = calls & (_results(blocks) | running)
        has_citations = any(block.get("citations") for block in blocks)

        sources: dict[str, list[Object]] = {source_type: [] for source_type in _SOURCE_TYPES}
        mended = []
        for item in items:
            if _is_reply(item):
                item = {**item, "content": [_paired(block, whole) for block in item["content"]]}
            if has_citations:
                for source in _sources_in(item.get("content")):
                    sources[source["type"]].append(source)
                if _is_reply(item):
                    item = {**item, "content": [_with_true_citations(block, sources) for block in item["content"]]}
            mended.append(item)
        return mended

    def prepend(self, item: Object, text: str) -> Object:
        leading = [block for block in as_objects(item.get("content")) if _type_of(block) in _LEADING_TYPES]
        if not leading:
            return with_prefix(item, text)
        rest = [block for block in item["content"] if _type_of(block) not in _LEADING_TYPES]
        return {**item, "content": [*leading, {"type": "text", "text": text}, *rest]}

    def without_thinking(self, item: Object) -> Object | None:
        content = item.get("content")
        if not isinstance(content, list):
            return item
        kept = [block for block in content if _type_of(block) not in THINKING_TYPES]
        if content and not kept:
            return None  # it held only thinking, and the API refuses an empty message
        return {**item, "content": kept}

    def place_summary(self, prompt: Prompt) -> Placed:
        system_messages, items = prompt.system_messages, prompt.items
        if not prompt.summary:
            return Placed(system_messages, items)
        # The model reads no message that comes before a compaction block.
        if prompt.placement == "user" and not any(map(_has_compaction, items)):
            return super().place_summary(prompt)
        if prompt.placement in ("merged", "joined") and system_messages:
            return Placed([with_suffix(system_messages[0], prompt.summary)], items)
        blocks = as_parts(system_messages[0]["content"]) if system_messages else []
        system = {"role": "system", "content": [*blocks, {"type": "text", "text": prompt.summary}]}
        return Placed([system], items, stands_alone=not system_messages)

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body = dict(request.body)
        system_messages, items, *_ = self.place_summary(prompt)
        if system_messages:
            body["system"] = system_messages[0]["content"]
        body["messages"] = items

        if prompt.max_tokens:
            _set_max_tokens(body, prompt.max_tokens)
        return body

    def reply(self, body: Object, request: Request | None) -> Reply:
        return read_reply(
            body.get("content"),
            stop_reason=body.get("stop_reason"),
            usage=as_object(body.get("usage")),
            context_management=body.get("context_management"),
        )

    def assembler(self, request: Request) -> StreamAssembler:
        return MessagesAssembler()

    def error(self, error: ProxyError) -> Object:
        return anthropic_error(error)


def _type_of(block: Any) -> str:
    return as_text(as_object(block).get("type"))


def _has_compaction(item: Object) -> bool:
    return any(_type_of(block) == "compaction" for block in as_objects(item.get("content")))


def _is_speech(block: Any) -> bool:
    """Whether a block beside tool results was written by a person.

    Agents put notes of their own there too, but inside a tag such as <system-reminder>.
    """
    if _type_of(block) != "text":
        return False
    text = as_text(block.get("text")).lstrip()
    return text != "" and not text.startswith("<")


def _read_block(block: Any) -> list[Part]:
    block_type = _type_of(block)
    if block_type == "tool_use":
        call_id = as_text(block.get("id"))
        return [read_call(call_id=call_id, name=as_text(block.get("name")), arguments=block.get("input") or {})]
    if block_type == "tool_result":
        nested = [part._replace(in_result=True) for part in read_content(block.get("content"))]
        call_id, failed = as_text(block.get("tool_use_id")), block.get("is_error") is True
        return [Part(Kind.RESULT, id=call_id, failed=failed, detail="error" if failed else ""), *nested]
    part = read_part(block)
    return [with_report(part) if block_type.endswith(("_tool_use", "_tool_result")) else part]


def _clips_of(blocks: list[Any], clip: Clip) -> list[Clip]:
    """One for each block. Where a message has several results, each can be fetched by itself."""
    numbers = list(accumulate(int(_type_of(block) == "tool_result") for block in blocks))
    has_several = max(numbers, default=0) > 1
    return [clip.of_result(number) if has_several else clip for number in numbers]


def _shorten_tool_block(block: Any, clip: Clip) -> Any:
    """Shorten a call or a result. Any other block is returned as it is."""
    block_type = _type_of(block)
    if block_type == "tool_use" and "input" in block:
        return {**block, "input": shorten_parsed_arguments(block["input"], clip)}
    if block_type == "tool_result" and "content" in block:
        return {**block, "content": shorten_content(block["content"], clip)}
    return block


def _set_max_tokens(body: Object, max_tokens: int) -> None:
    body["max_tokens"] = max_tokens
    # The API wants the thinking budget below `max_tokens`. One that no longer is gets half, to leave room for a reply.
    thinking = as_object(body.get("thinking"))
    budget = thinking.get("budget_tokens")
    if isinstance(budget, int) and budget >= max_tokens:
        body["thinking"] = {**thinking, "budget_tokens": max(max_tokens // 2, _MIN_THINKING_BUDGET)}


# The calls and results of the provider's own tools


def _open_ends(blocks: list[Object]) -> tuple[frozenset[str], frozenset[str]]:
    """The server calls that these blocks leave unanswered, and the earlier ones that they answer or act for."""
    calls, results = _calls(blocks), _results(blocks)
    return frozenset(calls - results), frozenset((results | _callers(blocks)) - calls)


def _is_reply(item: Object) -> bool:
    return item.get("role") == "assistant" and isinstance(item.get("content"), list)


def _calls(blocks: list[Object]) -> set[str]:
    return {as_text(block.get("id")) for block in blocks if block.get("type") in _CALL_TYPES}


def _results(blocks: list[Object]) -> set[str]:
    return {as_text(block.get("tool_use_id")) for block in blocks if _is_result(block)}


def _is_result(block: Object) -> bool:
    return as_text(block.get("type")).endswith("_tool_result")


def _callers(blocks: list[Object]) -> set[str]:
    """Code that the provider runs may call the client's tools, over any number of messages."""
    return {as_text(as_object(block.get("caller")).get("tool_id")) for block in blocks if "caller" in block} - {""}


def _paired(block: Any, whole: set[str]) -> Any:
    if not isinstance(block, dict):
        return block
    if block.get("type") in _CALL_TYPES and as_text(block.get("id")) not in whole:
        return _NOTE
    if _is_result(block) and as_text(block.get("tool_use_id")) not in whole:
        return _NOTE
    if "caller" in block and not _callers([block]) <= whole:
        return {name: value for name, value in block.items() if name != "caller"}
    return block


# Citations and their sources


def cites_by_number(data: bytes) -> bool:
    """Whether some JSON may hold a citation that has to be renumbered."""
    return b'"document_index"' in data or b'"search_result_index"' in data


def client_numbers(messages: Iterable[tuple[Object | None, Object | None]]) -> Numbers:
    """From each message as the client has it and as it was forwarded. Either may lack it.

    A citation names its source by its place among the request's documents. A new reply counts only those that were
    forwarded, so it is renumbered for the client.
    """
    numbers: dict[str, list[int | None]] = {field: [] for field in _INDEX_FIELDS.values()}
    totals = dict.fromkeys(numbers, 0)
    for message in messages:
        sources = [list(_sources_in(as_object(item).get("content"))) for item in message]
        for source_type, field in _INDEX_FIELDS.items():
            own, forwarded = ([one for one in found if one["type"] == source_type] for found in sources)
            left = enumerate(own, totals[field])
            numbers[field] += [next((at for at, one in left if _is_same(one, block)), None) for block in forwarded]
            totals[field] += len(own)
    return {field: [*found, totals[field]] for field, found in numbers.items()}


def renumbered(holder: Object, numbers: Numbers) -> Object | None:
    """A message, a block or an event with the client's numbers. None for an event that cites what the client lacks."""
    changed = dict(holder)
    for field in holder.keys() & numbers.keys():
        if (given := as_count(holder[field])) is not None:
            # Beyond the history's sources come those that the reply itself has fetched.
            place = min(given, len(numbers[field]) - 1)
            if (number := numbers[field][place]) is None:
                return None
            changed[field] = number + given - place
    for field in holder.keys() & _CITING_FIELDS:
        if as_objects(holder[field]):
            changed[field] = list(filter(None, (renumbered(one, numbers) for one in as_objects(holder[field]))))
        elif as_object(holder[field]):
            changed[field] = renumbered(holder[field], numbers)
            if changed[field] is None:
                return None
    return changed


def _is_same(own: Object, forwarded: Object) -> bool:
    """A plain text that is shortened is no document any more, and a PDF is never shortened. Other sources stay."""
    source = as_object(own.get("source"))
    if source.get("type") in ("text", "base64"):
        return source == forwarded.get("source") and own.get("title") == forwarded.get("title")
    return source.get("type") == as_object(forwarded.get("source")).get("type")


def _sources_in(content: Any) -> Iterator[Object]:
    """In the order in which the API numbers them. Tool results hold some, and a fetched page lies two levels down."""
    for block in [content] if isinstance(content, dict) else as_objects(content):
        if block.get("type") in _SOURCE_TYPES:
            yield block
        else:
            yield from _sources_in(block.get("content"))


def _with_true_citations(block: Any, sources: dict[str, list[Object]]) -> Any:
    citations = as_objects(as_object(block).get("citations"))
    if not citations:
        return block
    kept = [found for citation in citations if (found := _located(citation, sources))]
    bare = {name: value for name, value in block.items() if name != "citations"}
    return {**block, "citations": kept} if kept else bare


def _located(citation: Object, sources: dict[str, list[Object]]) -> Object | None:
    """The citation with its source's number in this prompt. None if the prompt lacks that source.

    A resent one may have been numbered for the client or for the provider, or before an edit, so its source is looked
    for by what the citation says of it.
    """
    if citation.get("type") == "web_search_result_location":
        return citation if any(one.get("url") == citation.get("url") for one in sources["web_search_result"]) else None
    for source_type, field in _INDEX_FIELDS.items():
        if field in citation:
            places = [place for place, source in enumerate(sources[source_type]) if _is_cited(source, citation)]
            if not places:
                return None
            return citation if citation[field] in places else {**citation, field: places[0]}
    return citation


def _is_cited(block: Object, citation: Object) -> bool:
    quote = "".join(as_text(citation.get("cited_text")).split())
    if block["type"] == "search_result":
        return block.get("source") == citation.get("source") and quote in _bare_text(block.get("content"))
    title = as_text(block.get("title"))
    if title != as_text(citation.get("document_title")):
        return False
    source = as_object(block.get("source"))
    if source.get("type") == "text":
        return citation.get("type") == "char_location" and quote in _bare_text(source.get("data"))
    if source.get("type") == "content":
        return citation.get("type") == "content_block_location" and quote in _bare_text(source.get("content"))
    # The text of a PDF or an uploaded file is not at hand, so only a title can tell it from one that is folded.
    return bool(title)


def _bare_text(content: Any) -> str:
    """Without whitespace, which a quote does not keep exactly."""
    text = as_text(content) or "".join(as_text(block.get("text")) for block in as_objects(content))
    return "".join(text.split())
