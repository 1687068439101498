"""Reading a page at a time. Each call does a bounded amount of work, however large the ledger is."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from duly.archive import Archive, Archived
from duly.ledger import keys
from duly.ledger.connection import Connection
from duly.ledger.records import RunRecord, StepRecord
from duly.ledger.runs import read_run

_CHUNK = 500
_FEW = 5000  # runs in a state, up to which it is quicker to look them all up
_MOST_SCANNED = 20_000  # ids, or a tenth as many records, that one call looks at
_QUARTER = 900  # seconds; every zone's midnight is on one
_OPEN = ("queued", "running", "waiting")


class Cursor(NamedTuple):
    """A place in an index: a score, and how many entries of that score have been passed.

    In the archive, which comes after all that Redis has, it is a time and minus a row.
    """

    score: float = math.inf
    passed: int = 0

    def past(self, score: float) -> "Cursor":
        return Cursor(score, self.passed + 1 if score == self.score else 1)


class Browser:
    def __init__(self, connection: Connection, archive: Archive | None = None) -> None:
        self._connection, self._archive = connection, archive or Archive()

    def runs(
        self, name: str | None, state: str | None, since: float, at: Cursor, size: int
    ) -> tuple[list[str], Cursor | None]:
        """Return the ids of some runs, newest first, and where to go on if there may be more.

        Where matches are rare it stops early, with fewer than `size` or none.
        """
        ids, on = self._here(name, state, since, at, size) if at.passed >= 0 else ([], None)
        if on or state in _OPEN:
            return ids, on
        room, at = size - len(ids), at if at.passed < 0 else Cursor(passed=-1)
        rows = self._archive.page(name, state, since * 1000, (at.score, -at.passed), room + 1)
        back = self._connection.pipeline(
            [("HEXISTS", keys.RUN + run, "run") for run, _ in rows[:room]]
        )
        for (run, (time, row)), is_back in zip(rows, back, strict=False):
            ids += [] if is_back or run in ids else [run]
            at = Cursor(time, -row)
        return ids, at if len(rows) > room else None

    def _here(
        self, name: str | None, state: str | None, since: float, at: Cursor, size: int
    ) -> tuple[list[str], Cursor | None]:
        of_state = None
        if state and state != "succeeded":
            of_state = keys.OPEN if state in _OPEN else keys.ENDED + state
        index = keys.RUNS_OF + name if name else of_state or keys.RUNS
        filter_index = of_state if name else None
        bottom = since * (1000 if index == of_state else 1_000_000)
        known = self._few(filter_index, index, bottom) if filter_index else None
        # No index says that a run succeeded, or how an open one stands. One that ended after
        # `since` may have begun before it.
        unsure = state in (*_OPEN, "succeeded") or (index == of_state and since > 0)
        found: list[str] = []
        scanned, count = 0, _CHUNK if filter_index else size + 1
        while scanned < _MOST_SCANNED:
            if known is None:
                entries = self._entries(index, at, bottom, count)
            else:
                entries = [entry for entry in known if entry[1] <= at.score][at.passed :][:count]
            ids = [run for run, _ in entries]
            if filter_index and known is None and ids:
                scores = self._connection.call("ZMSCORE", filter_index, *ids)
                ids = [run for run, score in zip(ids, scores, strict=True) if score]
            scanned += len(entries) + 9 * len(ids) * unsure
            if unsure:
                records = self.records(ids)
                ids = [
                    x["id"] for x in records if x["state"] == state and x["created"] >= since * 1000
                ]
            fitting = set(ids)
            for run, score in entries:
                if run in fitting and len(found) == size:
                    return found, at
                found += [run] * (run in fitting)
                at = at.past(score)
            if len(entries) < count:
                return found, None
            count = _CHUNK
        return found, at

    def _entries(
        self, index: str, at: Cursor, bottom: float, count: int
    ) -> list[tuple[str, float]]:
        # A run of the cursor's score may have left the index since: only its like are passed.
        top = ("ZRANGE", index, at.score, at.score, "BYSCORE", "REV", "LIMIT", at.passed, count)
        rest = ("ZRANGE", index, f"({at.score}", bottom, "BYSCORE", "REV", "LIMIT", 0, count)
        tied, below = self._connection.pipeline([(*top, "WITHSCORES"), (*rest, "WITHSCORES")])
        found = (tied + below)[: 2 * count]
        return list(zip(map(bytes.decode, found[::2]), map(float, found[1::2]), strict=True))

    def _few(self, filter_index: str, index: str, bottom: float) -> list[tuple[str, float]] | None:
        """Return the entries of `index` that are in `filter_index`, unless that is large."""
        if (size := self._connection.call("ZCARD", filter_index)) > _FEW:
            return None
        found: dict[str, float] = {}
        for first in range(0, size, _CHUNK):
            ids = self._connection.call("ZRANGE", filter_index, first, first + _CHUNK - 1)
            scores = self._connection.call("ZMSCORE", index, *ids) if ids else []
            pairs = zip(ids, scores, strict=True)
            found |= {run.decode(): float(x) for run, x in pairs if x and float(x) >= bottom}
        return sorted(found.items(), key=lambda entry: entry[::-1], reverse=True)

    def records(self, ids: Sequence[str]) -> list[RunRecord]:
        """Return runs without their input."""
        texts = self._connection.pipeline([("HGET", keys.RUN + run, "run") for run in ids])
        found = {run: read_run(run, x) for run, x in zip(ids, texts, strict=True) if x}
        for run, archived in self._archive.summaries([x for x in ids if x not in found]).items():
            found[run] = read_run(run, archived.fields["run"]) | {"archived": True}
        return [found[run] for run in ids if run in found]

    def steps(self, entries: Sequence[tuple[str, str]]) -> list[StepRecord]:
        """Return a step of each of some open runs, by the run's id and the step's address."""
        commands = [("HGET", keys.RUN + run, f"step:{address}") for run, address in entries]
        return [from_json(text or b"{}") for text in self._connection.pipeline(commands)]

    def newest(self, names: Sequence[str], count: int) -> dict[str, list[RunRecord]]:
        """Return the latest runs of each name, oldest first."""
        replies = self._connection.pipeline(
            [("ZRANGE", keys.RUNS_OF + x, -count, -1) for x in names]
        )
        found: dict[str, list[RunRecord]] = {name: [] for name in names}
        ids = [run.decode() for here in replies for run in here]
        for name, here in zip(names, replies, strict=True):
            if room := count - len(here):
                ids += [run for run, _ in self._archive.page(name, None, 0, (math.inf, 1), room)]
        for record in sorted(self.records(list(dict.fromkeys(ids))), key=lambda x: x["created"]):
            found[record["name"]].append(record)
        return found

    def has_jobs(self) -> bool:
        """Whether a scheduler has published any."""
        return bool(self._connection.call("EXISTS", keys.JOBS))

    def ended_since(self, state: str, since: float) -> int:
        """Count the runs that have ended so, which is not by succeeding."""
        return int(self._connection.call("ZCOUNT", keys.ENDED + state, since * 1000, "+inf"))

    def skips(self, names: Sequence[str], since: float) -> dict[str, int]:
        """Count each name's runs that found no work, and spent nothing."""
        before = f"({int(since // _QUARTER)}"
        replies = self._connection.pipeline(
            [
                ("ZRANGE", keys.SKIPS + name, top, "-inf", "BYSCORE", "REV", "LIMIT", 0, 1)
                for name in names
                for top in ("+inf", before)
            ]
        )
        totals = [int(reply[0]) if reply else 0 for reply in replies]
        return {name: totals[2 * n] - totals[2 * n + 1] for n, name in enumerate(names)}

    def inbox(self, first: int, count: int) -> list[tuple[str, str]]:
        """Return the run and address of some of what waits for a person, oldest first."""
        entries = self._connection.call("ZRANGE", keys.INBOX, first, first + count - 1)
        return [(run, address) for address, _, run in (x.decode().partition(" ") for x in entries)]

    def log(self, run: str, first: int | None, count: int) -> tuple[int, int, list[list[Any]]]:
        """Return a log's length, and some lines with the number of the first; by default the last."""
        archived = self._archived(run)
        length = len(archived.log) if archived else self._connection.call("LLEN", keys.LOG + run)
        first = max(0, length - count) if first is None else first
        span = ("LRANGE", keys.LOG + run, first, first + count - 1)
        lines = archived.log[first : first + count] if archived else self._connection.call(*span)
        return length, first, list(map(from_json, lines))

    def ended_items(
        self, run: str, address: str, items: range, most: int
    ) -> tuple[list[int], int | None]:
        """Return the items of an each that failed or were skipped, and where to look on."""
        found: list[int] = []
        for first in items[:_MOST_SCANNED:_CHUNK]:
            chunk = range(first, min(first + _CHUNK, items.stop))
            marks = self._fields(run, [f"ended:{address}:{n}" for n in chunk])
            found += [n for n, mark in zip(chunk, marks, strict=True) if mark]
            if len(found) > most:
                return found[:most], found[most]
        return found, items[_MOST_SCANNED] if len(items) > _MOST_SCANNED else None

    def checkpoints(
        self, run: str, address: str, input_generation: int, names: Sequence[str]
    ) -> list[str | None]:
        """Return some of a step's checkpoints, as values."""
        fields = [f"checkpoint:{address}:{input_generation}:{name}" for name in names]
        return self._fields(run, fields) if fields else []

    def _fields(self, run: str, names: Sequence[str]) -> list[str | None]:
        if archived := self._archived(run):
            return list(map(archived.fields.get, names))
        return [x and x.decode() for x in self._connection.call("HMGET", keys.RUN + run, *names)]

    def _archived(self, run: str) -> Archived | None:
        return (
            None
            if self._connection.call("HEXISTS", keys.RUN + run, "run")
            else self._archive.get(run)
        )
