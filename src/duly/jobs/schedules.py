"""`schedules`: jobs that an application makes as it runs, such as one for each customer."""

import builtins
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import from_json

from duly import limits
from duly.celery import registry
from duly.celery.app import current_engine
from duly.celery.engine import Engine
from duly.celery.flows import Flow, check_name
from duly.errors import Conflict, DefinitionError, InvalidValue
from duly.graph.contracts import dump
from duly.jobs import dynamic
from duly.jobs.current import file_jobs
from duly.jobs.dynamic import DynamicJobs, Row
from duly.jobs.job import Job
from duly.ledger import Ledger
from duly.schedule.slots import ONE_SHOT_LATE
from duly.worker.context import refuse_in_function


@dataclass(frozen=True)
class DynamicJob:
    name: str
    options: dict[str, Any]  # as they were put, in JSON's types
    paused: bool  # by its options, or by `duly pause`


class Schedules:
    """Make, list and remove jobs from code."""

    def put(self, name: str, /, **options: object) -> None:
        """Make a job, or replace the one of that name. The options are the keys of a job in a file.

        A scheduler takes it up within a second. If none is running, its slots still count from now.
        A job with `at` stays after it has fired, until it is removed. The name cannot be that of a
        file's job, a flow or a step. If a deploy takes the name or breaks the job, an alert says so.
        """
        engine, row = _engine(), _row(check_name(name), options)
        files, connection = file_jobs(engine), engine.ledger.connection
        if source := files.files.sources.get(name):
            raise _clash(name, source)
        if name in registry.tasks:
            raise Conflict(f"A flow or a step is named {name!r}. Give the job another name.")
        jobs = dynamic.family(connection, name, row) if row.after else DynamicJobs({name: row})
        _check_time(engine.ledger, files.check_dynamic(name, jobs), row)
        reply = dynamic.store(connection, name, row)
        if reply["outcome"] == "in a file":
            raise _clash(name, reply["other"])
        if reply["outcome"] == "too many":
            limits.JOBS.check(limits.JOBS.value + 1, f"With {name!r}, the ledger")
        if reply["outcome"] == "follows nothing":
            raise DefinitionError(f"Job {name!r}: after = {row.after!r} has just been removed.")

    def remove(self, name: str, /) -> bool:
        """Remove a job, and return whether there was one. Its open runs and its history stay."""
        engine = _engine()
        reply = dynamic.store(engine.ledger.connection, check_name(name), None)
        if reply["outcome"] == "followed":
            raise Conflict(
                f"Job {reply['other']!r} runs after {name!r}. Change or remove it first."
            )
        if reply["outcome"] == "unchanged" and (
            source := file_jobs(engine).files.sources.get(name)
        ):
            raise Conflict(f"Job {name!r} is defined in {source}. Remove it there.")
        return reply["outcome"] == "changed"

    def get(self, name: str, /) -> DynamicJob | None:
        ledger = _engine().ledger
        return next(iter(_views(ledger, dynamic.rows_of(ledger.connection, [name]))), None)

    def list(self, prefix: str = "") -> builtins.list[DynamicJob]:
        """Return the jobs that `put` has made, by name. `duly list` has those of the files too."""
        ledger = _engine().ledger
        return _views(ledger, dynamic.starting_with(ledger.connection, prefix))


schedules = Schedules()


def _engine() -> Engine:
    refuse_in_function("schedules")
    return current_engine()


def _row(name: str, options: dict[str, object]) -> Row:
    plain: dict[str, Any] = {
        key: x.total_seconds() if isinstance(x, timedelta) else x
        for key, x in sorted(options.items())
        if x is not None
    }
    if "tz" in plain:
        plain["tz"] = getattr(plain["tz"], "key", plain["tz"])  # of a ZoneInfo
    if isinstance(plain.get("flow"), Flow):
        plain["flow"] = plain["flow"].name
    text = dump(plain, f"Job {name!r}")
    limits.JOB_BYTES.check(len(text), f"Job {name!r}")
    after = from_json(text).get("after")
    return Row(text.decode(), after if isinstance(after, str) else None)


def _check_time(ledger: Ledger, job: Job, row: Row) -> None:
    """Refuse a job whose only slot would be missed, unless it is being put again as it was."""
    at: datetime | None = job.policy.at
    if (
        at
        and job.policy.instant(at) + (job.policy.max_late or ONE_SHOT_LATE) < ledger.history.now()
    ):
        stored = dynamic.rows_of(ledger.connection, [job.name]).get(job.name)
        if not stored or stored.options != row.options:
            raise InvalidValue(f"Job {job.name!r}: at = {at} is past, so it would never fire.")


def _clash(name: str, source: str) -> Conflict:
    return Conflict(f"{source} already has a job {name!r}. Choose another name.")


def _views(ledger: Ledger, rows: dict[str, Row]) -> list[DynamicJob]:
    paused = ledger.jobs.paused() if rows else set()
    tables = ((name, from_json(rows[name].options)) for name in sorted(rows))
    return [DynamicJob(name, x, bool(x.get("paused")) or name in paused) for name, x in tables]
