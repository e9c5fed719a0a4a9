"""Keeps long LLM conversations inside the model's window: as a proxy, or as a library through `Engine`.

The names in `__all__` are the public Python surface. Every submodule may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from context_proxy.errors import ContextLengthError, ProxyError, StoreError, UsageError

if TYPE_CHECKING:
    from context_proxy.engine.library import Engine, Turn
else:

    def __getattr__(name: str) -> object:
        """The engine is imported when it is first used, so that `context-proxy --help` need not wait for it."""
        if name in ("Engine", "Turn"):
            return getattr(import_module("context_proxy.engine.library"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.2.0"
__all__ = ["ContextLengthError", "Engine", "ProxyError", "StoreError", "Turn", "UsageError", "__version__"]
