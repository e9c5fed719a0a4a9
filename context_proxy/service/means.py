"""What every part of the service works with."""

from collections.abc import Mapping
from dataclasses import dataclass

from context_proxy.concurrency.background import Background
from context_proxy.history.content import Count
from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.providers.upstream import Upstreams
from context_proxy.recall.search import Engines
from context_proxy.settings.schema import Settings
from context_proxy.store.rows import Store
from context_proxy.telemetry.observer import Observer


@dataclass(frozen=True, slots=True)
class Means:
    settings: Settings
    store: Store
    upstreams: Upstreams
    adapters: Mapping[str, ProtocolAdapter]
    engines: Engines
    observer: Observer
    count: Count
    background: Background
