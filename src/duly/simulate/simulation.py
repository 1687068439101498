"""`duly simulate`: the real scheduler, scripts and policies on a fast clock, with the work left out."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from itertools import islice, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic_core import from_json, to_json

from duly import limits
from duly.budgets.accounts import periods_of
from duly.celery.engine import Engine
from duly.config.schedules import Schedule
from duly.config.settings import Settings
from duly.config.workspace import Workspace
from duly.errors import Unavailable, UsageError
from duly.jobs import dynamic
from duly.jobs.registry import JobRegistry
from duly.ledger import Connection, Ledger, keys, scans
from duly.operations.deployment import Deployment
from duly.server.private import PrivateServer
from duly.simulate.profiles import Profiles
from duly.simulate.report import Simulation, build_report
from duly.simulate.simulator import Simulator

_DAY = 86_400


@dataclass(frozen=True)
class Scenario:
    days: int = 7
    start: datetime | None = None  # by default now; without an offset, in the workspace's zone
    outage: float = 0  # seconds for which the scheduler and the workers are down
    outage_at: datetime | None = None  # by default halfway
    failure_rate: float = 0  # the random_state that an attempt of a step fails
    everything: bool = False  # include the jobs that are off
    history: bool = True
    seed: int = 0


def simulate(deployment: Deployment, scenario: Scenario) -> Simulation:
    real = deployment.engine
    settings = real.config.settings if real.workspace else Settings.parse({})
    zone, instant = ZoneInfo(settings.tz), Schedule(tz=settings.tz).instant
    start = instant(scenario.start) if scenario.start else float(int(time.time()))
    end = start + scenario.days * _DAY
    down = instant(scenario.outage_at) if scenario.outage_at else (start + end) / 2
    if scenario.outage_at and not (scenario.outage and start <= down < end):
        raise UsageError("--outage-at needs an --outage, and a time within the simulated days.")
    outage = (down, min(end, down + scenario.outage)) if scenario.outage else None

    with _temporary_engine(real, scenario.seed) as engine:
        notes, past = [], real.ledger if scenario.history and deployment.has_history else None
        try:
            if deployment.has_history:
                dynamic.copy(real.ledger.connection, engine.ledger.connection)
            if past:
                today = datetime.fromtimestamp(start, zone).date()
                _copy_state(past.connection, engine.ledger.connection, today)
        except Unavailable as error:
            notes, past = [f"History was not read. {error}"], None
        simulator = Simulator(engine, start, scenario.failure_rate)
        copied = dynamic.DynamicJobs().refreshed(engine.ledger.connection)
        registry = JobRegistry.read(engine).with_dynamic(copied)
        notes += [*registry.problems, *_switch_on(registry, scenario.everything)]
        _check_size(registry, start, end)
        profiles = Profiles(registry, past)
        simulator.run(profiles, end, outage)
        return build_report(profiles, simulator, (start, end), outage, notes)


@contextmanager
def _temporary_engine(real: Engine, seed: int) -> Iterator[Engine]:
    """Swap the process's engine for one on a temporary server, and seed `random`."""
    random_state = random.getstate()  # retries draw their jitter from the shared generator
    with tempfile.TemporaryDirectory(prefix="duly-") as folder:
        server = PrivateServer(Workspace(Path(folder)))
        try:
            server.ensure()
            ledger = Ledger(Connection(server.url))
            ledger.connection.call("CONFIG", "SET", "appendonly", "no")
            Engine.current = engine = Engine(real.app, lambda: ledger, real.workspace)
            engine.broken = real.broken
            random.seed(seed)
            yield engine
        finally:
            Engine.current = real
            random.setstate(random_state)
            server.leave()


def _copy_state(source: Connection, target: Connection, today: date) -> None:
    """Copy pauses, staggering, and what counts against the budgets. `source` is only read."""
    target.pipeline([("SADD", keys.PAUSED, name) for name in source.call("SMEMBERS", keys.PAUSED)])
    for key in (keys.STAGGER, *(keys.SPEND + period for period in periods_of(today).values())):
        for page in filter(None, scans.pages(source, key)):
            kept = ((k, v if key == keys.STAGGER else _settled(v)) for k, v in page.items())
            target.call("HSET", key, *(x for pair in kept for x in pair))


def _settled(account: bytes) -> bytes:
    """Leave out open reservations and the flags of alerts sent, which no simulated run would clear."""
    amounts = from_json(account).items()
    return to_json({name: x for name, x in amounts if not name.startswith(("held_", "told_"))})


def _switch_on(registry: JobRegistry, everything: bool) -> list[str]:
    """Switch on the jobs that lack settings, if asked or if no other has a schedule. Return notes."""
    jobs = registry.jobs.values()
    if not (off := [job for job in jobs if job.lacks]):
        return []
    count = f"{len(off):,} off for want of settings"
    if not everything and any(job.policy.is_scheduled and not job.lacks for job in jobs):
        return [f"Jobs left out: {count}. --all takes them in."]
    for job in off:
        job.lacks = []
        if leader := registry.jobs.get(job.policy.after or ""):
            leader.followers.append(job)
    return [f"Jobs simulated as if they were set up: {count}."]


def _check_size(registry: JobRegistry, start: float, end: float) -> None:
    on = (job.policy for job in registry.jobs.values() if not job.lacks)
    slots = (slot for policy in on for slot in takewhile(end.__gt__, policy.slots(start)))
    count = sum(1 for _ in islice(slots, limits.SIMULATED_SLOTS.value + 1))
    limits.SIMULATED_SLOTS.check(count, "Counting no further, this simulation")
