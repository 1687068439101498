"""Reading the ledger. Nothing here changes it, or holds the server for long."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict, overload

from pydantic_core import from_json

from duly.archive import Archive, Archived
from duly.ledger import keys, scans
from duly.ledger.connection import Connection
from duly.ledger.records import AttemptRecord, CallRecord, FrameRecord, RunRecord, StepRecord
from duly.ledger.runs import read_run

_CHUNK, _NEVER = 500, 2**62


class ExecutorInfo(TypedDict):
    id: str
    worker: str
    worker_pid: int
    pid: int
    host: str
    queues: list[str]
    seen: float  # its last heartbeat, in seconds
    holds: int  # how many claims


class History:
    def __init__(self, connection: Connection, archive: Archive | None = None) -> None:
        self._connection, self._archive = connection, archive or Archive()

    def now(self) -> float:
        """Return the ledger's time, in seconds since the epoch."""
        if self._connection.clock:
            return self._connection.clock()
        seconds, microseconds = self._connection.call("TIME")
        return int(seconds) + int(microseconds) / 1e6

    def runs(self, name: str | None = None, state: str | None = None) -> Iterator[RunRecord]:
        """Yield runs, newest first, each with its `id` and `input`."""
        index = keys.RUNS_OF + name if name else keys.RUNS
        if state and state != "succeeded" and not name:
            index = keys.OPEN if state in ("queued", "running", "waiting") else keys.ENDED + state
        here = (record for ids in self.pages(index) for record in self.records(ids))
        pages = () if index == keys.OPEN else self._archive.ids(name, state)
        archived = (x for ids in pages for x in self.records(ids) if "archived" in x)
        order: Literal["ended", "created"] = "ended" if index.startswith(keys.ENDED) else "created"
        # Redis is read ahead of the archive, so a run that moves meanwhile comes twice in a row.
        at, seen = None, set[str]()
        for record in heapq.merge(here, archived, key=lambda x: -x.get(order, _NEVER)):
            if record.get(order) != at:
                at, seen = record.get(order), set()
            if state in (None, record["state"]) and record["id"] not in seen:
                seen.add(record["id"])
                yield record

    def records(self, ids: Sequence[str]) -> list[RunRecord]:
        replies = self._connection.pipeline(
            [("HMGET", keys.RUN + run, "run", "input") for run in ids]
        )
        found = {
            run: read_run(run, record) | {"input": arguments.decode()}
            for run, (record, arguments) in zip(ids, replies, strict=True)
            if record
        }
        for run, x in self._archive.summaries([run for run in ids if run not in found]).items():
            found[run] = read_run(run, x.fields["run"]) | {
                "input": x.fields["input"],
                "archived": True,
            }
        return [found[run] for run in ids if run in found]

    def opened(self, after: float, until: float) -> Iterator[RunRecord]:
        """Yield the runs that began in a span of seconds, and have not ended."""
        for ids in self.pages(keys.OPEN, until * 1000, after * 1000):
            yield from self.records(ids)

    def ended(self, state: str, since: float) -> Iterator[RunRecord]:
        """Yield the runs that have ended so, which is not by succeeding, since an instant."""
        for ids in self.pages(keys.ENDED + state, bottom=since * 1000):
            yield from self.records(ids)

    def latest(self, names: Sequence[str]) -> dict[str, RunRecord]:
        """Return the newest run of each name that has any."""
        replies = self._connection.pipeline(
            [("ZRANGE", keys.RUNS_OF + name, -1, -1) for name in names]
        )
        records = self.records(
            [*self._archive.latest(names), *(x[0].decode() for x in replies if x)]
        )
        return {record["name"]: record for record in sorted(records, key=lambda x: x["created"])}

    def ids_starting(self, prefix: str, among: int = 10_000) -> list[str]:
        """Return the ids that start with `prefix` among the newest runs."""
        ids = self._connection.call("ZRANGE", keys.RUNS, 0, among - 1, "REV")
        here = [run.decode() for run in ids if run.startswith(prefix.encode())]
        return here or self._archive.with_prefix(prefix)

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
        chunks = [names[first : first + _CHUNK] for first in range(0, len(names), _CHUNK)]
        replies = self._connection.pipeline(
            [("HMGET", keys.RUN + run, *(f"{kind}:{name}" for name in chunk)) for chunk in chunks]
        )
        texts = [text for reply in replies for text in reply]
        if not any(texts) and (archived := self.archived(run)):
            texts = [archived.fields.get(f"{kind}:{name}") for name in names]
        return {name: from_json(text) for name, text in zip(names, texts, strict=True) if text}

    def step(self, run: str, address: str) -> StepRecord:
        """Return a step's record, which is empty if the run has not reached it."""
        return self.fields(run, "step", [address]).get(address, {})

    def graph_of(self, run: RunRecord, frame: str) -> str:
        """Return the hash of the graph of one of a run's frames. The run's own frame is ""."""
        return self.fields(run["id"], "frame", [frame])[frame]["graph"] if frame else run["graph"]

    def steps(self, run: str) -> Iterator[tuple[str, StepRecord]]:
        """Yield a run's steps by their addresses, in no order. One may come twice."""
        for name, step in scans.of_run(self._connection, self._archive, run, "step:*"):
            yield name.removeprefix("step:"), step

    def archived(self, run: str) -> Archived | None:
        """Return a run's copy in the archive, unless Redis has the run, which then is newer."""
        return (
            None
            if self._connection.call("HEXISTS", keys.RUN + run, "run")
            else self._archive.get(run)
        )

    def range_over(self, name: str, slot: int) -> RunRecord | None:
        """Return the record of several slots that covers this one, if there is one."""
        ids = self._connection.call(
            "ZRANGE", keys.RANGES + name, slot, 0, "BYSCORE", "REV", "LIMIT", 0, 1
        )
        found = self.records(
            [*(run.decode() for run in ids), *self._archive.missed_range(name, slot)]
        )
        found = [record for record in found if record["slot"] <= slot]
        return next((record for record in found if record.get("last_slot", 0) >= slot), None)

    def followers(self, run: str) -> list[str]:
        """Return the names of the jobs that run after this run succeeds."""
        specs = from_json(self._connection.call("HGET", keys.RUN + run, "followers") or b"[]")
        return [spec["name"] for spec in specs]

    def parked(self, run: str, most: int = 3) -> list[str]:
        """Return the addresses of some of a run's waiting steps."""
        entries = self._connection.call("SRANDMEMBER", keys.PARKED + run, most)
        return sorted(entry.decode().partition(" ")[0] for entry in entries)

    def holder(self, semaphore: str) -> str | None:
        """Return a run that holds a permit of a semaphore."""
        entries = self._connection.call("ZRANGE", f"duly:semaphore:{semaphore}", -1, -1)
        return (entries and entries[0].decode().partition(" ")[2]) or None

    def log(self, run: str, start: int = 0) -> Iterator[list[Any]]:
        while lines := self._connection.call("LRANGE", keys.LOG + run, start, start + _CHUNK - 1):
            yield from map(from_json, lines)
            start += len(lines)
        if archived := self.archived(run):
            yield from map(from_json, archived.log[start:])

    def inbox(self) -> Iterator[tuple[str, str]]:
        """Yield the run and address of everything that waits for a person, newest first."""
        for entries in self.pages(keys.INBOX):
            for entry in entries:
                address, _, run = entry.partition(" ")
                yield run, address

    def timers(self, most: int) -> list[tuple[str, float]]:
        """Return the next entries that are due, each with its time in seconds."""
        found = self._connection.call("ZRANGE", keys.TIMERS, 0, most - 1, "WITHSCORES")
        return [
            (x.decode(), float(at) / 1000) for x, at in zip(found[::2], found[1::2], strict=True)
        ]

    def executors(self, silent_for: float = math.inf) -> list[ExecutorInfo]:
        """Return what each executor said of itself, and how it stands."""
        leases = self._connection.call(
            "ZRANGE", keys.LEASES, (self.now() - silent_for) * 1000, "+inf", "BYSCORE", "WITHSCORES"
        )
        names = [name.decode() for name in leases[::2]]
        abouts = self._connection.pipeline(
            [("HGET", keys.EXECUTOR + name, "about") for name in names]
        )
        holds = self._connection.pipeline([("SCARD", keys.CLAIMS + name) for name in names])
        return [
            from_json(about) | {"id": name, "seen": float(seen) / 1000, "holds": count}
            for name, about, seen, count in zip(names, abouts, leases[1::2], holds, strict=True)
            if about
        ]

    def ready_queues(self) -> dict[str, int]:
        """Return how many entries each ready queue holds."""
        names = [
            name.decode()
            for name in self._connection.call("ZRANGE", keys.READY_QUEUES, 0, -1)
            if name
        ]
        sizes = self._connection.pipeline([("ZCARD", keys.READY + name) for name in names])
        return dict(zip(names, sizes, strict=True))

    def ready_queues_served(self, executors: Sequence[str]) -> set[str]:
        replies = self._connection.pipeline(
            [("ZRANGE", keys.SERVES + name, 0, -1) for name in executors]
        )
        return {ready_queue.decode() for reply in replies for ready_queue in reply}

    def counts(self) -> dict[str, int]:
        indexes = {"runs": keys.RUNS, "open": keys.OPEN, "inbox": keys.INBOX}
        sizes = self._connection.pipeline([("ZCARD", index) for index in indexes.values()])
        return dict(zip(indexes, sizes, strict=True))

    def beat_is_running(self) -> bool:
        prefix = self._connection.call("HGET", keys.META, "beat_prefix")
        return bool(prefix and self._connection.call("EXISTS", prefix + b":lock"))

    def server(self, *sections: str) -> dict[str, str]:
        """Return the server's INFO."""
        lines = self._connection.call("INFO", *sections).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def server_setting(self, name: str) -> str | None:
        """Return one of the server's settings, or None where a host has turned CONFIG off."""
        try:
            found = self._connection.call("CONFIG", "GET", name)
        except RuntimeError:
            return None
        return found[1].decode() if found else None

    def pages(self, index: str, top: Any = "+inf", bottom: Any = "-inf") -> Iterator[list[str]]:
        """Page through a sorted set from the top, by score, so that it may change meanwhile."""
        size = 25
        seen: set[bytes] = set()
        while True:
            page = self._connection.call(
                "ZRANGE",
                index,
                top,
                bottom,
                "BYSCORE",
                "REV",
                "LIMIT",
                0,
                size + len(seen),
                "WITHSCORES",
            )
            scores = dict(zip(page[::2], page[1::2], strict=True))
            if not (new := [member.decode() for member in scores if member not in seen]):
                return
            yield new
            top, size = page[-1], _CHUNK
            seen = {member for member, score in scores.items() if score == top}
