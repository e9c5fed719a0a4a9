"""The PostgreSQL driver.

Each script runs on one connection from a pool, inside a transaction unless it only reads or is a single statement. The
driver keeps no state in a session, not even prepared statements, so it works behind a transaction pooler such as
PgBouncer. Every query but a migration's has a timeout, and a connection on which anything went wrong is dropped and
not reused. A watchdog cuts those timeouts short when the whole server is silent.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, urlencode

import asyncpg

from context_proxy.errors import StoreError, StoreFullError, UsageError
from context_proxy.store import schema
from context_proxy.store.driver import READS, Access, Script, Store

T = TypeVar("T")
_WORDS = {
    "$SERIAL": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "$FLOAT": "DOUBLE PRECISION",
    "$BYTES": "BYTEA",
    "$NOW": "date_part('epoch', clock_timestamp())",
    "$SKIP_LOCKED": "FOR UPDATE SKIP LOCKED",
    "$LOCK": "pg_advisory_xact_lock",
    "$COUNTED": "RETURNING 1",
    "$POSTGRES": "",
}
CHECK_SECONDS = 0.5
_MIGRATION_LOCK = 0x63747870  # "ctxp": an advisory lock, so that replicas that start together migrate in turn
_MIGRATION_POLL_SECONDS = 0.1
# A hosting service may set these for the role. Only PostgreSQL 17 and later have the last.
_NO_TIMEOUTS = """SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout')"""
_CLOSE_SECONDS = 3
_QUERY_SECONDS = 10
_PROBE_SECONDS = _QUERY_SECONDS  # a pooler lets a client in at once, but may queue its query like any other
_EXTRA_SECONDS_PER_ROW = 0.001  # for a statement that is run for many rows
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_CONNECTION_LOST = (
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.InterfaceError,
    ConnectionResetError,
)
_DEFAULT_POOL_SIZE = 10
_DEFAULT_CONNECT_SECONDS = 3
# Options of libpq, Prisma and poolers that asyncpg has no use for, or no way to honour.
_IGNORED = frozenset(
    (
        *("channel_binding", "gssencmode", "sslsni", "sslcompression", "load_balance_hosts", "tcp_user_timeout"),
        *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "fallback_application_name"),
        *("pgbouncer", "pool_timeout", "socket_timeout", "statement_cache_size", "prepared_statement_cache_size"),
        *("pool_mode", "supa", "uselibpqcompat"),
    )
)
# Other names for options that there are.
_ALIASES = {"connection_limit": "pool_size", "schema": "search_path", "currentSchema": "search_path"}
_SSL_MODES = {"true": "require", "false": "disable"}


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        self._url = url
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._watchdog = _Watchdog(self._answers)
        self._watching: asyncio.Task[None] | None = None
        self._scanning = asyncio.Lock()  # one scan at a time, so that scans cannot take the whole pool

    async def open(self) -> None:
        address = read_url(self._url)
        try:
            self._pool = await asyncpg.create_pool(
                address.dsn,
                min_size=0,
                max_size=address.pool_size,
                statement_cache_size=0,
                timeout=address.connect_seconds,
                reset=_skip_reset,
            )
            async with self._pool.acquire() as connection:
                await _migrate(connection)
        except (*_FAILURES, UsageError) as error:
            await self.close()
            raise UsageError(f"Cannot open the PostgreSQL store: {_cause(error).rstrip('.')}.") from None
        except ValueError:  # its text may quote the password
            raise UsageError("The store's URL is not valid. Percent-encode @, /, ? and # in the password.") from None
        self._watching = asyncio.create_task(self._watchdog.watch_forever())

    async def close(self) -> None:
        pool = self._pool
        if pool is None:
            return
        self._pool = None
        if self._watching:
            self._watching.cancel()
        try:
            await asyncio.wait_for(pool.close(), _CLOSE_SECONDS)
        except _FAILURES:
            pool.terminate()

    async def run(self, script: Callable[[], Script[T]], access: Access, light: bool = False) -> T:
        if access is Access.SCAN:
            async with self._scanning:
                return await self.run(script, Access.READ)
        return await self._watchdog.guard(partial(self._run, script, access))

    async def _run(self, script: Callable[[], Script[T]], access: Access) -> T:
        try:
            try:
                return await self._attempt(script(), access)
            except _CONNECTION_LOST:
                # After a restart the whole pool is dead. Every operation is safe to repeat.
                if self._pool:
                    await self._pool.expire_connections()
                return await self._attempt(script(), access)
        except asyncpg.DiskFullError as error:
            self.has_lacked_room = True
            raise StoreFullError(_cause(error)) from None
        except _FAILURES as error:
            raise StoreError(_cause(error)) from None

    async def _answers(self) -> bool:
        """It asks on a connection of its own, since the pool may be busy."""
        address = read_url(self._url)
        try:
            connection = await asyncpg.connect(address.dsn, statement_cache_size=0, timeout=address.connect_seconds)
            try:
                await connection.execute("SELECT 1", timeout=_PROBE_SECONDS)
            finally:
                connection.terminate()
        except asyncpg.PostgresError:
            pass  # a refusal, as for too many connections, is an answer
        except _FAILURES:
            if self._pool:
                await self._pool.expire_connections()  # the server that comes back may not know them
            return False
        return True

    async def _attempt(self, script: Script[T], access: Access) -> T:
        if self._pool is None:
            raise StoreError("it is closed")
        async with self._pool.acquire(timeout=_QUERY_SECONDS) as connection:
            try:
                if access in (*READS, Access.SINGLE):
                    return await _drive(connection, script)
                await connection.execute("BEGIN", timeout=_QUERY_SECONDS)
                result = await _drive(connection, script)
                await connection.execute("COMMIT", timeout=_QUERY_SECONDS)
                return result
            except BaseException:
                # Its state is unknown, and a server that has stopped answering would not answer a rollback either.
                with suppress(asyncpg.InterfaceError):
                    connection.terminate()
                raise


async def _skip_reset(_connection: object) -> None:
    """The pool's own reset would cost a query after every operation."""


@lru_cache(maxsize=2048)
def _spelt(sql: str) -> str:
    """The query in PostgreSQL's dialect, where the placeholders are $1, $2 and so on."""
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", schema.in_dialect(sql, _WORDS))


async def _drive(connection: Any, script: Script[T]) -> T:
    """Run each query that the script yields and send it the rows, until it returns."""
    try:
        query = next(script)
        while True:
            if query.many:
                seconds = _QUERY_SECONDS + len(query.arguments) * _EXTRA_SECONDS_PER_ROW
                rows = await connection.executemany(_spelt(query.sql), query.arguments, timeout=seconds)
            else:
                rows = await connection.fetch(_spelt(query.sql), *query.arguments, timeout=_QUERY_SECONDS)
            query = script.send(rows)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def _migrate(connection: Any) -> None:
    """It takes as long as the store is large, and so does the wait for a replica that is migrating.

    That wait is spent outside any transaction, so it holds none of a pooler's connections, and meets no timeout.
    """
    progress = schema.Progress()
    with progress.reported():
        while schema.statements(await _version(connection), but="$SQLITE"):
            if not await _try_to_migrate(connection, progress):
                await asyncio.sleep(_MIGRATION_POLL_SECONDS)


async def _try_to_migrate(connection: Any, progress: schema.Progress) -> bool:
    """False if another replica has the lock."""
    async with connection.transaction(isolation="read_committed"):  # to see what the lock's last holder has done
        if not await connection.fetchval(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})"):
            return False
        await connection.execute(_NO_TIMEOUTS)
        await connection.execute("CREATE TABLE IF NOT EXISTS cp_format (version INTEGER NOT NULL)")
        version = await _version(connection)
        for statement in progress.steps(version, but="$SQLITE"):
            await connection.execute(_spelt(statement))
        if version < len(schema.MIGRATIONS):
            await connection.execute("INSERT INTO cp_format VALUES ($1)", len(schema.MIGRATIONS))
        conversations = await connection.fetchval("SELECT count(*) FROM cp_conversations")
    progress.committed(conversations)
    return True


async def _version(connection: Any) -> int:
    async with asyncio.timeout(_QUERY_SECONDS):
        if not await connection.fetchval("SELECT to_regclass(quote_ident(current_schema()) || '.cp_format')::OID"):
            return 0
        return int(await connection.fetchval("SELECT coalesce(max(version), 0) FROM cp_format"))


def _cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "the database did not answer in time"
    if isinstance(error, OSError):
        return f"the database cannot be reached ({type(error).__name__})"
    return str(error).partition("\n")[0]  # the lines after the first quote rows


class _Watchdog:
    """Notices a database that has gone silent, so that requests do not each wait for it.

    A query that takes long proves nothing: it may be large, or be waiting for a lock or a connection. So when
    operations are waiting and none has ended for a while, a probe decides. If that gets no answer either, the waiting
    operations fail, and later ones fail at once. The probe is then repeated until it is answered.
    """

    def __init__(self, probe: Callable[[], Awaitable[bool]]) -> None:
        """`probe` says whether the database answers, and has its own timeout."""
        self._probe = probe
        self._waiting: set[asyncio.Timeout] = set()
        self._is_silent = False
        self._has_answered = False  # since the last check

    async def guard(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Raises StoreError if the database is silent, or is found to be meanwhile."""
        if self._is_silent:
            raise _silent()
        try:
            async with asyncio.timeout(None) as deadline:
                self._waiting.add(deadline)
                try:
                    result = await operation()
                finally:
                    self._waiting.discard(deadline)
        except TimeoutError:
            raise _silent() from None
        self._has_answered = True
        return result

    async def watch_forever(self) -> None:
        while True:
            was_waiting, self._has_answered = bool(self._waiting), False
            await asyncio.sleep(CHECK_SECONDS)
            if was_waiting and not self._has_answered and not await self._probe() and not self._has_answered:
                await self._wait_for_an_answer()

    async def _wait_for_an_answer(self) -> None:
        self._is_silent = True
        while self._waiting:
            self._waiting.pop().reschedule(0)
        while not await self._probe():
            await asyncio.sleep(CHECK_SECONDS)
        self._is_silent = False


def _silent() -> StoreError:
    return StoreError("the database has stopped answering")


class _Address(NamedTuple):
    dsn: str
    pool_size: int
    connect_seconds: int


def read_url(url: str) -> _Address:
    """As hosting services and other frameworks write it.

    asyncpg sends the server every option that it does not know as a setting, and the server refuses the connection.
    """
    address, _, query = url.partition("?")
    options = {_ALIASES.get(name, name): value for name, value in parse_qsl(query) if name not in _IGNORED}
    pool_size = _whole_number(options, "pool_size", _DEFAULT_POOL_SIZE)
    if pool_size < 1:
        raise UsageError("The store's pool_size must be a positive whole number.")
    # To libpq, zero means for ever, which would hang every request.
    connect_seconds = _whole_number(options, "connect_timeout", 0) or _DEFAULT_CONNECT_SECONDS
    if "ssl" in options:
        mode = options.pop("ssl")
        options.setdefault("sslmode", _SSL_MODES.get(mode, mode))
    if options.get("search_path") == "public":
        del options["search_path"]  # it is the default, and a pooler refuses the setting

    dsn = "postgresql://" + address.partition("://")[2]  # without SQLAlchemy's "+asyncpg" and the like
    return _Address(f"{dsn}?{urlencode(options, quote_via=quote)}" if options else dsn, pool_size, connect_seconds)


def _whole_number(options: dict[str, str], name: str, default: int) -> int:
    """Takes the option out."""
    value = options.pop(name, str(default))
    if not value.isdecimal():
        raise UsageError(f"The store's {name} must be a positive whole number.")
    return int(value)
