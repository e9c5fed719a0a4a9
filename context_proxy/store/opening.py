"""Picks the driver for a store's URL."""

from typing import TYPE_CHECKING

from context_proxy.errors import UsageError
from context_proxy.store.sqlite import SqliteStore

if TYPE_CHECKING:
    from context_proxy.store.postgres import PostgresStore


def make_store(url: str) -> "SqliteStore | PostgresStore":
    """Nothing is created or connected to until the store's `open` is awaited."""
    if url.startswith("sqlite:"):
        return SqliteStore(url)
    try:
        from context_proxy.store.postgres import PostgresStore  # asyncpg is optional
    except ModuleNotFoundError:
        raise UsageError("A PostgreSQL store needs the postgres extra: pip install '.[postgres]'") from None
    return PostgresStore(url)
