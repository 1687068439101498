"""Saves ended runs in history, and later trims them from Redis.

A run is read from Redis while the database's write lock is held. So any number of processes may do
this, and whichever commits last has read last: a copy is never replaced by an older one.
"""

import hashlib
import logging
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from pydantic_core import from_json

from duly.chunks import chunks
from duly.errors import DulyError, Unavailable
from duly.history import StoredRun, store
from duly.history.database import Database
from duly.history.rows import Rows
from duly.ledger import Ledger, keys, replies, scans

logger = logging.getLogger("duly")

ALERT = "history"  # the key of the notice that says that runs are waiting
BATCH = 1000
_BATCH_BYTES, _BATCH_ITEMS, _SMALL_ITEMS = 16 * 2**20, 50_000, 500
_TRIM_RUNS, _TRIM_GRAPHS = 200, 500
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, DulyError)


class _Unsaved(NamedTuple):
    id: str
    score: str  # in duly:unsaved; it changes whenever the run does
    created: str  # its score in duly:created, unless it has been saved before
    size: int
    fields: int
    lines: int


def rows_from(ledger: Ledger) -> Rows:
    return Rows(
        ledger.graphs.load,
        lambda run, value: ledger.values.load(run.id, value),
        lambda run, value: ledger.values.shown(run.id, value),
    )


def save(ledger: Ledger) -> bool:
    """Save a batch of the runs that have waited longest. Return whether more are waiting."""
    connection, database, ends = ledger.connection, ledger.store.database(), dict[str, int]()
    with database.writing():
        waiting = [_Unsaved(*x) for x in connection.run(replies.UNSAVED, {"most": BATCH})["runs"]]
        loads = accumulate(
            x.size / _BATCH_BYTES + (x.fields + x.lines) / _BATCH_ITEMS for x in waiting
        )
        batch, rows = waiting[: 1 + sum(load < 1 for load in loads)], rows_from(ledger)
        for run in _read(ledger, batch):
            try:
                record = from_json(run.fields["run"])
                if "ended" in record:
                    run.created = run.created or created(ledger, run.id, record)
                    rows.add(run)
                    ends[run.id] = record["ended"]
            except Unavailable:
                raise
            except _DAMAGE as error:
                logger.error("Run %s is damaged, and stays in Redis: %r", run.id, error)
        # See reschedule.lua, which drops the records of slots that are still to come.
        store.delete(database, [x.id for x in batch if float(x.score) < 1 and x.id not in ends])
        store.write(database, rows)
    if batch:
        request: dict[str, object] = {
            "ids": [x.id for x in batch],
            "scores": [x.score for x in batch],
        }
        request["ends"] = [ends.get(x.id, False) for x in batch]
        if connection.run(replies.SAVED, request)["alerted"]:
            ledger.notices.recover(ALERT, ALERT, "runs are being saved again")
    return len(waiting) == BATCH or len(batch) < len(waiting)


def created(ledger: Ledger, run: str, record: dict[str, Any]) -> int:
    """Return when a run in Redis was created, in microseconds."""
    score = ledger.connection.call("ZSCORE", keys.RUNS_OF + record["name"], run)
    return int(float(score or record["created"] * 1000))


def _read(ledger: Ledger, batch: Sequence[_Unsaved]) -> Iterator[StoredRun]:
    """Read runs from Redis. The caller has history's write lock, so none is trimmed meanwhile."""
    connection, small = ledger.connection, [x for x in batch if x.fields <= _SMALL_ITEMS]
    replies = connection.pipeline([("HGETALL", keys.RUN + x.id) for x in small])
    hashes = dict(zip((x.id for x in small), replies, strict=True))
    short = [x for x in batch if 0 < x.lines <= _SMALL_ITEMS]
    replies = connection.pipeline([("LRANGE", keys.LOG + x.id, 0, -1) for x in short])
    logs = dict(zip((x.id for x in short), replies, strict=True))
    for run in batch:
        if (pairs := hashes.pop(run.id, None)) is None:
            found = scans.fields(connection, keys.RUN + run.id)
            fields = dict(zip(found, _decoded(list(found.values())), strict=True))
        else:
            texts = _decoded(pairs)
            fields = dict(zip(texts[::2], texts[1::2], strict=True))
        log = logs.pop(run.id, [])
        for first in range(len(log), run.lines, _SMALL_ITEMS):
            log += connection.call("LRANGE", keys.LOG + run.id, first, first + _SMALL_ITEMS - 1)
        if "run" in fields:
            yield StoredRun(run.id, fields, _decoded(log), int(float(run.created or 0)))


def _decoded(texts: list[bytes]) -> list[str]:
    return [text.decode(errors="replace") for text in texts]


def trim_older(ledger: Ledger, before: float, keep_ids: float) -> bool:
    """Trim some of the saved runs that had ended by then. Return whether there may be more."""
    due = ("ZRANGE", keys.SAVED, "-inf", before * 1000, "BYSCORE", "LIMIT", 0, BATCH)
    if ids := [run.decode() for run in ledger.connection.call(*due)]:
        with (database := ledger.store.database()).writing():
            trim(ledger, database, ids, keep_ids, later=before + 60)
    return len(ids) == BATCH


def trim(
    ledger: Ledger, database: Database, ids: Sequence[str], keep_ids: float, later: float = 0
) -> set[str]:
    """Delete runs from Redis, under the write lock. Return those that are no longer there."""
    runs: dict[str, dict[str, object]] = {run: {"id": run} for run in ids}
    sql = "SELECT id, record, digest FROM runs WHERE id IN (?)"
    for run, record, digest in database.query_among(sql, ids):
        runs[run]["seen"] = hashlib.sha1(record.encode(), usedforsecurity=False).hexdigest()
        runs[run] |= {"digest": digest} if digest else {}
    graphs = defaultdict[str, list[str]](list)
    sql = "SELECT run_id, hash, uses FROM graphs WHERE run_id IN (?)"
    for run, digest, uses in database.query_among(sql, ids):
        graphs[run] += [digest] * uses
    for run in graphs:
        runs[run]["graphs"] = graphs[run] if len(graphs[run]) < 10 else []
    # The latest first, because a parent ends after its children and must leave before them.
    listed, gone = list(runs.values())[::-1], set[str]()
    here = {x["id"] for x in ledger.history.in_redis([x for x in graphs if not runs[x]["graphs"]])}
    request = {"keep": round(keep_ids * 1000), "later": round(later * 1000)}
    for page in chunks(listed, _TRIM_RUNS):
        gone.update(ledger.connection.run(replies.TRIM, {**request, "runs": page})["deleted"])
    release(ledger, [digest for run in here & gone for digest in graphs[run]])
    return gone


def release(ledger: Ledger, graphs: Sequence[str]) -> None:
    """Let go of graphs, in scripts that stay short however many a run has."""
    for page in chunks(graphs, _TRIM_GRAPHS):
        request = {"graphs": page, "token": uuid.uuid4().hex}
        ledger.connection.run(replies.RELEASE, request)
