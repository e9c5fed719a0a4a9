"""See `__init__.py`."""

from context_proxy.protocols import ADAPTERS, READERS

__all__ = ["ADAPTERS", "READERS"]
