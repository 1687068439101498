"""`duly simulate`: the real scheduler, scripts and policies on a fast clock, with the work left out."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import islice, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

from duly import limits
from duly.celery import registry
from duly.celery.engine import Engine
from duly.errors import Unavailable, UsageError
from duly.jobs.catalogue import Catalogue
from duly.ledger import Ledger, Link, seeding
from duly.operations.deployment import Deployment
from duly.operations.simulation.findings import Simulation, describe
from duly.operations.simulation.parts import Parts
from duly.operations.simulation.simulator import Simulator
from duly.policies.schedules import Schedule
from duly.policies.settings import Settings, read_settings
from duly.server import PrivateServer
from duly.workspace import Workspace

_DAY = 86_400


@dataclass(frozen=True)
class Scenario:
    days: int = 7
    start: datetime | None = None  # by default now; without an offset, in the workspace's zone
    outage: float = 0  # seconds for which the scheduler and the workers are down
    outage_at: datetime | None = None  # by default halfway
    failure_rate: float = 0  # of each attempt of each step of the work
    everything: bool = False  # the jobs that are off too
    history: bool = True
    seed: int = 0


def simulate(deployment: Deployment, scenario: Scenario) -> Simulation:
    real = deployment.engine
    settings = read_settings(real.workspace) if real.workspace else Settings()
    zone, instant = ZoneInfo(settings.tz), Schedule(tz=settings.tz).instant
    start = instant(scenario.start) if scenario.start else float(int(time.time()))
    end = start + scenario.days * _DAY
    down = instant(scenario.outage_at) if scenario.outage_at else (start + end) / 2
    if scenario.outage_at and not (scenario.outage and start <= down < end):
        raise UsageError("--outage-at needs an --outage, and a time within the simulated days.")
    outage = (down, min(end, down + scenario.outage)) if scenario.outage else None

    with _throwaway(real, scenario.seed) as engine:
        notes, past = [], real.ledger if scenario.history and deployment.has_history else None
        try:
            if past:
                seeding.copy(
                    past.link, engine.ledger.link, datetime.fromtimestamp(start, zone).date()
                )
        except Unavailable as error:
            notes, past = [f"History was not read. {error}"], None
        simulator = Simulator(engine, start, scenario.failure_rate)
        catalogue = Catalogue.read(engine)
        notes += [*catalogue.problems, *_switch_on(catalogue, scenario.everything)]
        _check_size(catalogue, start, end)
        parts = Parts(catalogue, past)
        simulator.play(catalogue, parts, end, outage)
        return describe(catalogue, parts, simulator, (start, end), outage, notes)


@contextmanager
def _throwaway(real: Engine, seed: int) -> Iterator[Engine]:
    """Make the process's engine one with a server of its own, and its chance repeatable."""
    chance = random.getstate()  # retries draw their jitter from the shared generator
    with tempfile.TemporaryDirectory(prefix="duly-") as folder:
        server = PrivateServer(Workspace(Path(folder)))
        try:
            server.ensure()
            ledger = Ledger(Link(server.url))
            ledger.link.call("CONFIG", "SET", "appendonly", "no")
            registry.engine = engine = Engine(real.app, lambda: ledger, real.workspace)
            engine.broken = real.broken
            random.seed(seed)
            yield engine
        finally:
            registry.engine = real
            random.setstate(chance)
            server.leave()


def _switch_on(catalogue: Catalogue, everything: bool) -> list[str]:
    """Return what to say of the jobs that are off. With none on, there is only them to show."""
    jobs = catalogue.jobs.values()
    if not (off := [job for job in jobs if job.lacks]):
        return []
    count = f"{len(off):,} off for want of settings"
    if not everything and any(job.policy.is_scheduled and not job.lacks for job in jobs):
        return [f"Jobs left out: {count}. --all takes them in."]
    for job in off:
        job.lacks = []
        if leader := catalogue.jobs.get(job.policy.after or ""):
            leader.followers.append(job)
    return [f"Jobs simulated as if they were set up: {count}."]


def _check_size(catalogue: Catalogue, start: float, end: float) -> None:
    on = (job.policy for job in catalogue.jobs.values() if not job.lacks)
    slots = (slot for policy in on for slot in takewhile(end.__gt__, policy.slots(start)))
    count = sum(1 for _ in islice(slots, limits.SIMULATED_SLOTS.value + 1))
    limits.SIMULATED_SLOTS.check(count, "Counting no further, this simulation")
