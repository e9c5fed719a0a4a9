"""The lasting effects of items that change the tools or the settings, or that stand for a compacted history.

A tool has two settings. Its definition holds until it is defined again, even while the tool is withdrawn, since a later
item may bring it back by name. Whether it is offered holds until the next item that names it.
"""

from collections.abc import Iterator

from context_proxy.history.content import Effect
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_COMPACTION = Effect("compaction")  # each takes in the one before
_OFFERED = "offered "
_NAMING_FIELDS = ("server_name", "mcp_server_name", "server_label", "namespace", "name")


def effects_of_message(message: Object) -> tuple[Effect, ...]:
    """For Anthropic Messages."""
    settings = as_object(message.get("output_config"))
    effects = [Effect(name) for name, value in settings.items() if value is not None]
    for block in as_objects(message.get("content")):
        if block.get("type") == "compaction" and block.get("content"):  # with none, it failed and does nothing
            effects.append(_COMPACTION)
            for change in as_objects(block.get("tool_changes")):
                effects += _of_tool_change(change)
        elif block.get("type") in ("tool_addition", "tool_removal"):
            effects += _of_tool_change(block)
    return tuple(effects)


def effects_of_item(item: Object) -> tuple[Effect, ...]:
    """For Responses."""
    item_type = item.get("type")
    if item_type == "compaction":
        return (_COMPACTION,)
    if item_type == "additional_tools":
        return tuple(effect for tool in as_objects(item.get("tools")) for effect in _of_definition(tool))
    if item_type == "configuration_update":
        return tuple(_of_update(item))
    return ()


def _of_update(update: Object) -> Iterator[Effect]:
    for group, settings in update.items():
        if group != "tools":
            yield from (Effect(f"{group}.{name}") for name, value in as_object(settings).items() if value is not None)
    tools = as_object(update.get("tools"))
    if tools.get("replace") is not None:
        yield Effect(_OFFERED, resets=True)
    for entry in as_objects(tools.get("replace")) + as_objects(tools.get("add")):
        if "reference" in entry:
            yield from _of_reference(as_object(entry["reference"]))
        else:
            yield from _of_definition(as_object(entry.get("definition")) or entry)
    for reference in as_objects(tools.get("remove")):
        yield from _of_reference(reference)


def _of_tool_change(block: Object) -> Iterator[Effect]:
    tool = as_object(block.get("tool"))
    return _of_definition(as_object(tool["definition"])) if "definition" in tool else _of_reference(tool)


def _of_definition(tool: Object) -> Iterator[Effect]:
    for name in _names_of(tool):
        yield Effect(f"defined {name}")
        yield Effect(_OFFERED + name)


def _of_reference(reference: Object) -> Iterator[Effect]:
    for name in _names_of(reference):
        yield Effect(_OFFERED + name, needs=f"defined {name}")


def _names_of(tool: Object) -> list[str]:
    """A hosted tool has only a type. A namespace may come a few tools at a time, so each of those is named too."""
    name = "/".join(filter(None, (as_text(tool.get(field)) for field in _NAMING_FIELDS))) or as_text(tool.get("type"))
    members = tool.get("tools")
    if not isinstance(members, list) or not members:
        return [name]
    return [f"{name}/{as_text(as_object(member).get('name')) or as_text(member)}" for member in members]
