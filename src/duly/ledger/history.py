"""The one way to read runs, wherever they are.

Redis has the open and the recent runs, and its copy of a run is the newer. History has every run that
has ended, but for those of the last moments, which duly:created lists together with the open ones.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, overload

from pydantic_core import from_json

from duly.history import Cursor, Search, StoredRun
from duly.history.rows import error_text, uses_of
from duly.ledger import keys, scans
from duly.ledger.activity import Activity
from duly.ledger.connection import Connection
from duly.ledger.records import AttemptRecord, CallRecord, FrameRecord, RunRecord, StepRecord
from duly.ledger.runs import read_run
from duly.ledger.values import Values

_CHUNK = 500
_MOST_RECORDS, _MOST_ITEMS = 5000, 20_000  # that one call looks at in Redis
_OPEN = ("queued", "running", "waiting")


class History(Activity):
    def __init__(self, connection: Connection, values: Values) -> None:
        super().__init__(connection)
        self._values, self._store = values, values.store

    def records(self, ids: Sequence[str]) -> list[RunRecord]:
        """Return those of the runs that exist, each with its `id` and `input`."""
        found = {run["id"]: run for run in self.in_redis(ids)}
        for run, (record, given) in self._store.summaries(
            [x for x in ids if x not in found]
        ).items():
            found[run] = read_run(run, record) | {"input": given, "archived": True}
        return [found[run] for run in ids if run in found]

    def runs(self, name: str | None = None, state: str | None = None) -> Iterator[RunRecord]:
        return self.search(Search(name, state))

    def search(self, wanted: Search) -> Iterator[RunRecord]:
        """Yield runs, newest first."""
        at: Cursor | None = Cursor()
        size = 25
        while at:
            ids, at = self.page(wanted, at, size)
            yield from self.records(ids)
            size = _CHUNK

    def page(self, wanted: Search, at: Cursor, size: int) -> tuple[list[str], Cursor | None]:
        """Return the ids of up to `size` runs, newest first, and where to go on if there may be more.

        Where matches are rare among very many open runs, it stops early, with fewer or none.
        """
        if wanted.until is not None:
            at = min(at, Cursor(max(0, round(wanted.until * 1e6))))
        # Redis first: a run that is saved meanwhile is then found twice, and never missed.
        found, end = self._unsaved(wanted, at, size + 1)
        saved = [] if wanted.state in _OPEN else self._store.search(wanted, at, size + 1)
        if len(saved) > size:
            end = max(end or saved[-1], saved[-1])
        ids = [x.id for x in saved]
        retried = self._connection.call("ZMSCORE", keys.RUNS, *ids) if ids else []
        found += [x for x, score in zip(saved, retried, strict=True) if not score]
        listed = sorted({x for x in found if not end or x >= end}, reverse=True)
        return [x.id for x in listed[:size]], listed[size - 1] if len(listed) > size else end

    def _unsaved(self, wanted: Search, at: Cursor, most: int) -> tuple[list[Cursor], Cursor | None]:
        """Return the matches that history may lack, and where the search stopped if it was cut short."""
        found, count = list[Cursor](), 0
        candidates = (x for x in self._candidates(wanted, at) if x < at)
        while page := list(islice(candidates, _CHUNK if count else most)):
            fitting = {
                x["id"] for x in self.in_redis([x.id for x in page]) if self._fits(x, wanted)
            }
            found += [x for x in page if x.id in fitting]
            if len(found) >= most or (count := count + len(page)) >= _MOST_RECORDS:
                return found, page[-1]
        return found, None

    def _candidates(self, wanted: Search, at: Cursor) -> Iterator[Cursor]:
        """Yield runs from the smallest index that has all the matches which history may lack."""
        indexes = [keys.RUNS, *([keys.RUNS_OF + wanted.name] if wanted.name else [])]
        in_state = keys.OPEN if wanted.state in _OPEN else keys.UNSAVED
        few, *sizes = self._connection.pipeline([("ZCARD", x) for x in (in_state, *indexes)])
        bottom = wanted.since * 1e6
        if (wanted.state or wanted.error) and few < min(_MOST_RECORDS, min(sizes) / 2):
            both = ("ZINTER", 2, indexes[-1], in_state, "WEIGHTS", 1, 0, "WITHSCORES")
            pairs = self._connection.call(*both)[::-1]
            entries = zip(map(float, pairs[::2]), pairs[1::2], strict=True)
            yield from (Cursor(int(x), run.decode()) for x, run in entries if x >= bottom)
            return
        for page in self._scored_pages(indexes[sizes.index(min(sizes))], at.created, bottom):
            yield from (Cursor(int(score), run) for run, score in page.items())

    def _fits(self, run: RunRecord, wanted: Search) -> bool:
        if wanted.name not in (None, run["name"]) or wanted.state not in (None, run["state"]):
            return False
        if wanted.tags and not run.get("tags", {}).items() >= set(wanted.tags):
            return False
        if not wanted.error:
            return True
        error = error_text(self._values.shown(run["id"], run.get("error"))) or ""
        return "ended" in run and wanted.error.lower() in error.lower()

    def newest(self, names: Sequence[str], count: int) -> dict[str, list[RunRecord]]:
        """Return the latest runs of each name, oldest first."""
        reads = [("ZRANGE", keys.RUNS_OF + x, -count, -1, "WITHSCORES") for x in names]
        *replies, trimmed = self._connection.pipeline([*reads, ("HGET", keys.META, "trimmed")])
        # Redis has every run that was created since the newest one that it has let go of.
        lacking = [
            name
            for name, here in zip(names, replies, strict=True)
            if len(here) < 2 * count or float(here[1]) <= float(trimmed or 0)
        ]
        ids = self._store.newest(lacking, count)[::-1]
        ids = [
            *dict.fromkeys([*ids, *(run.decode() for here in replies for run in here[::2])][::-1])
        ]
        found: dict[str, list[RunRecord]] = {name: [] for name in names}
        for record in sorted(self.records(ids[::-1]), key=lambda x: x["created"]):
            found.get(record["name"], []).append(record)  # its name differs during a rename
        return {name: records[-count:] for name, records in found.items()}

    def latest(self, names: Sequence[str]) -> dict[str, RunRecord]:
        """Return the newest run of each name that has any."""
        return {name: runs[0] for name, runs in self.newest(names, 1).items() if runs}

    def ids_starting(self, prefix: str, among: int = 10_000) -> list[str]:
        """Return some of the ids that start with `prefix`."""
        ids = self._connection.call("ZRANGE", keys.RUNS, 0, among - 1, "REV")
        here = [run.decode() for run in ids if run.startswith(prefix.encode())]
        return list(dict.fromkeys([*here, *self._store.ids_starting(prefix)]))

    def ended_since(self, state: str, since: float) -> int:
        """Count the runs that have ended in a state since a time. The state cannot be `succeeded`."""
        ids = self._connection.call("ZRANGE", keys.UNSAVED, 0, _MOST_RECORDS)
        runs = self.in_redis([run.decode() for run in ids])
        new = [x["id"] for x in runs if x["state"] == state and x["ended"] >= since * 1000]
        return self._store.count_ended(state, since) + len(new) - len(self._store.summaries(new))

    def model_calls(
        self, tags: Sequence[tuple[str, str]], since: float
    ) -> list[tuple[str, float, dict[str, Any]]]:
        """Return the run, the time and the details of each call of the runs with these tags."""
        wanted, newer = Search(tags=tags), dict[str, list[tuple[float, dict[str, Any]]]]()
        for ids in self.pages(keys.RUNS):
            for run in (
                x["id"] for x in self.in_redis(ids) if "spend" in x and self._fits(x, wanted)
            ):
                charges = dict(
                    scans.of_run(self._connection, self._store, run, "charge:*")
                ).values()
                newer[run] = [(x["at"] / 1000, use) for x in charges for use in uses_of(x)]
        saved = [x for x in self._store.model_calls(tags, since) if x[0] not in newer]
        return saved + [(run, at, x) for run in newer for at, x in newer[run] if at >= since]

    @overload
    def fields(
        self, run: str, kind: Literal["step"], names: Sequence[str]
    ) -> dict[str, StepRecord]: ...
    @overload
    def fields(
        self, run: str, kind: Literal["attempt"], names: Sequence[str]
    ) -> dict[str, AttemptRecord]: ...
    @overload
    def fields(
        self, run: str, kind: Literal["frame"], names: Sequence[str]
    ) -> dict[str, FrameRecord]: ...
    @overload
    def fields(
        self, run: str, kind: Literal["call"], names: Sequence[str]
    ) -> dict[str, CallRecord | None]: ...
    def fields(self, run: str, kind: str, names: Sequence[str]) -> dict[str, Any]:
        """Return those of a run's named records of one kind that exist."""
        texts = self._fields(run, [f"{kind}:{name}" for name in names])
        return {name: from_json(text) for name, text in zip(names, texts, strict=True) if text}

    def step(self, run: str, address: str) -> StepRecord:
        """Return a step's record, which is empty if the run has not reached it."""
        return self.fields(run, "step", [address]).get(address, {})

    def steps(self, run: str) -> Iterator[tuple[str, StepRecord]]:
        """Yield a run's steps by their addresses, in no order. One may come twice."""
        for name, step in scans.of_run(self._connection, self._store, run, "step:*"):
            yield name.removeprefix("step:"), step

    def range_over(self, name: str, slot: int) -> RunRecord | None:
        """Return the record of several slots that covers this one, if there is one."""
        ids = self._connection.call(
            "ZRANGE", keys.RANGES + name, slot, 0, "BYSCORE", "REV", "LIMIT", 0, 1
        )
        found = self.records(
            [*(run.decode() for run in ids), *self._store.range_before(name, slot)]
        )
        found = [record for record in found if record["slot"] <= slot]
        return next((record for record in found if record.get("last_slot", 0) >= slot), None)

    def followers(self, run: str) -> list[str]:
        """Return the names of the jobs that run after this run succeeds."""
        return [spec["name"] for spec in from_json(self._fields(run, ["followers"])[0] or "[]")]

    def log(self, run: str, start: int = 0) -> Iterator[list[Any]]:
        while lines := self._connection.call("LRANGE", keys.LOG + run, start, start + _CHUNK - 1):
            yield from map(from_json, lines)
            start += len(lines)
        if archived := self.archived(run):
            yield from map(from_json, archived.log[start:])

    def log_page(self, run: str, first: int | None, count: int) -> tuple[int, int, list[list[Any]]]:
        """Return a log's length, and some lines with the number of the first; by default the last."""
        archived = self.archived(run)
        length = len(archived.log) if archived else self._connection.call("LLEN", keys.LOG + run)
        first = max(0, length - count) if first is None else first
        span = ("LRANGE", keys.LOG + run, first, first + count - 1)
        lines = archived.log[first : first + count] if archived else self._connection.call(*span)
        return length, first, list(map(from_json, lines))

    def ended_items(
        self, run: str, address: str, items: range, most: int, how: str = "!~"
    ) -> tuple[list[int], int | None]:
        """Return the items of an each that failed (!) or were skipped (~), and where to look on."""
        found: list[int] = []
        for first in items[:_MOST_ITEMS:_CHUNK]:
            chunk = range(first, min(first + _CHUNK, items.stop))
            marks = self._fields(run, [f"ended:{address}:{n}" for n in chunk])
            # A mark stays when a retry has mended its item, so the item's outcome decides.
            marked = [n for n, mark in zip(chunk, marks, strict=True) if mark]
            parts = self._fields(run, [f"part:{address}:{n}" for n in marked]) if marked else []
            found += [n for n, part in zip(marked, parts, strict=True) if part and part[0] in how]
            if len(found) > most:
                return found[:most], found[most]
        return found, items[_MOST_ITEMS] if len(items) > _MOST_ITEMS else None

    def checkpoints(
        self, run: str, address: str, input_generation: int, names: Sequence[str]
    ) -> list[str | None]:
        """Return some of a step's checkpoints, as values."""
        fields = [f"checkpoint:{address}:{input_generation}:{name}" for name in names]
        return self._fields(run, fields)

    def checkpoints_named(self, run: str, key: str) -> dict[str, Any]:
        """Return, by their steps' addresses, a run's small checkpoints of one key."""
        found = scans.of_run(self._connection, self._store, run, f"checkpoint:*:{key}")
        return {name.split(":")[1]: value for name, value in found}

    def children(self, run: str) -> dict[str, str]:
        """Return the ids of a run's child runs, by the addresses of the steps that started them."""
        return {address: step["child"] for address, step in self.steps(run) if "child" in step}

    def archived(self, run: str) -> StoredRun | None:
        """Return history's copy of a run that has left Redis."""
        is_here = self._connection.call("HEXISTS", keys.RUN + run, "run")
        return None if is_here else self._store.get(run)

    def _fields(self, run: str, names: Sequence[str]) -> list[str | None]:
        texts = [
            None if x is None else x.decode()
            for x in scans.values(self._connection, keys.RUN + run, names)
        ]
        if None in texts and (archived := self.archived(run)):
            return list(map(archived.fields.get, names))
        return texts
