"""Counts a message as one model does.

A message's stored count is shared by all routes, so it has round figures for whatever depends on the model or on the
request. A `Meter` replaces those: for pictures, PDFs, deferred tools, and parts that define tools.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, field

from context_proxy.history.content import Content, CountTokens, Part, tool_tokens
from context_proxy.planning.vision import Vision
from context_proxy.protocols import dimensions
from context_proxy.protocols.parts import BLOB_CHARS_PER_TOKEN
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_DEFINING_TYPES = ("tool_search_output", "mcp_list_tools", "tool_addition", "configuration_update")


class Meter(Struct, frozen=True):
    count: CountTokens
    vision: Vision | None = None
    defers_tools: bool = False  # the upstream keeps a tool with `defer_loading` from the model until it is loaded
    deferred: Mapping[str, Object] = field(default_factory=dict)  # the request's tools of that kind, by name

    def measured(self, content: Content) -> Content:
        parts = [
            part._replace(estimate=self._estimate(part, part.source)) if part.source else part for part in content.parts
        ]
        return content._replace(parts=parts, tools=tuple(self.shown(list(content.tools))))

    def tokens(self, content: Content) -> int:
        return self.measured(content).tokens(self.count)

    def shown(self, tools: Any) -> Any:
        """A list of tools as the model first sees it. OpenAI shows a deferred function's name and description."""
        if not self.defers_tools or not isinstance(tools, list):
            return tools
        shown = []
        for tool in as_objects(tools):
            if isinstance(tool.get("tools"), list):  # a namespace
                shown.append({**tool, "tools": [one for one in as_objects(tool["tools"]) if not _is_deferred(one)]})
            elif not _is_deferred(tool):
                shown.append(tool)
            elif tool.get("type") == "function":
                shown.append({"name": tool.get("name"), "description": tool.get("description")})
        return shown

    def _estimate(self, part: Part, source: Object) -> int:
        if self.vision and part.name == "image":
            detail = source.get("detail") or as_object(source.get("image_url")).get("detail")
            return self.vision.picture_tokens(dimensions.picture_size(source), as_text(detail))
        if self.vision and part.name in ("file", "web_fetch_tool_result"):
            return dimensions.pdf_pages(source) * self.vision.page_tokens or part.estimate
        if part.name == "compaction" and not part.text:
            return max(part.estimate, len(as_text(source.get("encrypted_content"))) // BLOB_CHARS_PER_TOKEN)

        # The provider puts a deferred tool's definition in the place of each reference to it.
        loaded = [self.deferred[name] for name in _referenced(source) if name in self.deferred]
        estimate = part.estimate
        if part.name in _DEFINING_TYPES:
            estimate = max(estimate, tool_tokens(source, self.count) - self.count(part.text))
        return estimate + (tool_tokens(loaded, self.count) if loaded else 0)


def deferred_tools(tools: Any) -> dict[str, Object]:
    return {as_text(tool.get("name")): tool for tool in as_objects(tools) if _is_deferred(tool)}


def _is_deferred(tool: Object) -> bool:
    return tool.get("defer_loading") is True


def _referenced(block: Object) -> Iterator[str]:
    """A reference stands alone in a client's tool result, in a list in a search result, or in a `tool_addition`."""
    references = [block, *as_objects(as_object(block.get("content")).get("tool_references"))]
    if block.get("type") == "tool_addition":
        references.append(as_object(block.get("tool")))
    for reference in references:
        if reference.get("type") == "tool_reference":
            yield as_text(reference.get("tool_name") or reference.get("name"))
