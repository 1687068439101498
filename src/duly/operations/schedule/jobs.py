"""What runs when, and why it did or did not."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from duly.ledger import Ledger, Record
from duly.operations.deployment import Deployment
from duly.operations.history import runs
from duly.operations.history.views import RunView, summary
from duly.operations.processes import status
from duly.policies.durations import in_words

if TYPE_CHECKING:
    from duly.jobs.job import Job

NOT_LOADED = "the running scheduler has not taken it up; if that lasts, restart beat"
ON_ELSEWHERE = "the running scheduler has that, and fires it"
_OVERDUE = 5  # seconds after which a slot that no scheduler has recorded is worth a word


@dataclass
class JobView:
    name: str
    kind: str  # "job", or "flow" for one that no job of its name runs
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
    paused: bool = False
    needs: list[str] = field(default_factory=list)  # unset settings, which keep it off
    next_run_at: datetime | None = None
    last_run: RunView | None = None
    state: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class SlotView:
    slot: datetime | None  # none for a run that a person started
    state: str  # a run's state, or "missed", or "unrecorded"
    why: str
    run: str | None = None
    slots: int = 1  # how many this one stands for, up to `last_slot`
    last_slot: datetime | None = None


def overview(deployment: Deployment, only: str | Collection[str] | None = None) -> list[JobView]:
    """List the jobs, and after them the flows that are only called."""
    from duly.agents import remarks
    from duly.jobs.job import flow_names

    catalogue, now = deployment.catalogue, time.time()

    def wanted(names: Collection[str]) -> list[str]:
        chosen = names if only is None else [only] if isinstance(only, str) else only
        return sorted(name for name in chosen if name in names)

    views = [_view(catalogue.jobs[name], now) for name in wanted(catalogue.jobs)]
    for view in views:
        policy = catalogue.jobs[view.name].policy
        view.notes += remarks(policy, catalogue.settings, deployment.workspace.root)
    flows = flow_names() - {*catalogue.jobs, *catalogue.faulty_jobs}
    views += [JobView(name, "flow", "On demand", flow=name) for name in wanted(flows)]
    if deployment.has_history:
        note = "its definition cannot be read, so it goes on as it was"
        names = wanted(set(unreadable(deployment)))
        views += [JobView(name, "job", "As it last was", notes=[note]) for name in names]
        _add_history(deployment.ledger, views, catalogue.settings.watchdog.late_after)
    for view in views:
        view.next_run_at = None if view.paused or view.needs else view.next_run_at
    return views


def unreadable(deployment: Deployment) -> list[str]:
    """Return the jobs that still fire although their definitions are faulty now."""
    catalogue = deployment.catalogue
    faulty = {*catalogue.faulty_files, *catalogue.faulty_jobs}
    published = deployment.ledger.jobs.published() if faulty and deployment.has_history else {}
    return sorted(
        name
        for name, parts in published.items()
        if name not in catalogue.jobs and not faulty.isdisjoint(parts)
    )


def _view(job: Job, now: float) -> JobView:
    from duly.delivery.checks import holding

    policy = job.policy
    shown = {
        "cron",
        "every",
        "at",
        "after",
        "tz",
        "flow",
        "command",
        "timeout",
        "description",
        "paused",
    }
    view = JobView(job.name, "job", policy.in_words(), **policy.model_dump(include=shown))
    view.source, view.next_run_at = job.source, next(iter(upcoming(job, now, 1)), None)
    view.needs = job.lacks
    view.notes += filter(None, [holding(policy, job.settings, now)])
    view.notes += [f"needs {', '.join(job.lacks)}"] * bool(job.lacks)
    return view


def _add_history(ledger: Ledger, views: list[JobView], late_after: float) -> None:
    names, now = [view.name for view in views], ledger.history.now()
    latest, paused, cursors = (
        ledger.history.latest(names),
        ledger.jobs.paused(),
        ledger.jobs.cursors(names),
    )
    beating, hold = ledger.history.beat_is_running(), status.hold(ledger)
    for view in views:
        view.paused = view.paused or view.name in paused
        if run := latest.get(view.name):
            view.last_run, view.state = summary(ledger, run, values=False), outcome_of(run)
            if run["state"] == "queued" and now - run.get("slot", now) > late_after:
                view.state = "late"
        if hold and view.next_run_at and not (view.paused or view.needs):
            view.notes.append(hold)
        elif not view.paused and 0 < cursors.get(view.name, now) < now - _OVERDUE:
            view.notes.append(hold or "overdue: no scheduler is running")
        elif view.needs:
            view.notes += [ON_ELSEWHERE] * (beating and view.name in cursors)
        elif beating and view.next_run_at and view.name not in cursors:
            view.notes.append(NOT_LOADED)


def upcoming(job: Job, after: float | datetime, count: int) -> list[datetime]:
    """Return a job's next slots in its own zone, which also holds for an `after` without one."""
    policy = job.policy
    start = policy.instant(after) if isinstance(after, datetime) else after
    return [
        datetime.fromtimestamp(slot, policy.zone) for slot in islice(policy.slots(start), count)
    ]


def why(deployment: Deployment, name: str, limit: int) -> list[SlotView]:
    """Account for a job's latest slots and runs, newest first."""
    job = None if name in unreadable(deployment) else deployment.catalogue.get(name)
    if not deployment.has_history:
        return []
    ledger = deployment.ledger
    views = [explain(ledger, run) for run in islice(ledger.history.runs(name), limit)]
    return (unrecorded(ledger, job) if job else []) + views


def unrecorded(ledger: Ledger, job: Job) -> list[SlotView]:
    """Return, as one, the slots that are due and that no scheduler has seen."""
    cursor, now = ledger.jobs.cursors([job.name]).get(job.name, -1), ledger.history.now()
    if 0 < cursor < now - _OVERDUE:
        due = [int(cursor), *islice(takewhile(now.__ge__, job.policy.slots(cursor)), 100_000)]
        reason = status.hold(ledger) or (
            f"no scheduler is running; the next to start applies catch_up = {job.policy.catch_up!r}"
        )
        return [SlotView(_at(due[0]), "unrecorded", reason, None, len(due), _at(due[-1]))]
    return []


def explain(ledger: Ledger, run: Record) -> SlotView:
    if run.get("listed"):
        view = runs.show(ledger, run["id"], most=0, details=False, values=False)[0]
    else:
        view = summary(ledger, run, values=False)
    parts = [] if run.keys() & {"slot", "after", "hook"} else ["started by hand"]
    if "hook" in run:
        more = f", one of {run['events']:,}" if run["events"] > 1 else ""
        parts.append(f"on event {run['event']} of {run['hook']}{more}")
    if "after" in run:
        parts.append(f"after run {run['after']}")
    if "filled" in run:
        parts.append("started by a backfill, or by `run --slot`")
    elif "started" in run and "slot" in run and "after" not in run:
        lateness = run["started"] / 1000 - run["slot"]
        parts.append(
            f"started {in_words(round(lateness))} late" if lateness >= 5 else "started on time"
        )
    if view.started_at and view.ended_at and view.state != "skipped":
        parts.append(f"took {in_words((view.ended_at - view.started_at).total_seconds())}")
    parts += filter(None, [view.error, (view.reason or "").removeprefix("missed: ")])
    last = _at(run["last_slot"]) if "last_slot" in run else None
    why = "; ".join(parts) or "waiting for a free worker"
    return SlotView(view.slot, outcome_of(run), why, view.id, run.get("slots", 1), last)


def outcome_of(run: Record) -> str:
    return "missed" if "missed" in run else str(run["state"])


def _at(slot: float) -> datetime:
    return datetime.fromtimestamp(slot, UTC)
