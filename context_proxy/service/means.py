"""What every part of the service works with."""

from collections.abc import Mapping
from dataclasses import dataclass

from context_proxy.core.content import Count
from context_proxy.ports.dialect import Dialect
from context_proxy.ports.observer import Observer
from context_proxy.ports.search import Engines
from context_proxy.ports.store import Store
from context_proxy.ports.upstream import Upstreams
from context_proxy.service.background import Background
from context_proxy.settings.schema import Settings


@dataclass(frozen=True, slots=True)
class Means:
    settings: Settings
    store: Store
    upstreams: Upstreams
    dialects: Mapping[str, Dialect]
    engines: Engines
    observer: Observer
    count: Count
    background: Background
