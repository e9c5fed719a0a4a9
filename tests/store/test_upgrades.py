"""An upgrade that takes long: what it logs, who waits for it, and what is answered meanwhile."""

import asyncio
import logging
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import asyncpg

from benchmarks import upgrade
from context_proxy.store import opened, schema, sqlite
from testbed.process import ProxyProcess, answers, eventually
from tests.formats.record import FOLDER
from tests.support.database import query, rows_of, run_script
from tests.support.programs import free_port
from tests.support.rig import run_on_loop


def of_version_1(url):
    run_script(url, (FOLDER / f"1-rich.{'sqlite' if url.startswith('sqlite:') else 'postgres'}.sql").read_text())


@contextmanager
def held_up(url):
    """As by a backup, or by a statement of another process's upgrade."""
    if url.startswith("sqlite:"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as database:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("BEGIN IMMEDIATE")
            yield
        return

    async def lock():
        connection = await asyncpg.connect(url)
        await connection.execute("SET statement_timeout = 0; BEGIN; LOCK cp_handles IN ACCESS SHARE MODE")
        return connection

    connection = run_on_loop(lock())
    try:
        yield
    finally:
        run_on_loop(connection.close())


def open_and_close(url):
    async def work():
        async with opened(url):
            pass

    asyncio.run(work())


def test_replicas_outlast_every_timeout_and_say_what_they_wait_for(store_url, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "context_proxy")
    monkeypatch.setattr(schema, "REPORT_SECONDS", 0.3)
    monkeypatch.setattr(sqlite, "_BUSY_MS", 100)
    of_version_1(store_url)
    awaited = ["waiting for another process"]
    if not store_url.startswith("sqlite:"):
        awaited.append("so far: step ")
        for setting in ("statement_timeout", "lock_timeout"):
            query(store_url, f"ALTER DATABASE {store_url.rpartition('/')[2]} SET {setting} = 400")
    with ThreadPoolExecutor(5) as threads:
        with held_up(store_url):
            replicas = [threads.submit(open_and_close, store_url) for _ in range(2)]
            eventually(lambda: all(caplog.text.count(line) >= 3 for line in awaited))
        for replica in replicas:
            replica.result()
    assert caplog.text.count("from format 1 to") == caplog.text.count("audit migration") == 1


def test_replicas_that_wait_leave_a_poolers_connections_free(cluster, postgres):
    of_version_1(postgres)
    with cluster.pooled(postgres) as url, ThreadPoolExecutor(5) as threads:
        with held_up(postgres):
            replicas = [threads.submit(open_and_close, url) for _ in range(4)]
            eventually(lambda: query(postgres, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            for _ in range(20):
                assert threads.submit(run_script, url, "SELECT").result(10) is None
        for replica in replicas:
            replica.result()


def test_serve_is_alive_but_not_ready_during_an_upgrade(tmp_path):
    url, port = f"sqlite:///{tmp_path}/old.db", free_port()
    of_version_1(url)
    route = {"name": "chat", "model": "openai/mock", "api_base": "http://127.0.0.1:9/v1", "context_window": 1000}
    with held_up(url):
        proxy = ProxyProcess(tmp_path, {"store": url, "routes": [route]}, "--port", str(port))
        try:
            eventually(lambda: answers(port, "/healthz"), 60)
            assert not answers(port, "/readyz")
        except BaseException:
            proxy.kill()
            raise
    with proxy:
        assert "audit migration: format 1" in proxy.log


def test_the_benchmark_upgrades_its_store(postgres):
    asyncio.run(upgrade.fill(postgres, conversations=20, turns=2))
    assert "conversations=20" in upgrade.upgrade(postgres).log
    assert rows_of(postgres, "SELECT sum(by_content), count(head_route) FROM cp_conversations") == [(10, 20)]
