"""The adapter for OpenAI Responses.

The `input` is a list of items, and only some of them are messages with a role. Reasoning, each tool call and each tool
result are items of their own, so one reply is usually several items. New types appear often, so calls and results are
recognised by their shape and not from a list.

The system prompt has two sources: the `instructions` field, and the system messages at the start of the input. The
rest of the proxy sees one list, in which the instructions come first as a system message of a made-up type.

A request may name earlier history in place of sending it, by `previous_response_id`, `conversation` or item
references. `parse` only reports those IDs. The proxy fills the history in from its own store, so the provider never
sees them.
"""

import re
from collections.abc import Sequence
from typing import Any

from context_proxy.errors import invalid
from context_proxy.history.message import Content, Kind, Part, Role, digest
from context_proxy.protocols import base
from context_proxy.protocols.base import (
    INSTRUCTIONS,
    Prompt,
    ProtocolAdapter,
    Reply,
    Request,
    StreamAssembler,
)
from context_proxy.protocols.clip import Clip, clip_strings, shorten_arguments, shorten_content
from context_proxy.protocols.parts import (
    BLOB_CHARS_PER_TOKEN,
    MEDIA_NAMES,
    effects_of_item,
    read_call,
    read_content,
    read_opaque,
)
from context_proxy.protocols.provider_tools import rest_of_call, with_report
from context_proxy.protocols.responses.compaction import unpack
from context_proxy.protocols.responses.hidden_tool import ResponsesTools, tools_in_input
from context_proxy.protocols.responses.reply import ResponsesAssembler, read_reply
from context_proxy.size_limits import check_name, is_name
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_MADE_ID = re.compile(r"(?:msg|item)_cp[0-9a-f]+")
# The types whose status is optional in a request, and required in a list.
_WITH_STATUS = (
    *("message", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "computer_call_output"),
)

# Any other role is read as the user's.
_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "assistant": Role.ASSISTANT}

_RESULT_SUFFIXES = ("_output", "_response")  # as in "function_call_output" and "mcp_approval_response"
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")  # each type of call uses one of these
_BULKY_FIELDS = ("input", "output", "action", "operation", "results", "code")  # of custom and built-in tools' items
_UNEDITED_TYPES = ("reasoning", "program", "additional_tools")  # these have to go back exactly as they came

_CLIENT_TYPES = ("function", "custom", "namespace", "local_shell", "apply_patch", "computer", "computer_use_preview")

_MIN_OUTPUT_TOKENS = 16  # the smallest `max_output_tokens` that the API accepts


class Responses(ProtocolAdapter):
    name = "responses"
    hidden_tools = ResponsesTools
    field = "input"
    system_field = "instructions"
    text_type = "input_text"

    def parse(self, body: Object) -> Request:
        if body.get("background"):
            raise invalid("background", "is not supported: the proxy has to see the reply in order to store it")

        follows, conversation = None, _conversation_of(body)
        echo: Object = {"conversation": {"id": conversation}} if conversation else {}
        if body.get("previous_response_id"):
            follows = check_name("previous_response_id", body["previous_response_id"])
            echo = {"previous_response_id": follows}
        if follows and conversation:
            raise invalid("conversation", "cannot be used together with 'previous_response_id'")
        is_appended = bool(follows or conversation)
        # An earlier response, or a prompt template kept by the provider, gives the model something to answer.
        all_items = _input_of(body, may_be_empty=is_appended or bool(body.get("prompt")))
        all_items, compaction = unpack(_without_made_ids(all_items))
        instructions = _instructions_of(body)

        # After a stored reply, even a leading system message is in the middle of the conversation.
        offset = 0 if is_appended else base.count_system_messages(all_items)
        items = all_items[offset:]
        if compaction:
            compaction = compaction._replace(place=compaction.place - offset)
        return Request(
            body=body,
            system_messages=instructions + all_items[:offset],
            items=items,
            offset=offset,
            follows=follows,
            conversation=conversation,
            compaction=None if is_appended else compaction,
            asks_to_compact=bool(items) and items[-1].get("type") == "compaction_trigger",
            echo=echo,
            references=_references_in(items, offset=offset),
            retrievable=body.get("store") is not False,
            tools=base.tools_of(body, "tools", "text"),
            max_tokens=base.max_tokens_of(body, "max_output_tokens"),
            stream=base.stream_of(body),
            json_mode=base.is_json_mode(as_object(body.get("text")).get("format")),
            model=base.model_of(body),
        )

    def read(self, item: Object) -> Content:
        role_name = as_text(item.get("role"))
        if role_name:
            role = _ROLES.get(role_name, Role.USER)
            if item.get("type") == "additional_tools":
                tools = tuple(as_objects(item.get("tools")))
                return Content(role, read_content(item.get("content")), tools=tools, effects=effects_of_item(item))
            return Content(role, read_content(item.get("content")), continues=role is Role.ASSISTANT)

        item_type = as_text(item.get("type"))
        if not item_type or item_type == "message":
            raise ValueError("it has no 'role'")
        call_id = as_text(item.get("call_id"))
        if item_type.endswith(_RESULT_SUFFIXES):
            result = Part(Kind.RESULT, id=call_id, failed=_has_failed(item))
            return Content(Role.TOOL, [result, *_read_output(item)], resumes=_resumed_by(item))

        if item_type == "reasoning":
            parts = [_read_reasoning(item)]
        elif call_id:
            name = as_text(item.get("name")) or item_type  # a built-in tool has no name
            call = read_call(call_id=call_id, name=name, arguments=_arguments_of(item))
            parts = [call._replace(detail=as_text(item.get("namespace")))]
            if item_type != "function_call" and item.keys().isdisjoint(_ARGUMENT_FIELDS):
                parts.append(rest_of_call(item))
        else:
            # Something that the provider did itself, such as a web search. A client may send it back without its ID.
            parts = [with_report(read_opaque({**item, "id": None}))]
        return Content(
            Role.ASSISTANT,
            parts,
            continues=True,
            effects=effects_of_item(item),
            opens=_opened_by(item),
            resumes=_resumed_by(item),
        )

    def has_client_tools(self, body: Object) -> bool:
        return any(map(_is_run_by_client, as_objects(body.get("tools")) + tools_in_input(body)))

    def count_messages(self, system_messages: list[Object]) -> int:
        return len(without_instructions(system_messages))

    def inherit(self, system_messages: list[Object], stored: list[Object]) -> list[Object]:
        """As at OpenAI, system messages carry over from earlier requests and `instructions` does not."""
        if without_instructions(system_messages):
            return system_messages
        return system_messages + without_instructions(stored)

    def shorten(self, item: Object, clip: Clip) -> Object:
        if item.get("type") in _UNEDITED_TYPES:
            return item
        short = dict(item)
        if "role" in item:
            text_type = "output_text" if item["role"] == "assistant" else "input_text"
            short["content"] = shorten_content(item.get("content"), clip, text_type=text_type)
        elif isinstance(item.get("output"), str | list):
            short["output"] = shorten_content(item["output"], clip, text_type="input_text")
        elif "arguments" in item:
            short["arguments"] = shorten_arguments(item["arguments"], clip)
        else:
            for field in _BULKY_FIELDS:
                if field in item:
                    short[field] = clip_strings(item[field], clip)
        return short

    def without_thinking(self, item: Object) -> Object | None:
        return None if item.get("type") == "reasoning" else item

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body = dict(request.body)
        for field in request.echo:
            del body[field]  # the prompt holds that history

        system_messages, items, *_ = self.place_summary(prompt)
        if system_messages and system_messages[0].get("type") == INSTRUCTIONS:
            body["instructions"] = system_messages[0]["content"]

        # An input that was a plain string, or absent, stays that way unless something has been added to it.
        items = without_instructions(system_messages) + items
        is_the_original_string = items == [{"role": "user", "content": body.get("input")}]
        if items and not is_the_original_string:
            body["input"] = items

        if prompt.max_tokens:
            body["max_output_tokens"] = prompt.max_tokens
        return body

    def question(self, messages: list[Object], max_tokens: int) -> Object:
        return {
            "input": messages,
            "max_output_tokens": max(max_tokens, _MIN_OUTPUT_TOKENS),
            "store": False,
        }

    def reply(self, body: Object, request: Request | None) -> Reply:
        return read_reply(body, echo=request.echo if request else {})

    def assembler(self, request: Request) -> StreamAssembler:
        return ResponsesAssembler(request.echo)


def without_instructions(system_messages: list[Object]) -> list[Object]:
    return [item for item in system_messages if item.get("type") != INSTRUCTIONS]


def _is_run_by_client(tool: Object) -> bool:
    if tool.get("type") == "shell":
        return not as_text(as_object(tool.get("environment")).get("type")).startswith("container")
    return tool.get("type") in _CLIENT_TYPES or tool.get("execution") == "client"


def _conversation_of(body: Object) -> str | None:
    given = body.get("conversation")
    if given is None:
        return None
    return check_name("conversation", given.get("id") if isinstance(given, dict) else given)


def _input_of(body: Object, *, may_be_empty: bool) -> list[Object]:
    given = body.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if given is None and may_be_empty:
        return []
    return base.items_of(body, "input", may_be_empty=may_be_empty)


def _instructions_of(body: Object) -> list[Object]:
    """The `instructions` field as a list of one system message, or of none."""
    instructions = body.get("instructions")
    if not isinstance(instructions, str | None):
        raise invalid("instructions", "must be a string")
    if not instructions:
        return []
    return [{"type": INSTRUCTIONS, "role": "system", "content": instructions}]


def _references_in(items: list[Object], *, offset: int) -> dict[int, str]:
    """The ID in each item that only names a stored one, by the item's index."""
    references = {}
    for index, item in enumerate(items):
        if "role" not in item and _is_reference(item):
            references[index] = check_name(f"input[{offset + index}].id", item.get("id"))
    return references


def _is_reference(item: Object) -> bool:
    """Whether it only names a stored item. The API lets a reference leave its type out."""
    if "role" in item:
        return False
    return item["type"] == "item_reference" if "type" in item else "id" in item


def _opened_by(item: Object) -> frozenset[str]:
    """A program calls the client's tools over several steps, and an MCP call waits for the client's approval."""
    field = {"program": "call_id", "mcp_approval_request": "id"}.get(as_text(item.get("type")))
    return frozenset([as_text(item.get(field))] if field else ())


def _resumed_by(item: Object) -> frozenset[str]:
    ids = item.get("approval_request_id"), as_object(item.get("caller")).get("caller_id")
    return frozenset(filter(None, map(as_text, ids)))


def _read_output(result: Object) -> list[Part]:
    output = result.get("output")
    if isinstance(output, str | list):
        return [part if part.name in MEDIA_NAMES else with_report(part) for part in read_content(output)]
    return [with_report(read_opaque(result))]  # a screenshot, for example


def _has_failed(result: Object) -> bool:
    """A shell's result has an outcome for each command."""
    outcomes = [as_object(one.get("outcome")) for one in as_objects(result.get("output"))]
    return result.get("status") == "failed" or any(one and one.get("exit_code") != 0 for one in outcomes)


def _read_reasoning(item: Object) -> Part:
    pieces = as_objects(item.get("summary")) + as_objects(item.get("content"))
    text = "".join(as_text(piece.get("text")) for piece in pieces)
    encrypted = as_text(item.get("encrypted_content"))
    # Two replies to one question can have the same words but different reasoning, and the provider refuses one reply
    # with the other's reasoning. So here, unlike in the other protocols, thinking is part of a message's identity.
    identity = digest(jsonio.encode_text(encrypted or as_text(item.get("id")) or text)).hex()
    return Part(Kind.THINKING, text, id=identity, estimate=len(encrypted) // BLOB_CHARS_PER_TOKEN)


def _arguments_of(call: Object) -> Any:
    for field in _ARGUMENT_FIELDS:
        if call.get(field):
            return call[field]
    return "{}"


# Items as the API lists them


def item_list(items: Sequence[Object], *, has_more: bool) -> Object:
    return {
        "object": "list",
        "data": items,
        "first_id": items[0]["id"] if items else None,
        "last_id": items[-1]["id"] if items else None,
        "has_more": has_more,
    }


def in_full(item: Object, item_id: str) -> Object:
    """As a list gives it. A client may send a message with no type, a string for its content, and no ID."""
    full = {**item, "id": item_id}
    if "role" in item:
        full |= {"type": "message", "content": _parts_of(item)}
    if full.get("type") in _WITH_STATUS and not full.get("status"):
        full["status"] = "completed"
    return full


def given_id(item: Object) -> str | None:
    return item["id"] if is_name(item.get("id")) else None


def made_id(item: Object, unique: bytes) -> str:
    """For an item that came with no ID. It loses it again on its way to a provider, which would not find it."""
    return f"{'msg' if 'role' in item else 'item'}_cp{unique.hex()}"


def _without_made_ids(items: list[Object]) -> list[Object]:
    return [_without_id(item) if "id" in item and _has_made_id(item) else item for item in items]


def _has_made_id(item: Object) -> bool:
    return _MADE_ID.fullmatch(as_text(item["id"])) is not None and not _is_reference(item)


def _without_id(item: Object) -> Object:
    return {field: value for field, value in item.items() if field != "id"}


def _parts_of(message: Object) -> list[Object]:
    content = message.get("content")
    if isinstance(content, str):
        content = [{"type": "output_text" if message["role"] == "assistant" else "input_text", "text": content}]
    return [_part_in_full(part) for part in as_objects(content)]


def _part_in_full(part: Object) -> Object:
    if part.get("type") == "output_text":
        return {"annotations": [], **part}
    return {"detail": "auto", **part} if part.get("type") == "input_image" else part
