"""Changing what runs when: adding, removing, pausing and backfilling jobs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, groupby, islice, takewhile
from typing import Any

from pydantic_core import from_json, to_json

from duly.config.durations import in_words, seconds
from duly.errors import Conflict, DefinitionError, DulyError, Unavailable, UsageError, blaming
from duly.jobs import dynamic, editing, identity, stagger
from duly.jobs.current import job_registry
from duly.jobs.job import Job
from duly.jobs.needs import off_error
from duly.jobs.overview import unreadable, upcoming
from duly.jobs.pausing import skip_queued_slots
from duly.jobs.registry import JobRegistry
from duly.jobs.schedules import schedules
from duly.jobs.starting import Start, start_all
from duly.ledger import Ledger, NewRun
from duly.operations import audit
from duly.operations.deployment import Deployment
from duly.schedule.slots import run_id

_BACKFILL_SLOTS = 10_000
_CRON_EARLY = 0.5  # seconds by which a host's own cron may be ahead of the ledger's clock


@dataclass
class Added:
    name: str
    file: str
    schedule: str  # as it was written
    next_run_at: datetime | None
    shares_with: list[str]  # jobs in the same five minutes
    free: str | None  # the next schedule that shares with none
    needs: list[str]  # unset settings, which keep it off
    held: str | None = None  # when quiet hours will hold its messages


@dataclass
class Removed:
    name: str
    file: str


def read_schedule(text: str) -> dict[str, str]:
    """Tell a cron expression from an interval ("15m", "every 15m") and from a date."""
    bare = text.strip().removeprefix("every ").removeprefix("at ").strip()
    for key, read in (("every", seconds), ("at", datetime.fromisoformat)):
        try:
            read(bare)
        except ValueError:
            continue
        return {key: bare}
    return {"cron": f"@{bare}" if bare.isalpha() else text.strip()}


def add(
    deployment: Deployment, name: str, table: dict[str, object], file: str, *, move: bool
) -> Added:
    """Write a new job. With `move`, delay it if another job is due in the same five minutes."""
    registry, now = job_registry(deployment).as_written(), time.time()
    path = deployment.workspace.root / "beat" / file
    if path.suffix != ".toml" or path.name != file:
        raise UsageError(f"{file!r} is not the name of a file in beat/, such as jobs.toml.")
    source = f"beat/{file}"
    job = check_new(registry, name, table, source)
    automatic = registry.settings.stagger and not job.policy.exact
    others = [] if automatic else list(registry.jobs.values())
    sharing, free = [other.name for other in stagger.colliding_jobs(job.policy, others, now)], None
    if sharing:
        taken = {window for other in others for window in stagger.windows(other.policy, now)}
        delay = stagger.first_free_offset(job.policy, taken, now)
        free = _delayed(table, delay) if delay else None
    if move and free:
        table, sharing, free = free, [], None
    editing.add_jobs(path, {name: table})
    audit.record_edit(deployment, "job.add", name, source)
    if deployment.has_history:  # a removed job of this name may have been paused
        deployment.ledger.jobs.set_paused([name], False)
        deployment.ledger.renames.release([name])
    staggered = automatic and job_registry(deployment).jobs.get(name)
    job = staggered or registry.parse(name, table, source)
    next_run_at = next(iter(upcoming(job, now, 1)), None)
    instead, held = _trigger_text(free) if free else None, job.delay(now)
    needs = job.lacks
    return Added(name, source, _trigger_text(table), next_run_at, sharing, instead, needs, held)


def check_new(registry: JobRegistry, name: str, table: dict[str, object], source: str) -> Job:
    """Return a job that is to be added, or raise what is wrong with it."""
    if other := registry.files.sources.get(name):
        raise Conflict(
            f"{other} already has a job {name!r}. Edit it there, or remove it first.", field="name"
        )
    try:
        job = registry.parse(name, table, source)
    except DefinitionError as error:
        raise DefinitionError(f"Job {name!r}: {error}", option=error.field) from None
    if job.policy.after:
        with blaming("after"):
            registry.get(job.policy.after)
    if job.policy.at and not upcoming(job, time.time(), 1):
        message = f"{table['at']} is in the past, so the job would never fire."
        raise DefinitionError(message, option="at")
    return job


def _delayed(table: dict[str, Any], delay: int) -> dict[str, object]:
    """Return a job's table `delay` seconds later: by its cron line if that is simple, else `offset`."""
    fields = table.get("cron", "").split()
    if len(fields) == 5 and fields[0].isdecimal():
        hours, minute = divmod(int(fields[0]) + delay // 60, 60)
        if not hours or (fields[1].isdecimal() and int(fields[1]) + hours < 24):
            hour = str(int(fields[1]) + hours) if hours else fields[1]
            return table | {"cron": " ".join([str(minute), hour, *fields[2:]])}
    return table | {"offset": in_words(delay)}


def _trigger_text(table: dict[str, object]) -> str:
    """Return what starts a job, as its table has it."""
    named = [f"{key} {table[key]}" for key in ("every", "after", "on") if key in table]
    text = str(table.get("cron") or table.get("at") or "".join(named))
    return text + (f" plus {table['offset']}" if "offset" in table else "")


def remove(deployment: Deployment, name: str) -> str:
    """Take a job out of its file or the ledger, and return which. Its history stays."""
    registry = job_registry(deployment).as_written()
    source = check_removable(registry, name)
    if name in registry.dynamic.rows:
        schedules.remove(name)
        audit.record(deployment.ledger, "job.remove", name, detail=source)
        return source
    editing.remove_job(deployment.workspace.root / source, name)
    audit.record_edit(deployment, "job.remove", name, source)
    if deployment.has_history:
        with suppress(Unavailable):  # the files can be edited without the ledger
            identity.forget(deployment.ledger, name)
    return source


def check_removable(registry: JobRegistry, name: str) -> str:
    """Return where a job is defined, or raise why it cannot be removed."""
    source = registry.source_of(name)
    if not source.endswith(".toml") and name not in registry.dynamic.rows:
        raise UsageError(f"Job {name!r} is declared in {source}. Take its schedule out there.")
    job = registry.jobs.get(name)
    if job and job.followers:
        raise UsageError(
            f"Job {job.followers[0].name!r} runs after {name!r}. Change or remove it first."
        )
    return source


def pause(deployment: Deployment, names: Sequence[str]) -> None:
    """Skip the jobs' slots from now on. A faulty job can be paused too, as it may still be firing."""
    registry = job_registry(deployment)
    for name in set(names) - set(unreadable(deployment)):
        registry.source_of(name)
    deployment.ledger.jobs.set_paused(names, True)
    skip_queued_slots(deployment.ledger, set(names))
    audit.store(deployment.ledger, "job.pause", [audit.describe("job.pause", x) for x in names])
    identity.remember(deployment.ledger, registry.files, names)


def resume(deployment: Deployment, jobs: Sequence[Job]) -> None:
    """Let the jobs fire from their next slots. Those that passed meanwhile stay skipped."""
    in_files = sorted((job for job in jobs if job.policy.paused), key=lambda job: job.source)
    for job in in_files:  # a paused job is loaded even if it is not ready to run
        if fault := job.fault():
            raise UsageError(f"Nothing was resumed. {job.source}: job {job.name!r}: {fault}")
    if deployment.has_history:
        ledger, now = deployment.ledger, deployment.ledger.history.now()
        paused = ledger.jobs.paused() | {job.name for job in in_files}
        ledger.jobs.note_resumed([job.name for job in jobs if job.name in paused], now)
        ledger.jobs.set_paused([job.name for job in jobs], False)
    for source, together in groupby(in_files, key=lambda job: job.source):
        names, connection = [job.name for job in together], deployment.ledger.connection
        if source != dynamic.SOURCE:
            editing.unset(deployment.workspace.root / source, names, "paused")
            continue
        for name, row in dynamic.rows_of(connection, names).items():
            options = {k: x for k, x in from_json(row.options).items() if k != "paused"}
            dynamic.store(connection, name, row._replace(options=to_json(options).decode()))
    for job in jobs:
        audit.record_edit(deployment, "job.resume", job.name)


def start(deployment: Deployment, name: str, given: object = None, key: str | None = None) -> str:
    """Start a job, or else a flow, and return the run's id."""
    [run] = start_all(deployment, [Start(name, given, key)])
    if isinstance(run, Exception):
        raise run
    return run


def run_slot(deployment: Deployment, name: str, when: str) -> str:
    """Run the slot at an ISO time, or the "latest", unless it has run. Return the run's id."""
    job, ledger = job_registry(deployment).get(name), deployment.engine.ledger
    now = ledger.history.now() + _CRON_EARLY
    try:
        wanted = now if when == "latest" else job.policy.instant(datetime.fromisoformat(when))
    except ValueError:
        raise UsageError(f'{when!r} is not "latest", or a time such as 2027-03-01T09:00.') from None
    slot = job.policy.last_slot(wanted)
    if slot is None or (when != "latest" and slot != wanted):
        raise UsageError(f"Job {name!r} has no slot at {when}. `duly next {name}` lists its slots.")
    _start_slot(ledger, job, job.prepare_run(deployment.engine), slot)
    return _slot_id(ledger, name, slot)


def backfill(deployment: Deployment, name: str, start: datetime, end: datetime | None) -> list[str]:
    """Run, in turn, each slot from `start` to `end` that has not run. Return the runs' ids."""
    job, ledger = job_registry(deployment).get(name), deployment.engine.ledger
    policy, now = job.policy, ledger.history.now()
    if not policy.is_scheduled:
        raise UsageError(f"Job {name!r} has no schedule, and so no slots. `duly run` starts it.")
    first, last = policy.instant(start), policy.instant(end) if end else now
    if first > min(last, now):
        raise UsageError(f"The range starts at {start}, which is after its end or in the future.")
    slots = list(
        islice(takewhile(min(last, now).__ge__, policy.slots(first - 0.5)), _BACKFILL_SLOTS + 1)
    )
    if len(slots) > _BACKFILL_SLOTS:
        raise DulyError(
            f"That range has more than {_BACKFILL_SLOTS:,} slots. Backfill it in parts."
        )
    new_run = job.prepare_run(deployment.engine)
    new_run.semaphores = [semaphore | {"overlap": "queue"} for semaphore in new_run.semaphores]
    return [_slot_id(ledger, name, x) for x in slots if _start_slot(ledger, job, new_run, x)]


def _slot_id(ledger: Ledger, name: str, slot: int) -> str:
    """A slot that was recorded before a rename keeps the id that it had."""
    earlier = [run_id(former, slot) for former in ledger.renames.former_names(name)]
    found = (run["id"] for run in ledger.history.records(earlier) if run["name"] == name)
    return next(found, run_id(name, slot))


def _start_slot(ledger: Ledger, job: Job, new_run: NewRun, slot: int) -> bool:
    """Start a past slot's run, unless it has one. If one record covers several slots, split that."""
    if job.lacks:
        raise off_error(job.name, job.lacks)
    new_run.slot, cut = slot, None
    if covering := ledger.history.range_over(job.name, slot):
        first, following = covering["slot"], next(job.policy.slots(slot), slot)
        before = sum(1 for _ in takewhile(slot.__gt__, chain([first], job.policy.slots(first))))
        cut = {
            "id": covering["id"],
            "before": before,
            "previous": job.policy.last_slot(slot - 1) or first,
        }
        cut |= {"next": following, "next_id": run_id(job.name, following)}
    if started := ledger.runs.fill(new_run, run := _slot_id(ledger, job.name, slot), cut):
        audit.record(ledger, "run.start", job.name, run)
    return started
