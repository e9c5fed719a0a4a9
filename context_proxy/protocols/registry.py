"""The adapter for each protocol, by name."""

from collections.abc import Mapping

from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.protocols.chat.adapter import Chat
from context_proxy.protocols.messages.adapter import Messages
from context_proxy.protocols.responses.adapter import Responses

ADAPTERS: Mapping[str, ProtocolAdapter] = {adapter.name: adapter for adapter in (Chat(), Responses(), Messages())}
READERS = {name: adapter.read for name, adapter in ADAPTERS.items()}
