"""A deployment's hooks: which are on, and the move from polling to one of them, and back."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice, takewhile
from statistics import median
from typing import TYPE_CHECKING

from duly.errors import DulyError, NotFound, UsageError
from duly.ledger import Ledger
from duly.ledger.arrivals import Arrival, Arrivals
from duly.operations.deployment import Deployment
from duly.operations.processes.address import may_have_hooks

if TYPE_CHECKING:
    from duly.jobs.hooks import Wiring


@dataclass
class HookView:
    name: str
    auth: str
    state: str  # "on", "shadow" or "off"
    reason: str | None  # why it is off
    jobs: list[str]
    backlog: int  # their runs that have not ended


@dataclass
class Comparison:
    hook: str
    both: int
    hook_only: list[str]  # the poll has looked since, and did not find them
    poll_only: list[str]  # they never came to the hook
    pending: list[str]  # they have come to the hook since the last poll
    lead_seconds: float | None  # how much sooner the hook had an event: the median
    agree: bool


@dataclass
class Switch:
    hook: str
    state: str
    pollers: list[str]  # paused, or on the way back resumed
    started: list[str]  # events that came since the last poll that worked


def wirings(deployment: Deployment) -> dict[str, Wiring]:
    """Read the hooks afresh. A workspace without any loads none of its code for that."""
    if deployment.app or not may_have_hooks(deployment.workspace):
        return {}
    from duly.jobs.hooks import Wiring

    catalogue = deployment.reread()
    return {name: Wiring(catalogue, name) for name in sorted(catalogue.settings.hooks)}


def wiring_of(deployment: Deployment, name: str) -> Wiring:
    from duly.jobs.hooks import Wiring

    catalogue = deployment.catalogue
    if name not in catalogue.settings.hooks and (job := catalogue.jobs.get(name)):
        hook = job.policy.on or job.policy.polls or job.policy.reconcile
        fix = f"Name its hook {hook!r}." if hook else "`duly retry RUN` repeats one of its runs."
        raise NotFound(f"{name!r} is a job, and events belong to hooks. {fix}")
    return Wiring(catalogue, name)


def why_off(wiring: Wiring) -> str | None:
    from duly.events.auth import Guard

    try:
        Guard(wiring.hook)
        wiring.check()
    except DulyError as error:
        return str(error)
    return None


def hooks(deployment: Deployment) -> list[HookView]:
    views = []
    for name, wiring in wirings(deployment).items():
        shadow, backlog, reason = wiring.hook.shadow, 0, why_off(wiring)
        jobs = [job.name for job in wiring.jobs]
        if deployment.has_history:
            arrivals = Arrivals(deployment.ledger.link)
            shadow = arrivals.is_shadow(name, in_file=shadow)
            backlog = sum(map(arrivals.backlog, jobs))
        state = "off" if reason else "shadow" if shadow else "on"
        views.append(HookView(name, wiring.hook.auth, state, reason, jobs, backlog))
    return views


def compare(deployment: Deployment, name: str, since: float) -> Comparison:
    """Hold the hook's receipts against the poll's, from the hook's first in the last seconds."""
    wiring, ledger = wiring_of(deployment, name), deployment.ledger
    if not wiring.pollers:
        raise UsageError(f'No job polls for {name!r}. Give the polling job polls = "{name}".')
    start = (ledger.history.now() - since) * 1000
    records = list(takewhile(lambda x: x["received"] >= start, Arrivals(ledger.link).newest(name)))
    start = min((x["hooked"] for x in records if "hooked" in x), default=start)
    records = [x for x in reversed(records) if x["received"] >= start or "hooked" in x]
    looked = _last_poll(ledger, wiring)
    leads = [
        (x["polled"] - x["hooked"]) / 1000 for x in records if {"hooked", "polled"} <= x.keys()
    ]
    unpolled = [x for x in records if "hooked" in x and "polled" not in x]
    hook_only = [x["id"] for x in unpolled if x["hooked"] < looked]
    pending = [x["id"] for x in unpolled if x["hooked"] >= looked]
    poll_only = [x["id"] for x in records if "polled" in x and "hooked" not in x]
    agree = bool(leads) and not hook_only and not poll_only
    lead = median(leads) if leads else None
    return Comparison(name, len(leads), hook_only, poll_only, pending, lead, agree)


def cutover(deployment: Deployment, name: str) -> Switch:
    """The hook goes live before the poll stops: they share their keys, so only a gap does harm."""
    from duly.operations.schedule import scheduling

    wiring, ledger = wiring_of(deployment, name), deployment.ledger
    if reason := why_off(wiring):
        raise UsageError(f"Nothing was changed. The hook {name} is off: {reason}")
    arrivals, pollers = Arrivals(ledger.link), [job.name for job in wiring.pollers]
    arrivals.switch(name, shadow=False, in_file=wiring.hook.shadow)
    scheduling.pause(deployment, pollers)
    # With no poll on record, there is no telling which of them something else has dealt with.
    looked, started = _last_poll(ledger, wiring), []
    recent = takewhile(lambda x: looked and x["received"] >= looked, arrivals.newest(name))
    # A poll that failed has given its events back, and no next one will take them.
    for record in reversed([x for x in recent if x["admission"] == "shadow" or "poll" in x]):
        event = arrivals.event(record, ledger.values)
        (answer,) = arrivals.admit([Arrival(wiring.route(event.variant), event, "act")])
        if answer.outcome == "full":
            raise DulyError(
                f"{name} is live, and its backlog is full. Repeat this to start the rest."
            )
        started += [event.id] * (answer.outcome == "new")
    return Switch(name, "on", pollers, started)


def cut_back(deployment: Deployment, name: str) -> Switch:
    from duly.operations.schedule import scheduling

    wiring = wiring_of(deployment, name)
    scheduling.resume(deployment, wiring.pollers)
    Arrivals(deployment.ledger.link).switch(name, shadow=True, in_file=wiring.hook.shadow)
    return Switch(name, "shadow", [job.name for job in wiring.pollers], [])


def _last_poll(ledger: Ledger, wiring: Wiring) -> int:
    """Return when the last poll started that got as far as looking, or 0."""
    runs = (x for job in wiring.pollers for x in islice(ledger.history.runs(job.name), 100))
    looked = (x for x in runs if x["state"] in ("succeeded", "skipped") and not x.get("sample"))
    return max((int(x.get("started", 0)) for x in looked if not x.get("shadow")), default=0)
