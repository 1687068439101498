"""What the ledger keeps about each job's health. lua/lib/health.lua writes it.

    duly:health             hash   JOB -> its HealthRecord
    duly:health:owed        zset   the jobs that owe work, by since when
    duly:health:expected    zset   the jobs with `expect`, by when they must next put something out
    duly:health:incidents   zset   the jobs that have an incident
    duly:meta               hash   late_after, in seconds

A job's items in the inbox are the notices KIND:JOB, for each Kind, and review:JOB.
Times and lengths of time are milliseconds.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Required, TypedDict

from pydantic_core import from_json

from duly.chunks import chunks
from duly.jobs.records import JobAlerts
from duly.ledger import keys, scans
from duly.ledger.connection import Connection
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script

LATE_AFTER = 300.0  # seconds, by default
_HEALTH, _CHUNK = "duly:health", 200

Kind = Literal["off", "work", "delivery", "output"]  # what has stopped, the most basic first
State = Literal["off", "failing", "overdue", "missed", "undelivered"]


class Incident(TypedDict, total=False):
    state: Required[State]
    since: Required[int]
    text: Required[str]
    told: Required[int]  # the highest severity that the owner has been alerted to
    run: str
    address: str  # of the step that failed
    untried: bool  # a run has since found no work before it reached that step
    busy: bool  # its run was only slow
    explained: bool  # a cap's or a provider's alert has stood for it
    of_provider: bool  # a provider's, whose recovery has an alert too


class Watched(TypedDict, total=False):
    """What a job's definition says."""

    expect: int
    paused: bool  # in its file
    lacks: str  # why it is off
    repeats: bool  # it starts by itself, again and again
    job: JobAlerts  # only with `expect` or `lacks`, where there may be no run to ask


class HealthRecord(Watched, total=False):
    incidents: Required[dict[Kind, Incident]]
    done: int  # when it last did its work, or found that there was none
    output: int  # when it last put something out
    took: int  # how long its work took, the last time that it was not stuck
    owed: int  # since when it has had work to do, and has done none
    run: str  # the latest run that is to do it
    held_up: int  # when a run was first skipped, or made to wait, behind the one that owes it


class Overdue(TypedDict, total=False):
    name: Required[str]
    kind: Required[Kind]
    text: Required[str]
    job: Required[JobAlerts]
    run: str
    busy: bool
    has_error: bool
    done: int  # these two as they were when it was judged
    output: int


class HealthRecords:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def late_after(self) -> float:
        return float(self._connection.call("HGET", keys.META, "late_after") or LATE_AFTER)

    def all(self, only: Iterable[str] | None = None) -> dict[str, HealthRecord]:
        return {k: from_json(x) for k, x in scans.fields(self._connection, _HEALTH, only).items()}

    def unknown(self, names: set[str]) -> set[str]:
        """Return those of some jobs that no scheduler has seen with a schedule."""
        return names - {name for name, record in self.all(names).items() if "repeats" in record}

    def of(self, names: Sequence[str]) -> dict[str, HealthRecord]:
        replies = self._connection.pipeline([("HMGET", _HEALTH, *x) for x in chunks(names, _CHUNK)])
        texts = (text or b'{"incidents": {}}' for reply in replies for text in reply)
        return dict(zip(names, map(from_json, texts), strict=True))

    def past_due(self, now: float, late_after: float) -> set[str]:
        """Return the jobs that may be overdue. It costs nothing for a job that is on time."""
        return (
            self._members(f"{_HEALTH}:owed", (now - late_after) * 1000)
            | self._members(f"{_HEALTH}:expected", now * 1000)
            | self.unfired(now - late_after).keys()
        )

    def with_incidents(self) -> set[str]:
        return self._members(f"{_HEALTH}:incidents", 0)

    def unfired(self, until: float) -> dict[str, float]:
        """Return the jobs with a slot up to then that no scheduler has recorded, and that slot.

        It is negative if the job's entry could not be read.
        """
        if not (prefix := self._connection.call("HGET", keys.META, "beat_prefix")):
            return {}
        found = self._connection.call(
            "ZRANGE", prefix + b":schedule", "-inf", until, "BYSCORE", "WITHSCORES"
        )
        names = [key.removeprefix(prefix).decode() for key in found[::2]]
        # The others are entries of Celery's own `beat_schedule`.
        are_jobs = self._connection.pipeline(
            [("HMGET", keys.JOBS, *x) for x in chunks(names, _CHUNK)]
        )
        flags = (flag for reply in are_jobs for flag in reply)
        return {
            x: float(at) for x, at, is_job in zip(names, found[1::2], flags, strict=True) if is_job
        }

    def entries(self, names: Sequence[str], field: str) -> dict[str, bytes]:
        """Return a field of the RedBeat entry of each job that has one."""
        prefix = self._connection.call("HGET", keys.META, "beat_prefix") or b""
        found = self._connection.pipeline([("HGET", prefix + x.encode(), field) for x in names])
        return {name: text for name, text in zip(names, found, strict=True) if text}

    def watch(self, jobs: Mapping[str, Watched], removed: Iterable[str], late_after: float) -> None:
        changes = [{"name": name, **watched} for name, watched in jobs.items()]
        changes += [{"name": name, "remove": True} for name in removed]
        for chunk in chunks(changes, _CHUNK):
            self._connection.run(Script("watch", Reply), {"jobs": chunk})
        if late_after != self.late_after():
            self._connection.call("HSET", keys.META, "late_after", late_after)

    def report(self, overdue: Sequence[Overdue]) -> None:
        for chunk in chunks(overdue, _CHUNK):
            self._connection.run(Script("overdue", Reply), {"jobs": chunk})

    def _members(self, key: str, until: float) -> set[str]:
        return {x.decode() for x in self._connection.call("ZRANGE", key, "-inf", until, "BYSCORE")}
