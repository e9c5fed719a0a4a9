"""The adapter for each protocol, and its form of the proxy's own tool, by the protocol's name."""

from collections.abc import Mapping

from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.protocols.chat.adapter import Chat
from context_proxy.protocols.chat.own_tool import ChatTool
from context_proxy.protocols.messages.adapter import Messages
from context_proxy.protocols.messages.own_tool import MessagesTool
from context_proxy.protocols.own_tool import OwnTool
from context_proxy.protocols.responses.adapter import Responses
from context_proxy.protocols.responses.own_tool import ResponsesTool

ADAPTERS: Mapping[str, ProtocolAdapter] = {adapter.name: adapter for adapter in (Chat(), Responses(), Messages())}
READERS = {name: adapter.read for name, adapter in ADAPTERS.items()}
OWN_TOOLS: dict[str, type[OwnTool]] = {Chat.name: ChatTool, Responses.name: ResponsesTool, Messages.name: MessagesTool}
