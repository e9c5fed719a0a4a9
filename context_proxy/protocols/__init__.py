"""The client protocols: Chat Completions, Responses and Messages.

Start at `base.py`, which says what the proxy needs from a protocol. Each folder provides that for one protocol, and the
modules beside them hold what they have in common.
"""

from collections.abc import Mapping

from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.protocols.chat.request import Chat
from context_proxy.protocols.messages.request import Messages
from context_proxy.protocols.responses.request import Responses

ADAPTERS: Mapping[str, ProtocolAdapter] = {adapter.name: adapter for adapter in (Chat(), Responses(), Messages())}
READERS = {name: adapter.read for name, adapter in ADAPTERS.items()}
