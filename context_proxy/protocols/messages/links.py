"""Blocks that point at other blocks: a server tool's call and its result, and a citation and its source.

The API refuses a block that points at nothing, so once messages are folded or shortened the loose ends are removed.

A citation names its source by its place among the request's documents. A new reply counts only those that were
forwarded, so it is renumbered for the client. A resent one may have been numbered in either way, or before an edit, so
its source is looked for by what the citation says of it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_SOURCE_TYPES = ("document", "search_result", "web_search_result")
_INDEX_FIELDS = {"document": "document_index", "search_result": "search_result_index"}
_NOTE = {"type": "text", "text": "[Tool use left out.]"}
_CITING_FIELDS = ("content", "content_block", "delta", "citations", "citation")

# By the citation's field: the client's number for each forwarded source, and for the one that would come next.
Numbers = Mapping[str, Sequence[int | None]]


def open_ends(blocks: list[Object]) -> tuple[frozenset[str], frozenset[str]]:
    """The server calls that these blocks leave unanswered, and the earlier ones that they answer or act for."""
    calls, results = _calls(blocks), _results(blocks)
    return frozenset(calls - results), frozenset((results | _callers(blocks)) - calls)


def relinked(items: list[Object]) -> list[Object]:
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


def cites_by_number(data: bytes) -> bool:
    """Whether some JSON may hold a citation that has to be renumbered."""
    return b'"document_index"' in data or b'"search_result_index"' in data


def client_numbers(messages: Iterable[tuple[Object | None, Object | None]]) -> Numbers:
    """From each message as the client has it and as it was forwarded. Either may lack it."""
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
