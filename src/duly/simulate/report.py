"""A simulation's results, read from the history in its ledger."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from zoneinfo import ZoneInfo

from duly.jobs import stagger
from duly.jobs.registry import JobRegistry
from duly.ledger import Ledger, RunRecord
from duly.ledger.spend import Total
from duly.operations import inbox
from duly.operations.views import summary
from duly.simulate.executor import HeldMessage, TrippedBudget
from duly.simulate.profiles import Profiles
from duly.simulate.simulator import Simulator


@dataclass
class SimulatedRun:
    name: str
    slot: datetime
    slots: int  # more than one if it covers missed slots
    state: str  # a run's state, or "missed"
    why: str | None
    started_at: datetime | None
    ended_at: datetime | None
    cost_usd: float | None


@dataclass
class SimulatedJob:
    name: str
    slots: int = 0
    states: dict[str, int] = field(default_factory=dict)
    cost_usd: float | None = 0  # None if it uses a model that has no price
    past_runs: int = 0  # how many real runs were replayed; with none, it is estimated


@dataclass
class Collision:
    jobs: list[str]  # whose slots share five minutes
    times: int
    first_at: datetime


@dataclass
class Overlap:
    name: str
    slot: datetime
    what: str


@dataclass
class Simulation:
    starts_at: datetime
    ends_at: datetime
    tz: str
    outage: tuple[datetime, datetime] | None
    jobs: list[SimulatedJob]
    timeline: list[SimulatedRun]
    collisions: list[Collision]
    overlaps: list[Overlap]
    held: list[HeldMessage]
    cost_usd: float | None
    known_usd: float
    month_usd: float  # `known_usd`, scaled to thirty days
    budgets: list[TrippedBudget]
    inbox: list[str]  # what waits for a person at the end
    peak_steps: int  # that ran at once
    notes: list[str]


def build_report(
    profiles: Profiles,
    simulator: Simulator,
    span: tuple[float, float],
    outage: tuple[float, float] | None,
    notes: list[str],
) -> Simulation:
    registry = profiles.registry
    ledger, zone = registry.engine.ledger, ZoneInfo(registry.settings.tz)
    runs = [run for run in ledger.history.runs() if "slot" in run and "parent" not in run]
    runs = sorted(
        (x for x in runs if x["name"] in registry.jobs), key=lambda x: (x["slot"], x["name"])
    )
    timeline = [_run(ledger, run, zone) for run in runs]
    spent = sum((Total.of(run.get("spend", {})) for run in runs), Total())
    return Simulation(
        starts_at=_at(span[0], zone),
        ends_at=_at(span[1], zone),
        tz=zone.key,
        outage=outage and (_at(outage[0], zone), _at(outage[1], zone)),
        jobs=_jobs(timeline, profiles),
        timeline=timeline,
        collisions=_collisions(registry, timeline, span[0]),
        overlaps=_overlaps(runs, timeline),
        held=list(simulator.executor.held.values()),
        cost_usd=spent.cost,
        known_usd=round(spent.usd, 9),
        month_usd=round(spent.usd * 30 * 86_400 / (span[1] - span[0]), 9),
        budgets=list(simulator.executor.tripped.values()),
        inbox=[f"{item.name}: {item.question}" for item in inbox.items(ledger)],
        peak_steps=simulator.peak,
        notes=notes,
    )


def _at(seconds: float, zone: ZoneInfo) -> datetime:
    return datetime.fromtimestamp(seconds, zone)


def _run(ledger: Ledger, run: RunRecord, zone: ZoneInfo) -> SimulatedRun:
    view = summary(ledger, run, values=False)
    return SimulatedRun(
        view.name,
        _at(run["slot"], zone),
        run.get("slots", 1),
        "missed" if "missed" in run else view.state,
        view.error or view.reason,
        view.started_at and view.started_at.astimezone(zone),
        view.ended_at and view.ended_at.astimezone(zone),
        view.cost_usd,
    )


def _jobs(timeline: list[SimulatedRun], profiles: Profiles) -> list[SimulatedJob]:
    jobs = {
        x.name: SimulatedJob(x.name, past_runs=profiles.past_runs.get(x.name, 0)) for x in timeline
    }
    for run in timeline:
        job = jobs[run.name]
        job.slots += run.slots
        job.states[run.state] = job.states.get(run.state, 0) + run.slots
        unknown = job.cost_usd is None or run.cost_usd is None
        job.cost_usd = None if unknown else round((job.cost_usd or 0) + (run.cost_usd or 0), 9)
    return sorted(jobs.values(), key=lambda job: job.name)


def _collisions(registry: JobRegistry, timeline: list[SimulatedRun], now: float) -> list[Collision]:
    """As in staggering, jobs that run more often than hourly are left out."""
    counted = {name for name, job in registry.jobs.items() if stagger.windows(job.policy, now)}
    windows: dict[float, list[SimulatedRun]] = defaultdict(list)
    for run in timeline:
        if run.name in counted and run.started_at:
            windows[run.slot.timestamp() // stagger.WINDOW].append(run)
    found: dict[str, Collision] = {}
    for runs in (runs for runs in windows.values() if len(runs) > 1):
        names = sorted(run.name for run in runs)
        found.setdefault(str(names), Collision(names, 0, runs[0].slot)).times += 1
    return list(found.values())


def _overlaps(runs: list[RunRecord], timeline: list[SimulatedRun]) -> list[Overlap]:
    found, busy_until = [], dict[str, float]()
    for record, run in zip(runs, timeline, strict=True):
        started = record.get("started")
        if (run.why or "").startswith("overlap: "):
            what = "was skipped, as the last run had not ended"
            what = "was replaced by the next run" if run.state == "cancelled" else what
        elif "semaphores" in record and (started or record.get("ended", 1e18)) > record["created"]:
            what = "waited for another run to end"
        elif started and started < busy_until.get(run.name, 0):
            what = "started before the last run had ended"
        else:
            what = ""
        found += [Overlap(run.name, run.slot, what)] * bool(what)
        if started and run.state != "waiting":
            busy_until[run.name] = max(
                busy_until.get(run.name, 0), record.get("worked") or record.get("ended", 1e18)
            )
    return found
