"""See incoming.py."""

from context_proxy.history.incoming import placeholders_of

__all__ = ["placeholders_of"]
