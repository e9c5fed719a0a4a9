"""A throw-away PostgreSQL, and PgBouncer in front of it, on loopback. Also direct access to a store of either kind."""

import asyncio
import os
import secrets
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import asyncpg

from testbed.process import eventually
from tests.support.programs import free_port, require


class Cluster:
    def __enter__(self):
        self._bin = Path(require("initdb", "/usr/lib/postgresql/*/bin/initdb")).parent
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="cluster-")), free_port()
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-w", "-o", options)

    def stop(self):
        """As a crash would."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate", "-w")

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        query(f"postgresql://test@127.0.0.1:{self.port}/postgres", f"CREATE DATABASE {name}")
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    @contextmanager
    def pooled(self, url):
        program, port = require("pgbouncer", "/usr/sbin/pgbouncer"), free_port()
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 2\n"
        )
        process = subprocess.Popen([program, "-q", "pooler.ini"], cwd=self.folder, user=self._user)
        try:
            eventually(lambda: _accepts(port))
            yield url.replace(f":{self.port}/", f":{port}/")
        finally:
            process.kill()
            process.wait()

    def _run(self, program, *arguments):
        command = [self._bin / program, *arguments]
        subprocess.run(command, cwd=self.folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


def query(url, sql):
    async def run():
        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(sql)]
        finally:
            await connection.close()

    return asyncio.run(run())


def rows_of(url, sql):
    """On either kind of store."""
    if not url.startswith("sqlite:"):
        return query(url, sql)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
        return database.execute(sql).fetchall()


def run_script(url, sql):
    """Several statements, on either kind of store."""

    async def run():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(sql)
        finally:
            await connection.close()

    if url.startswith("sqlite:"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript(sql)
    else:
        asyncio.run(run())


def back_up(url):
    """Copies either kind of store. Returns a function that puts the copy back in place, under any open connection."""
    if url.startswith("sqlite:"):
        path = url.removeprefix("sqlite:///")
        _copy_sqlite(path, f"{path}.backup")
        return lambda: _copy_sqlite(f"{path}.backup", path)
    tables = [name for (name,) in query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
    run_script(url, "CREATE SCHEMA backup;" + "".join(f"CREATE TABLE backup.{t} AS TABLE {t};" for t in tables))
    refill = "".join(f"DELETE FROM {t}; INSERT INTO {t} OVERRIDING SYSTEM VALUE TABLE backup.{t};" for t in tables)
    return lambda: run_script(url, f"SET session_replication_role = replica; {refill}")  # no foreign key is checked


def _copy_sqlite(source, target):
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
