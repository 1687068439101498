"""The event log as people and senders see it: admission, execution and delivery."""

import hashlib
import heapq
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any

from duly.delivery.progress import delivery_of
from duly.errors import DulyError, NotFound
from duly.hooks.event_log import EventLog, IncomingEvent
from duly.hooks.overview import router_of
from duly.hooks.records import EventRecord
from duly.jobs.run_info import used_a_model
from duly.jobs.silence import is_silent
from duly.ledger import Ledger, RunRecord
from duly.ledger.values import shown
from duly.operations.deployment import Deployment
from duly.operations.views import moment

_SOURCES = {"filter": "hook", "act": "reconcile", "notice": "reconcile"}
_UNDER_WAY = ("pending", "sending", "retrying")  # the other states are final, or last for hours


@dataclass
class EventRun:
    job: str
    run: str
    state: str  # a run's state, or "unknown" once the run is no longer kept
    delivery: str  # as in a run, or "pending" until that is known

    def has_finished(self, phase: str) -> bool:
        """`phase` is "execution" or "delivery"."""
        if phase == "delivery":
            return self.delivery not in _UNDER_WAY
        return self.state not in ("queued", "running", "waiting")


@dataclass
class EventView:
    hook: str
    id: str
    type: str | None
    key: str | None
    occurred_at: datetime | None
    received_at: datetime | None
    source: str  # what gave it its runs: "hook", "poll", "reconcile" or "replay"
    admission: str  # "admitted", "filtered", "shadow" or "noticed"
    repeats: int
    runs: list[EventRun]
    reason: str | None = None  # why it was filtered
    earlier_runs: list[EventRun] = field(default_factory=list)  # from before its last replay
    payload: Any = None


def recent(ledger: Ledger, hook: str | None = None, limit: int = 50) -> list[EventView]:
    """List events without their payloads, newest first."""
    log = EventLog(ledger.connection)
    logs = [log.newest(name) for name in ([hook] if hook else log.hooks())]
    records = islice(heapq.merge(*logs, key=lambda x: -x["received"]), limit)
    return [_view(ledger, record) for record in records]


def show(ledger: Ledger, hook: str, id: str) -> EventView:
    view = _view(ledger, record := _record(ledger, hook, id))
    for job, run in record.get("earlier") or ():
        view.earlier_runs += run_states(ledger, {job: run})
    with suppress(NotFound):
        event = EventLog(ledger.connection).event(record, ledger.values)
        view.payload = shown(event.payload or "null")
    return view


def replay(deployment: Deployment, hook: str, id: str, key: str | None = None) -> list[str]:
    """Start new runs for a stored event, of the hook's jobs as they are now. Return their ids.

    A second call with the same `key` starts nothing more.
    """
    router, log = router_of(deployment, hook), EventLog(deployment.ledger.connection)
    event = log.event(_record(deployment.ledger, hook, id), deployment.ledger.values)
    if not event.payload:
        raise DulyError(f"The filter of {hook} turned event {id!r} away, so no payload was kept.")
    router.check()
    incoming = IncomingEvent(router.route(event.variant), event, "replay")
    paused, targets = deployment.ledger.jobs.paused(), incoming.route.targets
    if targets and all(x.paused or x.new_run.name in paused for x in targets):
        names = " ".join(x.new_run.name for x in targets)
        raise DulyError(
            f"Nothing was started, as its job is paused. First run `duly resume {names}`."
        )
    if key:
        incoming.token = hashlib.sha256(f"{hook} {id} {key}".encode()).hexdigest()[:20]
    (result,) = log.admit([incoming])
    if result.outcome == "full":
        raise DulyError(f"Event {id!r} was not replayed: a job's backlog is full. Try again later.")
    return sorted(result.runs.values())


def run_states(ledger: Ledger, runs: Mapping[str, str]) -> list[EventRun]:
    """Say how far each job's run has come."""
    records = {record["id"]: record for record in ledger.history.records(list(runs.values()))}
    return [EventRun(job, run, *_states(records.get(run))) for job, run in sorted(runs.items())]


def disposition(ledger: Ledger, run: str) -> str:
    """Say whether a run's output is "visible", "silent" or "empty"."""
    output = ledger.values.shown(run, (record := ledger.runs.get(run)).get("output"))
    if not is_silent(output, from_model=used_a_model(ledger, record)):
        return "visible"
    return "silent" if output and str(output).strip() else "empty"


def _states(run: RunRecord | None) -> tuple[str, str]:
    if run is None:
        return "unknown", "unknown"
    delivery = delivery_of(run).state
    # Finished work counts as succeeded, even while its delivery delays or fails the run.
    execution = "succeeded" if "worked" in run else run["state"]
    return execution, "pending" if delivery == "none" and "ended" not in run else delivery


def _record(ledger: Ledger, hook: str, id: str) -> EventRecord:
    if not id.isprintable() or not (found := EventLog(ledger.connection).records(hook, [id])):
        raise NotFound(f"The hook {hook!r} has no event {id!r}. `duly events {hook}` lists them.")
    return found[0]


def _view(ledger: Ledger, record: EventRecord) -> EventView:
    return EventView(
        record["hook"],
        record["id"],
        record.get("type"),
        record.get("key"),
        moment(record.get("time")),
        moment(record["received"]),
        _SOURCES.get(record["source"]) or record["source"],
        record["admission"],
        record.get("repeats", 0),
        run_states(ledger, record.get("runs") or {}),
        record.get("reason"),
    )
