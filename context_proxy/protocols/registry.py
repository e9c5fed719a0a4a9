"""The adapter for each protocol, and its form of the proxy's own tool, by the protocol's name."""

from collections.abc import Mapping

from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.protocols.chat.hidden_tool import ChatTool
from context_proxy.protocols.chat.request import Chat
from context_proxy.protocols.hidden_tool import OwnTool
from context_proxy.protocols.messages.hidden_tool import MessagesTool
from context_proxy.protocols.messages.request import Messages
from context_proxy.protocols.responses.hidden_tool import ResponsesTool
from context_proxy.protocols.responses.request import Responses

ADAPTERS: Mapping[str, ProtocolAdapter] = {adapter.name: adapter for adapter in (Chat(), Responses(), Messages())}
READERS = {name: adapter.read for name, adapter in ADAPTERS.items()}
OWN_TOOLS: dict[str, type[OwnTool]] = {Chat.name: ChatTool, Responses.name: ResponsesTool, Messages.name: MessagesTool}
