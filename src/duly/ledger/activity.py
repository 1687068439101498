"""What is going on in the ledger now. Nothing here changes it, or holds the server for long."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

from pydantic_core import from_json

from duly.ledger import keys
from duly.ledger.connection import Connection
from duly.ledger.records import RunRecord, StepRecord, run_in
from duly.ledger.runs import read_run

_CHUNK = 500
_QUARTER = 900  # seconds; every zone's midnight is on one


class ExecutorInfo(TypedDict):
    id: str
    worker: str
    worker_pid: int
    pid: int
    host: str
    queues: list[str]
    seen: float  # its last heartbeat, in seconds
    holds: int  # how many claims


class Activity:
    """The part of `History` that reads only Redis."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def now(self) -> float:
        """Return the ledger's time, in seconds since the epoch."""
        if self._connection.clock:
            return self._connection.clock()
        seconds, microseconds = self._connection.call("TIME")
        return int(seconds) + int(microseconds) / 1e6

    def in_redis(self, ids: Sequence[str]) -> list[RunRecord]:
        """Return those of the runs that are open or recent, each with its `id` and `input`."""
        replies = self._connection.pipeline([("HMGET", keys.RUN + x, "run", "input") for x in ids])
        return [
            read_run(run, record) | {"input": arguments.decode()}
            for run, (record, arguments) in zip(ids, replies, strict=True)
            if record
        ]

    def opened(self, after: float, until: float) -> Iterator[RunRecord]:
        """Yield the runs that began in a span of seconds, and have not ended."""
        for ids in self.pages(keys.OPEN, until * 1000, after * 1000):
            yield from self.in_redis(ids)

    def open_steps(self, entries: Sequence[tuple[str, str]]) -> list[StepRecord]:
        """Return a step of each of some open runs, by the run's id and the step's address."""
        commands = [("HGET", keys.RUN + run, f"step:{address}") for run, address in entries]
        return [from_json(text or b"{}") for text in self._connection.pipeline(commands)]

    def parked(self, run: str, most: int = 3) -> list[str]:
        """Return the addresses of some of a run's waiting steps."""
        entries = self._connection.call("SRANDMEMBER", keys.PARKED + run, most)
        return sorted(entry.decode().partition(" ")[0] for entry in entries)

    def holder(self, semaphore: str) -> str | None:
        """Return a run that holds a permit of a semaphore."""
        entries = self._connection.call("ZRANGE", f"duly:semaphore:{semaphore}", -1, -1)
        return run_in(entries[0].decode()) if entries else None

    def inbox(self) -> Iterator[tuple[str, str]]:
        """Yield the run and address of everything that waits for a person, newest first."""
        for entries in self.pages(keys.INBOX):
            for entry in entries:
                address, _, run = entry.partition(" ")
                yield run, address

    def inbox_page(self, first: int, count: int) -> list[tuple[str, str]]:
        """Return the run and address of some of what waits for a person, oldest first."""
        entries = self._connection.call("ZRANGE", keys.INBOX, first, first + count - 1)
        return [(run, address) for address, _, run in (x.decode().partition(" ") for x in entries)]

    def timers(self, most: int) -> list[tuple[str, float]]:
        """Return the next entries that are due, each with its time in seconds."""
        found = self._connection.call("ZRANGE", keys.TIMERS, 0, most - 1, "WITHSCORES")
        return [
            (x.decode(), float(at) / 1000) for x, at in zip(found[::2], found[1::2], strict=True)
        ]

    def executors(self, silent_for: float = math.inf) -> list[ExecutorInfo]:
        """Return each executor's registration, with its last heartbeat and its number of claims."""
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
        """Count the runs that Redis holds, the open ones, and the items in the inbox."""
        indexes = (keys.RUNS, keys.SAVED, keys.OPEN, keys.INBOX)
        unsaved, saved, opened, inbox = self._connection.pipeline([("ZCARD", x) for x in indexes])
        return {"runs": unsaved + saved, "open": opened, "inbox": inbox}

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

    def has_jobs(self) -> bool:
        """Whether a scheduler has published any."""
        return bool(self._connection.call("EXISTS", keys.JOBS))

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

    def pages(
        self, index: str, top: object = "+inf", bottom: object = "-inf"
    ) -> Iterator[list[str]]:
        """Page through a sorted set from the top, by score, so that it may change meanwhile."""
        return map(list, self._scored_pages(index, top, bottom))

    def _scored_pages(self, index: str, top: Any, bottom: Any) -> Iterator[dict[str, float]]:
        size, seen = 25, set[str]()
        while True:
            limit = ("LIMIT", 0, size + len(seen), "WITHSCORES")
            page = self._connection.call("ZRANGE", index, top, bottom, "BYSCORE", "REV", *limit)
            scores = dict(zip(map(bytes.decode, page[::2]), map(float, page[1::2]), strict=True))
            if not (new := {member: x for member, x in scores.items() if member not in seen}):
                return
            yield new
            top, size = page[-1], _CHUNK
            seen = {member for member, score in scores.items() if score == float(top)}
