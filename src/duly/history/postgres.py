"""History in Postgres. This needs the extra `postgres`, so it is imported only for a URL."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from duly.errors import HistoryUnavailable
from duly.history.database import Database, Row

_WRITE_LOCK = int.from_bytes(b"duly")
_ANSWER_SECONDS, _QUERY_SECONDS = 3, 60


class _Connection(psycopg.Connection[Any]):
    """A frozen server still acknowledges packets, so only the client's own timeout ends a wait."""

    patience: float = _ANSWER_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.OperationalError as error:
            if not error.sqlstate:  # not the server's answer, so a rollback would only wait again
                self.pgconn.finish()
            raise


class Postgres(Database):
    bytewise = '"C"'

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            given = conninfo_to_dict(url)
        except psycopg.ProgrammingError:  # its message may quote the password
            given = {}
        if not given or not url.startswith(("postgresql://", "postgres://")):
            raise HistoryUnavailable(
                "DULY_HISTORY_URL is not a Postgres URL. Write it as postgresql://USER:PASSWORD@"
                "HOST:5432/DATABASE, and percent-encode any of @ / ? # & % in the password."
            )
        host = ":".join(str(given[part]) for part in ("host", "port") if part in given)
        self.place = f"postgresql://{host.rpartition('@')[2]}/{given.get('dbname', '')}"
        defaults = {"connect_timeout": _ANSWER_SECONDS, "application_name": "duly"}
        self._options: dict[str, Any] = defaults | given | {"client_encoding": "utf8"}
        self._idle = dict[int, _Connection]()  # by process, since a fork must not use its parent's

    @contextmanager
    def _connect(self) -> Iterator[_Connection]:
        connection = None
        try:
            # No prepared statements, so that it works through a pooler such as PgBouncer.
            connection = self._take_idle() or _Connection.connect(
                autocommit=True, prepare_threshold=None, **self._options
            )
            connection.patience = _QUERY_SECONDS
            yield connection
            if self._idle.setdefault(os.getpid(), connection) is connection:
                connection = None
        except psycopg.Error as error:
            why = str(error).partition("\n")[0].rstrip(".") or "it does not answer"
            if isinstance(error, psycopg.errors.DuplicateTable):
                why += (
                    ". Give duly a database of its own, or make a schema for it and add "
                    "?options=-csearch_path%3DSCHEMA to DULY_HISTORY_URL"
                )
            raise HistoryUnavailable(f"The history at {self.place} failed: {why}.") from None
        finally:
            if connection:
                connection.close()

    def _take_idle(self) -> _Connection | None:
        """Return the last connection, unless the server has been restarted or has gone since."""
        if connection := self._idle.pop(os.getpid(), None):
            try:
                connection.patience = _ANSWER_SECONDS
                connection.execute("")
            except psycopg.Error:
                connection.close()
                return None
        return connection

    def _execute(self, connection: _Connection, sql: str, parameters: Row) -> list[Row]:
        cursor = connection.execute(sql.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.description else []

    def _has_meta(self) -> bool:
        return bool(self.query("SELECT to_regclass('meta')")[0][0])

    @contextmanager
    def writing(self, *, idle_seconds: int = 30) -> Iterator[None]:
        with self.session() as connection, connection.transaction():
            # Each statement must see what the lock's last holder has committed.
            self.query(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '40s';"
                f"SET LOCAL idle_in_transaction_session_timeout = '{idle_seconds}s';"
                f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
            )
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self.session() as connection:
            if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                yield
                return
            with connection.transaction():
                self.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                yield

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        with (
            self.session() as connection,
            connection.cursor().copy(f"COPY {table} FROM STDIN") as copy,
        ):
            for row in rows:
                copy.write_row(row)

    def stream(self, sql: str) -> Iterator[Row]:
        with self.session() as connection:
            yield from connection.cursor().stream(sql)
