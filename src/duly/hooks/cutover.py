"""Moves a source of events from polling to a hook, and back: `duly compare` and `duly cutover`."""

from dataclasses import dataclass
from itertools import islice, takewhile
from statistics import median

from duly.errors import DulyError, UsageError
from duly.hooks.event_log import EventLog, IncomingEvent
from duly.hooks.overview import router_of
from duly.hooks.router import Router
from duly.jobs import scheduling
from duly.ledger import Ledger
from duly.operations.deployment import Deployment


@dataclass
class Comparison:
    hook: str
    both: int
    hook_only: list[str]  # a poll has run since, and did not find them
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


def compare(deployment: Deployment, name: str, since: float) -> Comparison:
    """Compare the hook with the poll, from the hook's first event in the last `since` seconds."""
    router, ledger = router_of(deployment, name), deployment.ledger
    if not router.pollers:
        raise UsageError(f'No job polls for {name!r}. Give the polling job polls = "{name}".')
    start = (ledger.history.now() - since) * 1000
    records = list(
        takewhile(lambda x: x["received"] >= start, EventLog(ledger.connection).newest(name))
    )
    start = min((x["hooked"] for x in records if "hooked" in x), default=start)
    records = [x for x in reversed(records) if x["received"] >= start or "hooked" in x]
    polled = _last_poll(ledger, router)
    leads = [
        (x["polled"] - x["hooked"]) / 1000 for x in records if {"hooked", "polled"} <= x.keys()
    ]
    unpolled = [x for x in records if "hooked" in x and "polled" not in x]
    hook_only = [x["id"] for x in unpolled if x["hooked"] < polled]
    pending = [x["id"] for x in unpolled if x["hooked"] >= polled]
    poll_only = [x["id"] for x in records if "polled" in x and "hooked" not in x]
    agree = bool(leads) and not hook_only and not poll_only
    lead = median(leads) if leads else None
    return Comparison(name, len(leads), hook_only, poll_only, pending, lead, agree)


def cutover(deployment: Deployment, name: str) -> Switch:
    """Take the hook live, then pause the poll. An overlap repeats nothing; a gap would lose events."""
    router, ledger = router_of(deployment, name), deployment.ledger
    if reason := router.why_off():
        raise UsageError(f"Nothing was changed. The hook {name} is off: {reason}")
    log, pollers = EventLog(ledger.connection), [job.name for job in router.pollers]
    log.set_shadow(name, shadow=False, in_file=router.hook.shadow)
    scheduling.pause(deployment, pollers)
    # Start what came since the last poll. With no poll on record start nothing, as something
    # outside duly may have handled those events.
    polled, started = _last_poll(ledger, router), []
    recent = takewhile(lambda x: polled and x["received"] >= polled, log.newest(name))
    # That includes the events of a poll that failed, since no later poll will take them.
    for record in reversed([x for x in recent if x["admission"] == "shadow" or "poll" in x]):
        event = log.event(record, ledger.values)
        (result,) = log.admit([IncomingEvent(router.route(event.variant), event, "act")])
        if result.outcome == "full":
            raise DulyError(
                f"{name} is live, and its backlog is full. Repeat this to start the rest."
            )
        started += [event.id] * (result.outcome == "new")
    return Switch(name, "on", pollers, started)


def cut_back(deployment: Deployment, name: str) -> Switch:
    router = router_of(deployment, name)
    scheduling.resume(deployment, router.pollers)
    EventLog(deployment.ledger.connection).set_shadow(name, shadow=True, in_file=router.hook.shadow)
    return Switch(name, "shadow", [job.name for job in router.pollers], [])


def _last_poll(ledger: Ledger, router: Router) -> int:
    """Return when the last poll that listed its source started, or 0."""
    runs = (x for job in router.pollers for x in islice(ledger.history.runs(job.name), 100))
    polled = (x for x in runs if x["state"] in ("succeeded", "skipped") and not x.get("sample"))
    return max((int(x.get("started", 0)) for x in polled if not x.get("shadow")), default=0)
