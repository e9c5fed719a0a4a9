"""A kept message as it is forwarded. The planner counts, the prompt holds and the inspector shows this one form."""

from collections.abc import Callable

from context_proxy.history.exchange import TOOL_NAME, ref_of
from context_proxy.history.message import RESULT_ROLES, Message, Path
from context_proxy.planning.checkpoint import Checkpoint, Form, Pin
from context_proxy.planning.pins import STUB_CHARACTERS
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.protocols.media import without_media
from context_proxy.protocols.shortening import Clip, WayBack
from context_proxy.protocols.tokens import Meter
from context_proxy.text.jsonio import Object


def shaped(item: Object, message: Message, checkpoint: Checkpoint, adapter: ProtocolAdapter) -> Object:
    """`item` is a sending of the message. The result is without any recalled passages."""
    item = _shortened(item, message, checkpoint, adapter)
    places = checkpoint.media_left_out.get(message.index)
    return without_media(item, places, adapter.name) if places else item


def _shortened(item: Object, message: Message, checkpoint: Checkpoint, adapter: ProtocolAdapter) -> Object:
    index = message.index
    if index not in checkpoint.shortened and index not in checkpoint.pins:
        return item
    way_back = _way_back(message) if checkpoint.offers_tool else None
    if index in checkpoint.shortened:
        item = adapter.shorten(item, Clip(checkpoint.shortened[index].keep, way_back))
    if index in checkpoint.pins:
        item = _in_form(item, checkpoint.pins[index], way_back, adapter)
    return item


def _way_back(message: Message) -> WayBack:
    return WayBack(TOOL_NAME, ref_of(message.index), "tool result" if message.role in RESULT_ROLES else "text")


def _in_form(item: Object, pin: Pin, way_back: WayBack | None, adapter: ProtocolAdapter) -> Object:
    if pin.form is Form.WHOLE:
        return item
    if pin.form is Form.WORDS:
        return adapter.without_results(item)
    if pin.form is Form.SEALED:
        return adapter.only_sealed(item)
    # Places count only the parts that say something, since a client may add or drop empty ones when it resends.
    parts = adapter.read(item).significant_parts()
    chosen = [parts[place] for place in pin.parts]
    if pin.form is Form.TEXTS:
        return {"role": "user", "content": "\n\n".join(part.text for part in chosen)}
    return adapter.shorten_other_results(item, Clip(STUB_CHARACTERS, way_back), spared={part.id for part in chosen})


class ItemMeasure:
    """The planner's `Measure`, for a history whose items come from `item_at`."""

    def __init__(
        self,
        path: Path,
        item_at: Callable[[int], Object],
        adapter: ProtocolAdapter,
        meter: Meter,
        *,
        offers_tool: bool,
    ) -> None:
        self._path = path
        self._item_at = item_at
        self._last_item: tuple[int, Object] | None = None  # one message is measured many times in a row
        self._adapter = adapter
        self._meter = meter
        self._offers_tool = offers_tool

    def shortened(self, index: int, keep: int) -> int:
        return self._tokens(self._adapter.shorten(self._item(index), Clip(keep, self._way_back(index))))

    def pinned(self, index: int, pin: Pin) -> int:
        return self._tokens(_in_form(self._item(index), pin, self._way_back(index), self._adapter))

    def _way_back(self, index: int) -> WayBack | None:
        return _way_back(self._path[index]) if self._offers_tool else None

    def _item(self, index: int) -> Object:
        if self._last_item is None or self._last_item[0] != index:
            self._last_item = index, self._item_at(index)
        return self._last_item[1]

    def _tokens(self, item: Object) -> int:
        return self._meter.tokens(self._adapter.read(item))
