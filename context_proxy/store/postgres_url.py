"""Reads a PostgreSQL URL as hosting services and other frameworks write it.

asyncpg sends the server every option that it does not know as a setting, and the server refuses the connection.
"""

from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

from context_proxy.errors import UsageError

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


class PostgresAddress(NamedTuple):
    dsn: str
    pool_size: int
    connect_seconds: int


def read_url(url: str) -> PostgresAddress:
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
    return PostgresAddress(
        f"{dsn}?{urlencode(options, quote_via=quote)}" if options else dsn, pool_size, connect_seconds
    )


def _whole_number(options: dict[str, str], name: str, default: int) -> int:
    """Takes the option out."""
    value = options.pop(name, str(default))
    if not value.isdecimal():
        raise UsageError(f"The store's {name} must be a positive whole number.")
    return int(value)
