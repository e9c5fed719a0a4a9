"""A throw-away PostgreSQL, and PgBouncer in front of it, on loopback."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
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


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
