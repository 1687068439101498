"""The steps of scheduled jobs that list a hook's events at their source: `polls` and `reconcile`.

They store an event under the same id as its hook does, so it is handled once, however it comes.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, cast

from pydantic_core import from_json

from duly.celery.app import current_engine
from duly.celery.steps import step
from duly.errors import DulyError, Skip
from duly.graph import Graph, Node
from duly.hooks import listings
from duly.hooks.event_log import AdmitResult, Event, EventLog, IncomingEvent, Route, Source, Target
from duly.hooks.records import EventRun
from duly.hooks.router import Router
from duly.jobs.registry import JobRegistry
from duly.jobs.run_info import RunInfo
from duly.ledger import Ledger, NewRun
from duly.worker.context import current_attempt, current_run

_MOST_IDS = 20  # ids in a message
_MOST_REVIEWS = 1000


@step(name="duly.poll")
def poll(hook: str) -> list[Any]:
    """Pass on the listed events that nothing has dealt with, and take them for this run."""
    router = _router(hook)
    events = _listed(router)
    if not _is_dry_run():
        events = _with_outcome("new", events, _admit(router.route_to(), events, "poll"))
    if not events:
        raise Skip(f"it found no new event of {hook}")
    return [from_json(event.payload or "null") for event in events]


@step(name="duly.reconcile")
def reconcile(hook: str, missing: str) -> str:
    """Deal with the listed events that have no outcome, and say which they were."""
    router, run = _router(hook), current_run()
    events = _listed(router)
    if _is_dry_run():
        return f"It would look for {len(events):,} events in the log of {hook}."
    if missing == "act":
        router.check()
        results = _admit(router.route(), events, "act")
    elif missing == "review":
        results = _start_reviews(router, events)
    else:
        results = _admit(router.route_to(), events, "notice")
    found, refused = _with_outcome("new", events, results), _with_outcome("full", events, results)
    if not found and not refused:
        in_shadow = _with_outcome("passed", events, results)
        raise Skip(f"{hook} is in shadow" if in_shadow else f"no event of {hook} is missing")
    done = {"act": "started", "review": "put in the inbox", "notify": "not started"}[missing]
    text = f"Events of {hook} that had no outcome, {done}: {_ids(found) or 'none'}."
    if refused:
        text += f" Left for next time, as the backlog is full: {_ids(refused)}."
    if missing == "notify":
        advice = f" `duly replay {hook} ID` starts one."
        _ledger().notices.post(f"missing:{run.id}", run.name, text + advice)
    return text


@step(name="duly.act")
def act(hook: str) -> str:
    """Start an event that a person has approved, unless its hook has brought it meanwhile."""
    router, log = _router(hook), EventLog(_ledger().connection)
    router.check()
    name = cast(EventRun, _ledger().runs.get(current_run().id))["event"]
    if not (records := log.records(hook, [name])):
        raise DulyError(f"Event {name} of {hook} is no longer kept.")
    (result,) = _admit(router.route(), [log.event(records[0], _ledger().values)], "act")
    if result.outcome == "known":
        raise Skip(f"event {name} has been dealt with meanwhile")
    if result.outcome != "new":
        why = "its backlog is full" if result.outcome == "full" else "it is in shadow"
        raise DulyError(f"The hook {hook} did not take event {name}: {why}. `duly retry` this run.")
    return f"Started {', '.join(result.runs.values())}."


def _start_reviews(router: Router, events: Sequence[Event]) -> list[AdmitResult]:
    """Each review is a run of its own, which holds none of the job's locks while it waits."""
    question = f"This event never came to the hook {router.name}. Start it now?"
    chain = [Node("approval", text=question), Node("step", act.name, [router.name], immutable=True)]
    graph = Graph(router.registry.engine.bind(chain, None))
    new_run = NewRun(f"{current_run().name}.review", graph, b"", job={})
    return _admit(router.route_to(Target(new_run, _MOST_REVIEWS)), events, "notice")


def _admit(route: Route, events: Sequence[Event], source: Source) -> list[AdmitResult]:
    run = current_run()
    # The same in every attempt, so that a retry after a crash gets the same results.
    tokens = (hashlib.sha256(f"{run.key} {x.id}".encode()).hexdigest()[:20] for x in events)
    incoming = [
        IncomingEvent(route, event, source, token, (run.name, run.id))
        for event, token in zip(events, tokens, strict=True)
    ]
    return EventLog(_ledger().connection).admit(incoming)


def _listed(router: Router) -> list[Event]:
    """One bad item must not hold up the others, nor go unseen."""
    run = current_run()
    events, faults = listings.read(run.value, router.contract)
    if faults and not _is_dry_run():
        text = f"{len(faults):,} of the items that it listed were left out. {faults[0]}"
        _ledger().notices.post(f"listing:{run.name}", run.name, text, run.id)
    return events


def _router(hook: str) -> Router:
    return Router(JobRegistry.read(current_engine()), hook)


def _ledger() -> Ledger:
    return current_attempt().context.ledger


def _is_dry_run() -> bool:
    return RunInfo.current("UTC").is_dry_run


def _with_outcome(
    outcome: str, events: Sequence[Event], results: Sequence[AdmitResult]
) -> list[Event]:
    return [event for event, x in zip(events, results, strict=True) if x.outcome == outcome]


def _ids(events: Sequence[Event]) -> str:
    more = f" and {len(events) - _MOST_IDS:,} more" if events[_MOST_IDS:] else ""
    return ", ".join(event.id for event in events[:_MOST_IDS]) + more
