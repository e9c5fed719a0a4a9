"""The pure planner on a list of chat messages, request by request."""

import math

from context_proxy.planning.checkpoint import GAP_TEXT, Checkpoint, Join
from context_proxy.planning.focus import find_focus
from context_proxy.planning.pins import PinSettings
from context_proxy.planning.planner import Planner
from context_proxy.prompt.render import ItemMeasure, shaped
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.media_tokens import Meter
from tests.support.paths import path_of, reader_for

CHAT = ADAPTERS["chat"]


def count(text):
    return math.ceil(len(text) / 4)


def planner_for(messages, limits, history=None):
    history, reader = history or path_of(messages, count=count), reader_for(count=count)
    measure = ItemMeasure(history, messages.__getitem__, CHAT, Meter(count), offers_tool=False)
    return Planner(history, find_focus(history, reader), limits, PinSettings(), reader, measure)


def requests(messages, limits):
    """The planner and the checkpoint of each request that the history was made by, and whether it compressed."""
    path, checkpoint = path_of(messages, count=count), Checkpoint()
    for length in range(1, len(messages) + 1):
        if length == len(messages) or messages[length]["role"] == "assistant":
            planner = planner_for(messages, limits, path[:length])
            held = planner.hold(checkpoint)
            checkpoint = held or planner.compress(checkpoint).checkpoint
            yield planner, checkpoint, held is None


def forwarded(messages, planner, checkpoint):
    sent, joins = [], checkpoint.joins(planner.history)
    for index in checkpoint.kept(len(planner.history)):
        item = shaped(messages[index], planner.history[index], checkpoint, CHAT)
        if joins.get(index) is Join.MERGE:
            item = CHAT.merged(sent.pop(), item)
        elif joins.get(index) is Join.MERGE_OVER_GAP:
            item = CHAT.merged(sent.pop(), CHAT.prepend(item, f"{GAP_TEXT}\n\n"))
        elif joins.get(index) is Join.NOTE:
            sent[-1] = CHAT.merged(sent[-1], {"role": "user", "content": GAP_TEXT})
        elif index in joins:
            sent += [{"role": role, "content": GAP_TEXT} for role in joins[index].value]
        sent.append(item)
    return sent
