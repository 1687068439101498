"""What runs when, and why it did or did not."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import filterfalse, islice, takewhile
from typing import TYPE_CHECKING

from duly.config.durations import in_words
from duly.jobs import health
from duly.jobs.current import job_registry
from duly.jobs.dynamic import SOURCE
from duly.jobs.health_records import HealthRecords
from duly.jobs.stage_names import TRIAL_MODEL
from duly.ledger import Ledger, RunRecord
from duly.operations import runs, status
from duly.operations.deployment import Deployment
from duly.operations.views import RUN_EXTENSIONS, RunView, moment, outcome_of, summary

if TYPE_CHECKING:
    from duly.jobs.job import Job

NOT_LOADED = "the running scheduler has not taken it up; if that lasts, restart beat"
ON_ELSEWHERE = "the running scheduler has that, and fires it"
_MOST_TRIALS = 1000  # that are passed over to find a job's last run
_UNRECORDED = 5  # seconds after which `why` lists a slot that no scheduler has recorded
_OPTIONS = {"cron", "every", "at", "after", "tz", "paused"}  # those that a JobView copies
_OPTIONS |= {"flow", "command", "timeout", "description"}


@dataclass
class JobView:
    name: str
    kind: str  # "job", or "flow" for a flow with no job of the same name
    schedule: str
    cron: str | None = None
    every: float | None = None
    at: datetime | None = None
    after: str | None = None
    tz: str | None = None
    flow: str | None = None
    command: str | None = None
    timeout: float | None = None
    description: str | None = None
    source: str | None = None
    dynamic: bool = False  # made by `schedules.put`, and in no file
    paused: bool = False
    needs: list[str] = field(default_factory=list)  # unset settings, which keep it off
    next_run_at: datetime | None = None
    last_run: RunView | None = None
    state: str | None = None  # of its last run
    last_done_at: datetime | None = None  # when it last did its work, or found none to do
    trouble: health.Trouble | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class SlotView:
    slot: datetime | None  # none for a run that a person started
    state: str  # a run's state, or "missed", or "unrecorded"
    why: str
    run: str | None = None
    slots: int = 1  # how many slots this row covers, from `slot` to `last_slot`
    last_slot: datetime | None = None


def overview(deployment: Deployment, only: str | Collection[str] | None = None) -> list[JobView]:
    """List the jobs, and then the flows that have no job of the same name."""
    from duly.celery.flows import flow_names

    registry, now = job_registry(deployment), time.time()

    def wanted(names: Collection[str]) -> list[str]:
        chosen = names if only is None else [only] if isinstance(only, str) else only
        return sorted(name for name in chosen if name in names)

    views = [_view(registry.jobs[name], now) for name in wanted(registry.jobs)]
    for view in views:
        view.notes += registry.jobs[view.name].remarks()
    flows = flow_names() - {*registry.jobs, *registry.faulty_jobs}
    views += [JobView(name, "flow", "On demand", flow=name) for name in wanted(flows)]
    if deployment.has_history:
        note = "its definition cannot be read, so it goes on as it was"
        names = wanted(set(unreadable(deployment)))
        views += [JobView(name, "job", "As it last was", notes=[note]) for name in names]
        _add_history(deployment.ledger, views)
    for view in views:
        view.next_run_at = None if view.paused or view.needs else view.next_run_at
    return views


def unreadable(deployment: Deployment) -> list[str]:
    """Return the jobs that still fire although their definitions are faulty now."""
    registry = job_registry(deployment)
    faulty = {*registry.faulty_files, *registry.faulty_jobs}
    published = deployment.ledger.jobs.published() if faulty and deployment.has_history else {}
    return sorted(
        name
        for name, parts in published.items()
        if name not in registry.jobs and not faulty.isdisjoint(parts)
    )


def _view(job: Job, now: float) -> JobView:
    policy = job.policy
    view = JobView(job.name, "job", policy.in_words(), **policy.model_dump(include=_OPTIONS))
    view.source, view.next_run_at = job.source, next(iter(upcoming(job, now, 1)), None)
    view.needs, view.dynamic = job.lacks, job.source == SOURCE
    view.notes += filter(None, [job.delay(now)])
    view.notes += [f"needs {', '.join(job.lacks)}"] * bool(job.lacks)
    return view


def _add_history(ledger: Ledger, views: list[JobView]) -> None:
    names = [view.name for view in views]
    latest, paused = ledger.history.latest(names), ledger.jobs.paused()
    troubles, records = health.troubles(ledger, names), HealthRecords(ledger.connection).of(names)
    cursors, beat_runs = ledger.jobs.cursors(names), ledger.history.beat_is_running()
    hold = status.hold(ledger)
    for view in views:
        view.paused, view.trouble = view.paused or view.name in paused, troubles.get(view.name)
        view.last_done_at = moment(records[view.name].get("done"))
        run = latest.get(view.name)
        if run and _is_trial(run):  # how another model did says nothing about the job
            earlier = islice(ledger.history.runs(view.name), _MOST_TRIALS)
            run = next(filterfalse(_is_trial, earlier), None)
        if run:
            view.last_run, view.state = summary(ledger, run, values=False), outcome_of(run)
        if hold and view.next_run_at and not (view.paused or view.needs or view.trouble):
            view.notes.append(hold)
        elif view.needs:
            view.notes += [ON_ELSEWHERE] * (beat_runs and view.name in cursors)
        elif beat_runs and view.next_run_at and view.name not in cursors:
            view.notes.append(NOT_LOADED)


def _is_trial(run: RunRecord) -> bool:
    return TRIAL_MODEL in run.get("tags", {})


def attention_first(views: list[JobView]) -> list[JobView]:
    return sorted(views, key=lambda x: (not x.trouble and NOT_LOADED not in x.notes, bool(x.needs)))


def upcoming(job: Job, after: float | datetime, count: int) -> list[datetime]:
    """Return a job's next slots, in its zone. An `after` without a zone is read in that too."""
    policy = job.policy
    start = policy.instant(after) if isinstance(after, datetime) else after
    return [
        datetime.fromtimestamp(slot, policy.zone) for slot in islice(policy.slots(start), count)
    ]


def why(deployment: Deployment, name: str, limit: int) -> list[SlotView]:
    """Account for a job's latest slots and runs, newest first."""
    job = None if name in unreadable(deployment) else job_registry(deployment).get(name)
    if not deployment.has_history:
        return []
    ledger = deployment.ledger
    views = [explain(ledger, run) for run in islice(ledger.history.runs(name), limit)]
    return (unrecorded(ledger, job) if job else []) + views


def unrecorded(ledger: Ledger, job: Job) -> list[SlotView]:
    """Return one row for all the slots that are due and that no scheduler has seen, if any are."""
    cursor, now = ledger.jobs.cursors([job.name]).get(job.name, -1), ledger.history.now()
    if 0 < cursor < now - _UNRECORDED:
        due = [int(cursor), *islice(takewhile(now.__ge__, job.policy.slots(cursor)), 100_000)]
        reason = status.hold(ledger) or (
            f"no scheduler is running; the next to start applies catch_up = {job.policy.catch_up!r}"
        )
        return [SlotView(_at(due[0]), "unrecorded", reason, None, len(due), _at(due[-1]))]
    return []


def explain(ledger: Ledger, run: RunRecord) -> SlotView:
    """Say what started a run, and how it went."""
    if run.get("enqueued") or run.get("running"):
        view = runs.show(ledger, run["id"], most=0, details=False, values=False)[0]
    else:
        view = summary(ledger, run, values=False)
    parts = [words for x in RUN_EXTENSIONS.items if (words := x.trigger(run))]
    if not parts and not run.keys() & {"slot", "after"}:
        parts.append("started by hand")
    if "after" in run:
        parts.append(f"after run {run['after']}")
    if "filled" in run:
        parts.append("started by a backfill, or by `run --slot`")
    elif "started" in run and "slot" in run and "after" not in run:
        lateness = run["started"] / 1000 - run["slot"]
        parts.append(
            f"started {in_words(round(lateness))} late" if lateness >= 5 else "started on time"
        )
    if view.seconds is not None and view.ended_at and view.state != "skipped":
        parts.append(f"took {in_words(view.seconds)}")
    parts += filter(None, [view.error, (view.reason or "").removeprefix("missed: ")])
    last = _at(run["last_slot"]) if "last_slot" in run else None
    why = "; ".join(parts) or "waiting for a free worker"
    return SlotView(view.slot, outcome_of(run), why, view.id, run.get("slots", 1), last)


def _at(slot: float) -> datetime:
    return datetime.fromtimestamp(slot, UTC)
