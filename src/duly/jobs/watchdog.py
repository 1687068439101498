"""Alerts the owner to the jobs that health.py finds overdue, and pings an outside monitor."""

import logging
import threading
import time
import urllib.request
from collections.abc import Collection
from contextlib import suppress
from typing import cast

from pydantic_core import from_json

from duly.celery.engine import Engine
from duly.errors import UsageError
from duly.jobs.health import Judge, advice, is_told
from duly.jobs.health_records import HealthRecord, HealthRecords, Overdue, Watched
from duly.jobs.job import Job
from duly.jobs.needs import off_error
from duly.jobs.records import JobAlerts
from duly.jobs.registry import JobRegistry
from duly.jobs.settings import JobSettings, WatchdogOptions
from duly.ledger import Ledger
from duly.operations import status
from duly.operations.formatting import one_line
from duly.schedule.entries import Entries
from duly.schedule.services import SchedulerService
from duly.secrets import storable

logger = logging.getLogger("duly")

_START_SECONDS = 30  # for the other processes to come up, unless `late_after` is less
_CHECK_SECONDS = 5
_BATCH, _TURN_SECONDS = 100, 0.05  # so that thousands of overdue jobs delay no slot


class Watchdog(SchedulerService):
    def __init__(self, engine: Engine, entries: Entries) -> None:
        super().__init__(engine, entries)
        self._ledger, self._suspects = engine.ledger, list[str]()
        self._checked_at = self._pinged_at = self._started_at = 0.0

    def start(self) -> None:
        self._started_at = self._ledger.history.now()

    def tick(self, now: float) -> None:
        options = WatchdogOptions()
        with suppress(UsageError):  # the publisher reports it
            options = self.engine.config.settings.of(JobSettings).watchdog
        # abs(), so that a clock which has been set back does not stop the checks.
        is_due = abs(now - self._checked_at) >= min(_CHECK_SECONDS, options.late_after / 5)
        is_up = abs(now - self._started_at) >= min(_START_SECONDS, options.late_after)
        if is_due and is_up and not self._suspects:
            self._checked_at, self._suspects = now, sorted(Judge(self._ledger).suspects())
        until = time.monotonic() + _TURN_SECONDS
        while self._suspects and time.monotonic() < until:
            batch, self._suspects = self._suspects[:_BATCH], self._suspects[_BATCH:]
            report_overdue(self._ledger, batch)
        if options.ping and abs(now - self._pinged_at) >= options.every:
            self._pinged_at = now
            # The monitor alerts when the pings stop, so they also stop when nothing can run.
            if self._can_run():
                threading.Thread(target=_ping, args=(options.ping,), daemon=True).start()

    def _can_run(self) -> bool:
        if status.hold(self._ledger) or not status.workers(self._ledger):
            return False
        judge = Judge(self._ledger)
        records = judge.unpaused(judge.suspects()).values()
        runs = self._ledger.history.records(
            [x["run"] for x in records if is_told(x) and "run" in x]
        )
        return all(run["state"] != "queued" for run in runs)


def report_all(ledger: Ledger, absent_for: float) -> bool:
    """Stand in for a scheduler, unless one may yet be starting. Return whether it did."""
    if absent_for < min(_START_SECONDS, HealthRecords(ledger.connection).late_after()):
        return False
    report_overdue(ledger, sorted(Judge(ledger).suspects()))
    return True


def report_overdue(ledger: Ledger, names: list[str]) -> None:
    """Alert the owner to each of these jobs that is overdue, unless that has been done."""
    # After a restore, schedules and alerts wait for approval, and the inbox already says so.
    if status.hold(ledger):
        return
    judge = Judge(ledger)
    records = {name: x for name, x in judge.unpaused(names).items() if not is_told(x)}
    late = judge.lateness(records)
    late = {
        k: x for k, x in late.items() if x.kind == "work" or "output" not in records[k]["incidents"]
    }
    specs, found = _specs(ledger, {name: records[name] for name in late}), list[Overdue]()
    for name, lateness in late.items():
        cause, record = lateness.cause, records[name]
        why = one_line(cause.text.removeprefix("it is "), 400)
        text = storable(f"it is overdue: {advice(why, cause.fix)}", 900)
        overdue = Overdue(name=name, kind=lateness.kind, text=text, job=specs[name])
        overdue |= {"done": record.get("done", 0), "busy": cause.busy, "has_error": cause.has_error}
        if cause.run:
            overdue["run"] = cause.run
        if lateness.kind == "output":
            overdue["output"] = record["output"]
        found.append(overdue)
    judge.records.report(found)


def _specs(ledger: Ledger, records: dict[str, HealthRecord]) -> dict[str, JobAlerts]:
    """Return what says whether each job is urgent or muted: its entry, or else its run."""
    specs = {name: record.get("job", {}) for name, record in records.items()}
    for run in ledger.history.records([x["run"] for x in records.values() if "run" in x]):
        specs[run["name"]] = cast(JobAlerts, run.get("job", {}))
    for name, text in HealthRecords(ledger.connection).entries(list(records), "definition").items():
        with suppress(ValueError, LookupError, TypeError):  # a damaged entry is reported too
            specs[name] = from_json(text)["options"]["duly"]["run"]["job"]
    return {name: specs[name] for name in records}


def watch(registry: JobRegistry, only: Collection[str] | None = None) -> None:
    """Tell the ledger what to expect of each job. One that could not be read stays as it was."""
    records = HealthRecords(registry.engine.ledger.connection)
    stored, changed = records.all(only), dict[str, Watched]()
    for name in registry.jobs if only is None else registry.jobs.keys() & only:
        before = {k: x for k, x in stored.get(name, {}).items() if k in Watched.__annotations__}
        if (watched := _watched(registry.jobs[name])) != before or name not in stored:
            changed[name] = watched
    gone = stored.keys() - registry.jobs.keys() - registry.faulty_jobs.keys()
    late_after = registry.settings.watchdog.late_after
    records.watch(changed, () if registry.faulty_files and only is None else gone, late_after)


def _watched(job: Job) -> Watched:
    policy, watched = job.policy, Watched()
    if policy.is_unattended and not policy.at:
        watched["repeats"] = True
    if policy.paused:
        watched["paused"] = True
    if job.lacks:
        watched["lacks"] = str(off_error(job.name, job.lacks))
    elif policy.expect and not policy.paused:
        watched["expect"] = round(policy.expect * 1000)
    if job.lacks or policy.expect:
        plan = job.plan()
        watched["job"] = JobAlerts(urgent=plan.urgent, muted=plan.muted)
    return watched


def _ping(url: str) -> None:
    try:
        urllib.request.urlopen(url, timeout=10).close()
    except Exception as error:  # its text may hold the URL, which is a secret
        logger.warning(
            "The watchdog's ping failed: %s.", getattr(error, "code", type(error).__name__)
        )
