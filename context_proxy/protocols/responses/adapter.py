"""OpenAI Responses."""

from context_proxy.errors import ProxyError, invalid
from context_proxy.history.content import Content, Kind, Part, Role
from context_proxy.history.messages import digest
from context_proxy.limits import check_name
from context_proxy.protocols import envelope, parts
from context_proxy.protocols.adapter import Prompt, Reply, Request, StreamAssembler
from context_proxy.protocols.responses.stream import ResponsesAssembler, read_reply
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_objects, as_text

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "assistant": Role.ASSISTANT}
_INSTRUCTIONS = "instructions"  # the type of the system message that stands for that field
_BULKY_FIELDS = ("input", "output", "action", "operation", "results", "code")
_UNSUPPORTED = {
    "background": "is not supported: the proxy has to see the reply in order to store it",
    "conversation": "is not supported: the provider would hold the history. Use previous_response_id",
}


class Responses:
    name = "responses"
    field = "input"
    summary_is_message = True

    def parse(self, body: Object) -> Request:
        for field, problem in _UNSUPPORTED.items():
            if body.get(field):
                raise invalid(field, problem)
        follows = body.get("previous_response_id")
        follows = check_name("previous_response_id", follows) if follows else None
        if isinstance(text := body.get("input"), str):
            items = [{"role": "user", "content": text}]
        elif text is None and (follows or body.get("prompt")):
            items = []
        else:
            items = envelope.items_of(body, "input", may_be_empty=bool(follows or body.get("prompt")))
        if not isinstance(instructions := body.get("instructions"), str | None):
            raise invalid("instructions", "must be a string")
        skip = 0 if follows else envelope.count_leading(items)  # after a stored reply they are in mid-conversation
        system_messages = [{"type": _INSTRUCTIONS, "role": "system", "content": instructions}] if instructions else []
        system_messages, items = system_messages + items[:skip], items[skip:]
        references = {
            index: check_name(f"input[{index + skip}].id", item.get("id"))
            for index, item in enumerate(items)
            if "role" not in item and item.get("type", "id" in item and "item_reference") == "item_reference"
        }
        tools = envelope.tools_of(body, "tools", "text")
        options = envelope.max_tokens_of(body, "max_output_tokens"), envelope.stream_of(body), follows, references
        return Request(
            body, envelope.model_of(body), system_messages, items, skip, tools, *options, body.get("store") is not False
        )

    def read(self, item: Object) -> Content:
        kind, call_id = as_text(item.get("type")), as_text(item.get("call_id"))
        if role_name := as_text(item.get("role")):
            role = _ROLES.get(role_name, Role.USER)
            return Content(role, parts.read_content(item.get("content")), continues=role is Role.ASSISTANT)
        if not kind or kind == "message":
            raise ValueError("it has no 'role'")
        if kind.endswith(("_output", "_response")):
            output = item.get("output")
            found = parts.read_content(output) if isinstance(output, str | list) else [parts.opaque(item)]
            return Content(Role.TOOL, [Part(Kind.RESULT, id=call_id), *found])
        if kind == "reasoning":
            text = "".join(as_text(p.get("text")) for key in ("summary", "content") for p in as_objects(item.get(key)))
            sealed = as_text(item.get("encrypted_content"))
            # Two replies to one question each have their own, and the provider refuses one with the other's.
            identity = digest(jsonio.encode_text(sealed or as_text(item.get("id")) or text)).hex()
            part = Part(Kind.THINKING, text, identity, estimate=len(sealed) // 8)
        elif call_id:
            given = next((item[key] for key in ("arguments", "input", "action", "operation") if item.get(key)), "{}")
            part = Part(Kind.CALL, parts.call_arguments(given), call_id, as_text(item.get("name")) or kind)
        else:
            part = parts.opaque({**item, "id": None})
        return Content(Role.ASSISTANT, [part], continues=True)

    def count_messages(self, system_messages: list[Object]) -> int:
        return len(_messages(system_messages))

    def inherit(self, system_messages: list[Object], stored: list[Object]) -> list[Object]:
        """As at OpenAI, system messages carry over from earlier requests and `instructions` does not."""
        return system_messages if _messages(system_messages) else system_messages + _messages(stored)

    def shorten(self, item: Object, keep: int) -> Object:
        short = dict(item)
        if "role" in item:
            text_type = "output_text" if item["role"] == "assistant" else "input_text"
            short["content"] = parts.shorten_content(item.get("content"), keep, text_type)
        elif isinstance(item.get("output"), str | list):
            short["output"] = parts.shorten_content(item["output"], keep, "input_text")
        elif "arguments" in item:
            short["arguments"] = parts.shorten_arguments(item["arguments"], keep)
        elif item.get("type") != "reasoning":
            short.update({key: parts.clip_strings(item[key], keep) for key in _BULKY_FIELDS if key in item})
        return short

    def without_results(self, item: Object) -> Object:
        return item

    def unmarked(self, item: Object) -> Object:
        return parts.without_cache_marks(item)

    def prepend(self, item: Object, text: str) -> Object:
        return parts.with_prefix(item, text, "input_text")

    def without_thinking(self, item: Object) -> Object | None:
        return None if item.get("type") == "reasoning" else item

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body = {key: value for key, value in request.body.items() if key != "previous_response_id" or not value}
        system_messages, items = envelope.with_summary(prompt, prompt.system_messages, "input_text")
        if system_messages and system_messages[0].get("type") == _INSTRUCTIONS:
            body["instructions"] = system_messages[0]["content"]
        items = _messages(system_messages) + items
        if items and items != [{"role": "user", "content": body.get("input")}]:
            body["input"] = items
        if prompt.max_tokens:
            body["max_output_tokens"] = prompt.max_tokens
        return body

    def question(self, text: str, max_tokens: int) -> Object:
        return {"input": [{"role": "user", "content": text}], "max_output_tokens": max(max_tokens, 16), "store": False}

    def reply(self, body: Object, request: Request | None) -> Reply:
        return read_reply(body, request.follows if request else None)

    def assembler(self, request: Request) -> StreamAssembler:
        return ResponsesAssembler(request.follows)

    def error(self, error: ProxyError) -> Object:
        return envelope.openai_error(error)

    def export(self, system_messages: list[Object], items: list[Object]) -> Object:
        instructions = (
            {"instructions": system_messages[0]["content"]} if system_messages != _messages(system_messages) else {}
        )
        return {"protocol": self.name, **instructions, "messages": _messages(system_messages) + items}

    def from_export(self, document: Object) -> Request:
        kept = {key: document.get(key) for key in ("instructions", "tools")}
        return self.parse({"model": "none", "input": document.get("messages"), **kept})


def _messages(system_messages: list[Object]) -> list[Object]:
    return [item for item in system_messages if item.get("type") != _INSTRUCTIONS]
