"""A real Postgres on loopback. It will not run as root, so root runs it as `nobody`."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg

from support import family, free_port, kill_family, signal_all, until


def program(name):
    """Debian keeps the server's programs off PATH."""
    found = shutil.which(name) or max(
        Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None
    )
    assert found, "Postgres is not installed. `make test` installs it."
    return found


class Postgres:
    def __init__(self, *, host="127.0.0.1", within=(), durable=False):
        """`within` is a command that runs it in the network namespace which has the address `host`."""
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="duly-pg-", dir="/tmp")), free_port()
        self._host, self._password, self._numbers = host, secrets.token_hex(12), count()
        (self.folder / "password").write_text(self._password)
        self._as = []
        if os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
            self._as = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        options = "-D data -U duly --pwfile password -A password -E UTF8 --locale C.UTF-8 --no-sync"
        command = [*self._as, program("initdb"), *options.split()]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
        with (self.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet password\n")
        flags = f"-D data -h {host} -p {self.port} -k {self.folder}" + " -F" * (not durable)
        self._command = [*within, *self._as, program("postgres"), *flags.split()]
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)

    def connect(self, database="postgres"):
        def attempt():
            # After a kill, it refuses to start until the last of its old processes has gone.
            if self.process.poll() is not None:
                self.start()
            try:
                return psycopg.connect(self.url(database, local=True), autocommit=True)
            except psycopg.OperationalError:
                return None

        return until(attempt, 90)

    def url(self, database, *, local=False):
        if local:
            return f"postgresql://duly:{self._password}@/{database}?host={self.folder}&port={self.port}"
        return f"postgresql://duly:{self._password}@{self._host}:{self.port}/{database}"

    def new_database(self, *, local=False):
        """Return the URL of an empty database."""
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {(name := f'history{next(self._numbers)}')}")
        return self.url(name, local=local)

    def processes(self):
        return family(self.process)

    def signal(self, number):
        signal_all(self.processes(), number)

    def kill(self):
        kill_family(self.process)

    def close(self):
        if self.process.poll() is None:
            self.signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGQUIT)  # unlike a kill, this frees its shared memory
            self.process.wait()
        shutil.rmtree(self.folder)
