"""Times the start of `serve` on a PostgreSQL store of format 1, and asks for /healthz meanwhile.

SQL generates the rows, in the tables that migration 1 makes. Half of the conversations have a name that the proxy made
up, since the migrations do more for those.
"""

import argparse
import asyncio
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import asyncpg

from benchmarks.overhead.meters import hardware
from context_proxy.store import schema
from testbed.process import ProxyProcess, answers, eventually

_WORDS = {"$SERIAL": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "$FLOAT": "FLOAT8", "$BYTES": "BYTEA"}
_ROWS = """
CREATE TABLE cp_format (version INTEGER NOT NULL);
INSERT INTO cp_format VALUES (1);
CREATE FUNCTION pg_temp.node(conversation BIGINT, depth INTEGER) RETURNS BYTEA LANGUAGE SQL IMMUTABLE
    AS 'SELECT substr(sha256(int8send(conversation) || int4send(depth)), 1, 12)';
INSERT INTO cp_conversations (tenant, name, created, updated, messages, requests, protocol, head, route, length)
    SELECT 'tenant-' || n % 100, CASE n % 2 WHEN 0 THEN 'auto-' ELSE 'chat-' END || left(md5(n::TEXT), 20),
        1.7e9 + n * 30, 1.7e9 + n * 30, 2 * {turns}, {turns}, 'chat', pg_temp.node(n, 2 * {turns} - 1), 'chat',
        2 * {turns}
    FROM generate_series(1, {conversations}) n;
INSERT INTO cp_messages
    SELECT uid, seq, pg_temp.node(uid, seq), pg_temp.node(uid, seq - 1), seq, 1 + seq % 2, 6, 0, 0,
        convert_to(json_build_object('role', (ARRAY['user', 'assistant'])[1 + seq % 2], 'content', 'Hi.')::TEXT, 'UTF8')
    FROM cp_conversations, generate_series(0, 2 * {turns} - 1) seq ORDER BY uid, seq;
INSERT INTO cp_requests
    SELECT uid, seq, 'req_' || uid || '_' || seq, updated, 'chat', 'chat', 'none', 0, pg_temp.node(uid, 2 * seq),
        2 * seq + 1, pg_temp.node(uid, 2 * seq + 1), '', 8000, 100, 100, 0, 0, repeat(' ', 100)::BYTEA, 0, 0
    FROM cp_conversations, generate_series(0, {turns} - 1) seq ORDER BY uid, seq;
INSERT INTO cp_summaries
    SELECT uid, 0, 0, 2, pg_temp.node(uid, 1), 0, 2, 'Notes.' FROM cp_conversations WHERE uid % 5 = 0;
INSERT INTO cp_anchors SELECT uid, head FROM cp_conversations WHERE name LIKE 'auto-%';
INSERT INTO cp_anchors SELECT conversation, node FROM cp_summaries ON CONFLICT DO NOTHING;
ANALYZE
"""


class Upgrade(NamedTuple):
    seconds: float  # from the command's start until /readyz answers
    longest_probe: float  # seconds, of /healthz
    log: str


async def fill(url: str, conversations: int, turns: int) -> str:
    """Returns the server's version and the database's size."""
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(schema.in_dialect(schema.MIGRATIONS[0], _WORDS))
        await connection.execute(_ROWS.format(conversations=conversations, turns=turns))
        size = await connection.fetchval("SELECT pg_size_pretty(pg_database_size(current_database()))")
        return f"PostgreSQL {connection.get_server_version().major}, {size}"
    finally:
        await connection.close()


def upgrade(url: str) -> Upgrade:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    route = {"name": "chat", "model": "openai/none", "api_base": "http://127.0.0.1:9/v1", "context_window": 8000}
    with tempfile.TemporaryDirectory(prefix="upgrade-") as folder:
        started, longest_probe = time.monotonic(), 0.0
        proxy = ProxyProcess(Path(folder), {"store": url, "routes": [route]}, "--port", str(port))
        try:
            eventually(lambda: proxy.process.poll() is not None or answers(port, "/healthz"), 60)
            while not answers(port, "/readyz"):
                time.sleep(0.5)
                asked = time.monotonic()
                if not answers(port, "/healthz"):
                    raise RuntimeError(f"/healthz was not answered:\n{proxy.log}")
                longest_probe = max(longest_probe, time.monotonic() - asked)
            return Upgrade(time.monotonic() - started, longest_probe, proxy.log)
        finally:
            proxy.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upgrade", description=__doc__)
    parser.add_argument("postgres", metavar="URL", help="an empty database to throw away: the rows stay in it")
    parser.add_argument("--conversations", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3, help="of each conversation")
    options = parser.parse_args()
    database = asyncio.run(fill(options.postgres, options.conversations, options.turns))
    print(f"{options.conversations:,} conversations of {options.turns} turns. {database}. {hardware()}", flush=True)
    result = upgrade(options.postgres)
    print(f"{result.log}Ready after {result.seconds:.0f} s. The slowest /healthz took {result.longest_probe:.2f} s.")


if __name__ == "__main__":
    main()
