"""Durable state on SQLite or PostgreSQL, and the copies of it that a process keeps in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from context_proxy.errors import UsageError
from context_proxy.store.driver import Store
from context_proxy.store.sqlite import SqliteStore


def make_store(url: str) -> Store:
    """Nothing is created or connected to until the store's `open` is awaited."""
    if url.startswith("sqlite:"):
        return SqliteStore(url)
    try:
        from context_proxy.store.postgres import PostgresStore  # asyncpg is optional
    except ModuleNotFoundError:
        raise UsageError("A PostgreSQL store needs the postgres extra: pip install '.[postgres]'") from None
    return PostgresStore(url)


@asynccontextmanager
async def opened(url: str) -> AsyncIterator[Store]:
    store = make_store(url)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


def check_exists(url: str, *, advice: str = "") -> None:
    """For a command that only reads: opening an SQLite store would make an empty one."""
    store = make_store(url)
    if isinstance(store, SqliteStore) and not store.path.exists():
        raise UsageError(f"There is no store at {store.path}. {advice}".rstrip())
