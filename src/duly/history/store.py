"""Reading and writing the tables."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json, to_json

from duly.errors import HistoryUnavailable
from duly.history.database import Database, Row
from duly.history.rows import Rows, StoredRun, microseconds, timestamp

T = TypeVar("T")
DETAILS = ("steps", "model_calls", "tags", "run_parts", "graphs")  # the tables that have a run_id
_DELETE_UNUSED_GRAPHS = (
    "DELETE FROM graphs WHERE run_id = '' AND NOT EXISTS (SELECT 1 FROM runs WHERE graph = hash)"
)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # a database refuses these, so no column has any
_BACKOFF_SECONDS = 30
_COPY_ROWS, _COPY_BYTES = 1000, 2**24


class Cursor(NamedTuple):
    """A place in a list of runs, which goes from the newest to the oldest."""

    created: int = 10**17  # in microseconds
    id: str = ""


@dataclass(frozen=True)
class Search:
    name: str | None = None
    state: str | None = None
    since: float = 0  # when it was created, in seconds since the epoch
    until: float | None = None
    tags: Sequence[tuple[str, str]] = ()  # it has all of these
    error: str | None = None  # a part of its error, in any case


class Store:
    def __init__(self, locate: Callable[[bool], Database | None]) -> None:
        """`locate` returns the database, or None if there is none yet and it need not make one."""
        self._locate = locate
        self._local = threading.local()
        self._avoid_until = 0.0
        # A page reads many fields of one run. The record is in the key, as it changes with the run.
        self._load = lru_cache(maxsize=4)(self._read)

    def database(self) -> Database:
        """Return the database, which is made if the ledger has none yet."""
        database = self._locate(True)
        assert database
        return database

    def existing(self) -> Database | None:
        return self._locate(False)

    @contextmanager
    def if_reachable(self) -> Iterator[None]:
        """For work that must go on: in this block, a history that cannot be reached is empty."""
        before, self._local.optional = getattr(self._local, "optional", False), True
        try:
            yield
        finally:
            self._local.optional = before

    def _ask(self, question: Callable[[Database], list[T]]) -> list[T]:
        is_optional, began = getattr(self._local, "optional", False), time.monotonic()
        if is_optional and began < self._avoid_until:
            return []
        try:
            if not (database := self._locate(False)):
                return []
            with database.session():
                return question(database)
        except HistoryUnavailable:
            if time.monotonic() > began + 1:  # it hangs, and must not hold up that work each time
                self._avoid_until = time.monotonic() + _BACKOFF_SECONDS
            if is_optional:
                return []
            raise

    def _query(self, sql: str, *parameters: object) -> list[Row]:
        if any(isinstance(x, str) and _UNSTORABLE.search(x) for x in parameters):
            return []
        return self._ask(lambda database: database.query(sql, *parameters))

    def get(self, run: str) -> StoredRun | None:
        found = self._query("SELECT name, record FROM runs WHERE id = ?", run)
        return self._load(run, *found[0]) if found else None

    def _read(self, run: str, *_version: str) -> StoredRun | None:
        with (database := self.database()).reading():
            columns = "name, record, input, created_at, data"
            if not (found := database.query(f"SELECT {columns} FROM runs WHERE id = ?", run)):
                return None
            name, record, given, created, data = found[0]
            parts = [from_json(data)]
            if "more" in parts[0]:
                rest = database.query("SELECT data FROM run_parts WHERE run_id = ?", run)
                parts += [from_json(data) for (data,) in rest]
        fields = {"run": _named(record, name), "input": given}
        fields |= {field: text for part in parts for field, text in part["fields"].items()}
        return StoredRun(
            run, fields, [x for part in parts for x in part["log"]], microseconds(created)
        )

    def summaries(self, ids: Sequence[str]) -> dict[str, tuple[str, str]]:
        """Return the record and the input of those of the runs that are here."""
        ids = [x for x in ids if not _UNSTORABLE.search(x)]
        sql = "SELECT id, name, record, input FROM runs"
        rows = self._ask(lambda x: x.query_among(f"{sql} WHERE id IN (?)", ids)) if ids else []
        return {run: (_named(record, name), given) for run, name, record, given in rows}

    def graph(self, digest: str) -> str | None:
        found = self._query("SELECT data FROM graphs WHERE hash = ? LIMIT 1", digest)
        return found[0][0] if found else None

    def with_graph(self, digest: str) -> list[str]:
        return [run for (run,) in self._query("SELECT id FROM runs WHERE graph = ?", digest)]

    def search(self, wanted: Search, after: Cursor, most: int) -> list[Cursor]:
        return self._ask(lambda database: _search(database, wanted, after, most))

    def newest(self, names: Sequence[str], most: int) -> list[str]:
        def ask(database: Database) -> list[str]:
            searches = map(Search, names)
            return [x.id for each in searches for x in _search(database, each, Cursor(), most)]

        return self._ask(ask) if names else []

    def ids_starting(self, prefix: str, most: int = 100) -> list[str]:
        sql = "SELECT id FROM runs WHERE id >= ? AND id < ? LIMIT ?"
        return [run for (run,) in self._query(sql, prefix, prefix + "\U0010ffff", most)]

    def range_before(self, name: str, slot: int) -> list[str]:
        """Return the latest record of a range of slots that begins by `slot`, if there is one."""
        sql = "SELECT id FROM runs WHERE name = ? AND slot <= ? AND last_slot IS NOT NULL"
        rows = self._query(f"{sql} ORDER BY slot DESC LIMIT 1", name, timestamp(slot * 10**6))
        return [run for (run,) in rows]

    def count_ended(self, state: str, since: float) -> int:
        sql = "SELECT count(*) FROM runs WHERE state != 'succeeded' AND state = ? AND ended_at >= ?"
        return sum(count for (count,) in self._query(sql, state, timestamp(since * 1e6)))

    def children(self, ids: Sequence[str]) -> list[str]:
        sql = "SELECT id FROM runs WHERE parent_id IN (?)"
        return [run for (run,) in self._ask(lambda database: database.query_among(sql, ids))]

    def model_calls(
        self, tags: Sequence[tuple[str, str]], since: float
    ) -> list[tuple[str, float, Any]]:
        """Return the run, time and details of the calls of the runs that have these tags."""
        source, conditions, values = _tagged(tags, "model_calls", "run_id")
        where = " AND ".join([*conditions, "called_at >= ?"])
        sql = f"SELECT t.run_id, called_at, details FROM {source} WHERE {where}"
        rows = self._query(sql, *values, timestamp(since * 1e6))
        return [(run, microseconds(at) / 1e6, from_json(details)) for run, at, details in rows]


def _search(database: Database, wanted: Search, after: Cursor, most: int) -> list[Cursor]:
    source, conditions, values = _tagged(wanted.tags, "runs", "id")
    created, run = ("t.created_at", "t.run_id") if wanted.tags else ("created_at", "id")
    conditions += [f"({created}, {run}) < (?, ?)", f"{created} >= ?"]
    values += [timestamp(after.created), after.id, timestamp(wanted.since * 1e6)]
    if wanted.tags:  # so that an index answers for the name and the state, and no row is read
        conditions.append("runs.created_at = t.created_at")
    # An expression has no index. So an error is sought in runs_with_errors, and not row by row.
    unindexed = " || ''" if wanted.error else ""
    for column, value in (("name", wanted.name), ("state", wanted.state)):
        if value:
            conditions.append(f"runs.{column}{unindexed} = ?")
            values.append(value)
    if wanted.error:
        conditions.append("error_lower IS NOT NULL AND error_lower LIKE ? ESCAPE '!'")
        values.append("%" + re.sub("[!%_]", r"!\g<0>", wanted.error.lower()) + "%")
    if _UNSTORABLE.search("".join(map(str, values))):
        return []
    sql = f"SELECT {created}, {run} FROM {source} WHERE {' AND '.join(conditions)}"
    rows = database.query(f"{sql} ORDER BY 1 DESC, 2 DESC LIMIT ?", *values, most)
    return [Cursor(microseconds(at), found) for at, found in rows]


def _tagged(
    tags: Sequence[tuple[str, str]], table: str, key: str
) -> tuple[str, list[str], list[object]]:
    """Return the tables, conditions and values that choose the rows of runs with all these tags."""
    if not tags:
        return table, [], []
    other = "EXISTS (SELECT 1 FROM tags WHERE run_id = t.run_id AND name = ? AND value = ?)"
    conditions = [f"{table}.{key} = t.run_id AND t.name = ? AND t.value = ?"]
    # SQLite takes a CROSS JOIN as the order to join in. It has no statistics to find that by.
    source = f"tags t CROSS JOIN {table}"
    return source, conditions + [other] * (len(tags) - 1), [x for tag in tags for x in tag]


def _named(text: str, name: str) -> str:
    """Return a record under the name in its row, since its job may have been renamed."""
    if (old := (record := from_json(text))["name"]) == name:
        return text
    for semaphore in record.get("semaphores", ()):  # as set_name() in the ledger's names.lua
        kind, (own, bar, rest) = semaphore["kind"], semaphore["name"].partition("|")
        if kind in ("overlap", "order") and own == f"{kind}:{old}":
            semaphore["name"] = f"{kind}:{name}{bar}{rest}"
    return to_json(record | {"name": name}).decode()


# The functions below are for a caller that has the database's write lock.


def present(database: Database, ids: Iterable[str]) -> set[str]:
    return {run for (run,) in database.query_among("SELECT id FROM runs WHERE id IN (?)", [*ids])}


def write(database: Database, rows: Rows) -> None:
    """Add runs, or replace their earlier rows. So writing a run twice is writing it once."""
    delete(database, [*present(database, (row[0] for row in rows.tables["runs"]))])
    sql = "SELECT hash FROM graphs WHERE run_id = '' AND hash IN (?)"
    known = {digest for (digest,) in database.query_among(sql, [*rows.graphs])}
    rows.tables["graphs"] += [("", k, 0, text) for k, text in rows.graphs.items() if k not in known]
    for table, added in rows.tables.items():
        if added:
            database.insert(table, added)


def delete(database: Database, ids: Sequence[str]) -> None:
    graphs = database.query_among("SELECT DISTINCT graph FROM runs WHERE id IN (?)", ids)
    database.query_among("DELETE FROM runs WHERE id IN (?)", ids)
    database.query_among(f"{_DELETE_UNUSED_GRAPHS} AND hash IN (?)", [x for (x,) in graphs])
    for table in DETAILS:
        database.query_among(f"DELETE FROM {table} WHERE run_id IN (?)", ids)


def rename(database: Database, renames: Iterable[tuple[str, str, int]]) -> None:
    """Give runs their jobs' new names. Each rename is the old, the new, and its time."""
    done = database.meta()
    for old, new, at in renames:
        if (note := f"renamed {old} {at} {new}") not in done:
            sql = "UPDATE runs SET name = ? WHERE name = ? AND created_at < ?"
            database.query(sql, new, old, timestamp((at + 1) * 1000))
            database.note(note)


def copy(source: Database, target: Database) -> None:
    """Add the runs that the target lacks, as the source has them at one instant."""
    flows = {x for (x,) in target.query("SELECT hash FROM graphs WHERE run_id = ''")}
    with source.reading():
        for table in (*DETAILS, "runs"):  # the runs last, as they say what the target had
            for rows in _chunks(source.stream(f"SELECT * FROM {table}")):
                had = present(target, {row[0] for row in rows})
                if new := [x for x in rows if x[0] not in had and (x[0] or x[1] not in flows)]:
                    target.insert(table, new)
        target.query(_DELETE_UNUSED_GRAPHS)  # such as that of a run which the target has forgotten
        for name in source.meta().keys() - target.meta().keys() - {"workspace"}:
            target.note(name)


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = list[Row](), 0
    for row in rows:
        chunk.append([timestamp(microseconds(x)) if isinstance(x, datetime) else x for x in row])
        size += len(row[-1]) if isinstance(row[-1], str) else 0  # only the last column is ever long
        if len(chunk) == _COPY_ROWS or size > _COPY_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk
