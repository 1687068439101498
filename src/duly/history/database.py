"""A history's database. The SQL is the same for both kinds, with `?` for each parameter."""

import os
import shutil
import sqlite3
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from string import Template
from typing import Any, ClassVar

from duly import limits
from duly.errors import HistoryUnavailable

Row = Sequence[Any]
_MIGRATIONS = Path(__file__).with_name("migrations")  # NUMBER_NAME.sql, from 1
_CHUNK = 1000


class Database(ABC):
    """Any thread may use one. Every failure is raised as HistoryUnavailable."""

    bytewise: ClassVar[str]  # the collation that compares bytes
    place: str  # where it is, without secrets

    def __init__(self) -> None:
        self._local = threading.local()

    @abstractmethod
    def _connect(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _execute(self, connection: Any, sql: str, parameters: Row) -> list[Row]: ...

    @abstractmethod
    def _has_meta(self) -> bool: ...

    @abstractmethod
    def writing(self, *, idle_seconds: int = 30) -> AbstractContextManager[None]:
        """Make a transaction that has the database's one write lock.

        Postgres ends one that has been idle for `idle_seconds`, since its process may be frozen.
        """

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Make a transaction that sees the database at one instant, unless one is under way."""

    @abstractmethod
    def insert(self, table: str, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def stream(self, sql: str) -> Iterator[Row]:
        """Yield rows as they come. Ask nothing else of this database until the last."""

    @contextmanager
    def session(self) -> Iterator[Any]:
        """Use one connection for all that this thread does meanwhile."""
        if connection := getattr(self._local, "connection", None):
            yield connection
            return
        with self._connect() as self._local.connection:
            try:
                yield self._local.connection
            finally:
                self._local.connection = None

    def query(self, sql: str, *parameters: object) -> list[Row]:
        with self.session() as connection:
            return self._execute(connection, sql, parameters)

    def query_among(self, sql: str, values: Sequence[object]) -> list[Row]:
        """Run a statement that has `IN (?)`, for any number of values."""
        chunks = (values[first : first + _CHUNK] for first in range(0, len(values), _CHUNK))
        with self.session():
            return [
                row
                for chunk in chunks
                for row in self.query(sql.replace("?", ",".join("?" * len(chunk))), *chunk)
            ]

    def meta(self) -> dict[str, str]:
        """Return the `id`, the schema's `version`, and notes of work that is done only once."""
        with self.session():
            rows = self.query("SELECT name, value FROM meta") if self._has_meta() else []
        return {row[0]: row[1] for row in rows}

    def note(self, name: str, value: str = "") -> None:
        clash = "ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        self.query(f"INSERT INTO meta VALUES (?, ?) {clash}", name, value)

    def migrate(self) -> dict[str, str]:
        """Bring the schema up to date, in one transaction, and return `meta`."""
        files = sorted(_MIGRATIONS.glob("*.sql"), key=lambda path: int(path.name.split("_")[0]))
        if (version := int((meta := self.meta()).get("version", 0))) > len(files):
            raise HistoryUnavailable(
                f"The history at {self.place} has version {version}, and this duly reads up to "
                f"{len(files)}. Upgrade duly."
            )
        if version == len(files):
            return meta
        with self.writing():
            if not (meta := self.meta()):  # read again: another process may have had the lock
                self.query("CREATE TABLE meta (name text PRIMARY KEY, value text NOT NULL)")
                self.note("id", uuid.uuid4().hex)
            for number, path in list(enumerate(files, 1))[int(meta.get("version", 0)) :]:
                script = Template(path.read_text("utf-8")).substitute(bytewise=self.bytewise)
                for statement in filter(str.strip, script.split(";\n")):
                    self.query(statement)
                self.note("version", str(number))
            return self.meta()


# SQLite's locks and mutexes must not cross a fork. So each use has a connection of its own, and a
# worker that forks waits until its thread that writes history is out of the library.
_NO_FORK = threading.RLock()
os.register_at_fork(
    before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_NO_FORK.release
)


class SQLite(Database):
    bytewise = "BINARY"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.place = path.absolute(), str(path.absolute())

    @classmethod
    def create(cls, path: Path) -> "SQLite":
        """Open a file, which is made if need be, for its owner alone."""
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            # Not opened if it exists: closing any descriptor of a file drops the process's locks.
            if not path.exists():
                path.touch(mode=0o600)
        except OSError as error:
            raise HistoryUnavailable(f"{path} cannot be written: {error.strerror}.") from None
        (database := cls(path)).query("PRAGMA journal_mode = WAL")
        return database

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode=rw"
        try:
            with closing(
                sqlite3.connect(uri, timeout=10, isolation_level=None, uri=True)
            ) as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            raise HistoryUnavailable(f"The history in {self.path} failed: {error}.") from error

    def _execute(self, connection: sqlite3.Connection, sql: str, parameters: Row) -> list[Row]:
        return connection.execute(sql, parameters).fetchall()

    def _has_meta(self) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = 'meta'"))

    @contextmanager
    def writing(self, *, idle_seconds: int = 30) -> Iterator[None]:
        with _NO_FORK, self.session() as connection, connection:
            # Without secure_delete, what is deleted stays in the file until its pages are used again.
            for pragma in ("secure_delete = ON", "synchronous = FULL", "cache_size = -16000"):
                self.query(f"PRAGMA {pragma}")
            self.query("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self.session() as connection:
            if connection.in_transaction:
                yield
                return
            with connection:
                self.query("BEGIN")
                yield

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        # The last of the disk is left to the private server, to finish the runs that it has accepted.
        if (free := shutil.disk_usage(self.path).free) < limits.FREE_BYTES.value:
            raise HistoryUnavailable(f"The disk of {self.path} has only {free:,} bytes free.")
        with self.session() as connection:
            marks = ",".join("?" * len(rows[0]))
            connection.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)

    def stream(self, sql: str) -> Iterator[Row]:
        with self.session() as connection:
            yield from connection.execute(sql)
