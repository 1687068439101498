"""The one judgement of whether a job is doing what it is for.

A job owes work from a slot, an event or a start by hand, until a run does it or finds none to do.
It is overdue once it has owed work for `late_after`. If its run is busy, and not stuck, it has until
`late_after` past its next slot or, with no schedule, past the first run that it holds up.

Judging only reads the ledger, so every interface gives the same answer, with or without a scheduler.
watchdog.py turns the judgements into alerts.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import get_args

from duly.config.durations import in_words
from duly.config.schedules import Schedule
from duly.jobs.causes import Cause, Causes
from duly.jobs.health_records import HealthRecord, HealthRecords, Incident, Kind, State
from duly.ledger import Ledger, RunRecord
from duly.operations import status
from duly.operations.views import error_of, moment
from duly.secrets import redact

_SLOWER = 1.5  # how many times as long as the last one a busy run may take
_MOST_EXPLAINED = (
    100  # of the jobs whose alerts have gone out; the rest keep the cause that those gave
)
_schedule = lru_cache(maxsize=4096)(Schedule.model_validate_json)


@dataclass
class Trouble:
    """What is wrong with a job."""

    name: str
    state: State
    cause: str
    fix: str
    since: datetime
    run: str | None
    last_done_at: datetime | None

    def __str__(self) -> str:
        return advice(self.cause, self.fix)


@dataclass
class Lateness:
    kind: Kind
    since: float
    cause: Cause


@dataclass
class Health(status.Status):
    """What is running, and which jobs are in trouble."""

    troubles: list[Trouble]
    fault: str | None  # in the files, which keeps an edit out of force


def health(ledger: Ledger) -> Health:
    found, fault = list(troubles(ledger).values()), ledger.jobs.fault() or None
    return Health(**vars(status.status(ledger)), troubles=found, fault=fault)


def troubles(ledger: Ledger, names: Collection[str] | None = None) -> dict[str, Trouble]:
    """Return the jobs that are not well, the worst and then the latest first."""
    judge = Judge(ledger)
    suspects = judge.suspects() | judge.records.with_incidents()
    records = judge.unpaused(suspects if names is None else suspects & set(names))
    told = [name for name, record in records.items() if is_told(record)]
    unexplained = set(told[_MOST_EXPLAINED:])
    late = judge.lateness({k: x for k, x in records.items() if k not in unexplained})
    incidents = {name: _incident(ledger, name, record) for name, record in records.items()}
    failed = [x["run"] for x in incidents.values() if x and "run" in x]
    runs = {run["id"]: run for run in ledger.history.records(failed)}
    found = []
    for name, record in records.items():
        incident, lateness, done = incidents[name], late.get(name), moment(record.get("done"))
        # Each new run of a failing job may keep failing for a while, and that is no change.
        is_same = (
            incident and incident["state"] == "failing" and lateness and lateness.cause.has_error
        )
        # Its silence comes last, since any other trouble would explain that.
        is_more_basic = incident and incident is not record["incidents"].get("output")
        if lateness and not is_same and not (is_more_basic and lateness.kind == "output"):
            cause, since = lateness.cause, datetime.fromtimestamp(lateness.since, UTC)
            found.append(Trouble(name, "overdue", cause.text, cause.fix, since, cause.run, done))
        elif incident:
            run = runs.get(incident.get("run", ""))
            since = datetime.fromtimestamp(incident["since"] / 1000, UTC)
            text, fix = _explain(ledger, name, incident, run)
            found.append(
                Trouble(name, incident["state"], text, fix, since, incident.get("run"), done)
            )
    found.sort(key=lambda x: (get_args(State).index(x.state), -x.since.timestamp(), x.name))
    return {trouble.name: trouble for trouble in found}


def advice(cause: str, fix: str) -> str:
    return f"{cause}{'.' * (not cause.endswith(('.', '?', '!')))} {fix}".strip()


def is_told(record: HealthRecord) -> bool:
    """Whether the owner has been told that the job's work has stopped."""
    incident = record["incidents"].get("work")
    return bool(incident and incident["told"] and incident["state"] != "missed")


class Judge:
    """Finds the jobs that are overdue at one instant."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.records = ledger, HealthRecords(ledger.connection)
        self._now, self._late_after = ledger.history.now(), self.records.late_after()
        self._causes = Causes(ledger, self._now, self._late_after)

    def suspects(self) -> set[str]:
        return self.records.past_due(self._now, self._late_after)

    def unpaused(self, names: Collection[str]) -> dict[str, HealthRecord]:
        records = self.records.of(sorted({*names} - self._ledger.jobs.paused()) if names else [])
        return {name: record for name, record in records.items() if "paused" not in record}

    def lateness(self, records: dict[str, HealthRecord]) -> dict[str, Lateness]:
        names, long_ago = list(records), self._now - self._late_after
        owing = {k: x for k, x in records.items() if "run" in x and x["owed"] / 1000 <= long_ago}
        runs = {
            x["id"]: x for x in self._ledger.history.records([x["run"] for x in owing.values()])
        }
        clocks, slots = self.records.entries(list(owing), "clock"), self._ledger.jobs.cursors(names)
        resumed, found = self._ledger.jobs.resumed(names), dict[str, Lateness]()
        for name, record in records.items():
            run = runs.get(record["run"]) if name in owing else None
            cause = run and self._causes.of_run(run)
            slot, since = slots.get(name, self._now), resumed.get(name, 0)
            if cause and not (cause.busy and self._has_time(record, clocks.get(name))):
                owed = record["owed"] / 1000
                # Where runs go on side by side, the latest is too young to show what is wrong.
                if cause.busy and cause.run == record["run"]:
                    cause = self._causes.of_earliest(name, owed) or cause
                found[name] = Lateness("work", owed, cause)
            elif slot <= long_ago and since <= long_ago:
                since = slot if slot > 0 else self._now
                found[name] = Lateness("work", since, self._causes.of_slot(slot))
            elif "expect" in record:
                since, expect = max(since, record["output"] / 1000), record["expect"] / 1000
                if since + expect <= self._now:
                    text = f"it has put nothing out for {in_words(expect)}"
                    fix = f"Check its source: `duly why {name}` has what its runs found."
                    found[name] = Lateness("output", since + expect, Cause(text, fix))
        return found

    def _has_time(self, record: HealthRecord, clock: bytes | None) -> bool:
        """A job that always outlasts its period is slow by nature, and is told of only once."""
        owed = record["owed"] / 1000
        following: float | None = next(_schedule(clock).slots(owed), None) if clock else None
        if not clock and "held_up" in record:
            following = record["held_up"] / 1000
        usual = owed + _SLOWER * record.get("took", 0) / 1000
        return following is None or self._now < max(following, usual) + self._late_after


def _incident(ledger: Ledger, name: str, record: HealthRecord) -> Incident | None:
    """Return the most basic of a job's incidents that still stands."""
    for kind in get_args(Kind):
        if not (incident := record["incidents"].get(kind)):
            continue
        caught_up = incident["state"] == "missed" and record.get("done", 0) >= incident["since"]
        # Nothing will run it again, so only a person's answer can settle it.
        answered = "repeats" not in record and not any(
            ledger.notices.get(f"{key}:{name}") for key in (kind, "review")
        )
        if not (caught_up or (answered and incident["told"] and "of_provider" not in incident)):
            return incident
    return None


def _explain(
    ledger: Ledger, name: str, incident: Incident, run: RunRecord | None
) -> tuple[str, str]:
    """Return an incident's cause and fix. The text of one that was overdue or off has both."""
    error = run and error_of(ledger, run["id"], run.get("error"))[0]
    text = redact(incident["text"]).removeprefix("it is overdue: ").removeprefix("missed: ")
    match incident["state"]:
        case "failing" if run:
            return error or text, f"See `duly show {run['id']}`."
        case "undelivered" if run:
            return error or text, f"`duly retry {run['id']}` sends it."
        case "missed":
            return text, f"`duly run {name}` runs it now."
    return text, ""
