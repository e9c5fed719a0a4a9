"""Histories as the pure modules take them."""

from context_proxy.history.message import MessageReader
from context_proxy.protocols import ADAPTERS
from context_proxy.providers import catalog


def reader_for(protocol="chat", count=catalog.count):
    return MessageReader(protocol, ADAPTERS[protocol].read, count)


def path_of(items, protocol="chat", count=catalog.count):
    return reader_for(protocol, count).extended((), items)
