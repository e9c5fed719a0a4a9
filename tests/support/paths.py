"""Histories as the pure modules take them."""

from context_proxy.history.message import MessageReader
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers import bundled


def reader_for(protocol="chat", count=bundled.count):
    return MessageReader(protocol, ADAPTERS[protocol].read, count)


def path_of(items, protocol="chat", count=bundled.count):
    return reader_for(protocol, count).extended((), items)
