"""The steps by which a clock finds a hook's events: `polls` and `reconcile`.

They claim an event under the same key as its hook does, so no path repeats another.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from duly.celery import registry
from duly.celery.steps import step
from duly.errors import DulyError, Skip
from duly.events import listings
from duly.graph import Chain, Graph, Node
from duly.jobs.hooks import Wiring
from duly.ledger import Launch, Ledger
from duly.ledger.arrivals import Answer, Arrival, Arrivals, Event, Route, Source, Target
from duly.policies.jobs import JobPolicy
from duly.runtime.context import current_attempt, current_run

_NAMED = 20  # ids in a message
_MOST_REVIEWS = 1000


def after_hydrate(policy: JobPolicy) -> Chain:
    return [Node("step", poll.name, [policy.polls], immutable=True)] if policy.polls else []


def after_work(policy: JobPolicy) -> Chain:
    arguments = [policy.reconcile, policy.missing]
    return [Node("step", reconcile.name, arguments, immutable=True)] if policy.reconcile else []


@step(name="duly.poll")
def poll(hook: str) -> list[Any]:
    """Pass on the listed events that nothing has dealt with, and take them for this run."""
    wiring = _wiring(hook)
    events = _listed(wiring)
    if not _is_trial():
        events = _with("new", events, _admit(wiring.bare_route(), events, "poll"))
    if not events:
        raise Skip(f"it found no new event of {hook}")
    return [from_json(event.payload or "null") for event in events]


@step(name="duly.reconcile")
def reconcile(hook: str, missing: str) -> str:
    """Deal with the listed events that have no outcome, and say which they were."""
    wiring, run = _wiring(hook), current_run()
    events = _listed(wiring)
    if _is_trial():
        return f"It would look for {len(events):,} events in the log of {hook}."
    if missing == "act":
        wiring.check()
        answers = _admit(wiring.route(), events, "act")
    elif missing == "review":
        answers = _ask(wiring, events)
    else:
        answers = _admit(wiring.bare_route(), events, "notice")
    found, refused = _with("new", events, answers), _with("full", events, answers)
    if not found and not refused:
        in_shadow = _with("passed", events, answers)
        raise Skip(f"{hook} is in shadow" if in_shadow else f"no event of {hook} is missing")
    done = {"act": "started", "review": "put in the inbox", "notify": "not started"}[missing]
    text = f"Events of {hook} that had no outcome, {done}: {_named(found) or 'none'}."
    if refused:
        text += f" Left for next time, as the backlog is full: {_named(refused)}."
    if missing == "notify":
        advice = f" `duly replay {hook} ID` starts one."
        _ledger().notices.post(f"missing:{run.id}", run.name, text + advice)
    return text


@step(name="duly.act")
def act(hook: str) -> str:
    """Start an event that a person has approved, unless its hook has brought it meanwhile."""
    wiring, arrivals = _wiring(hook), Arrivals(_ledger().link)
    wiring.check()
    name = _ledger().runs.get(current_run().id)["event"]
    if not (records := arrivals.records(hook, [name])):
        raise DulyError(f"Event {name} of {hook} is no longer kept.")
    (answer,) = _admit(wiring.route(), [arrivals.event(records[0], _ledger().values)], "act")
    if answer.outcome == "known":
        raise Skip(f"event {name} has been dealt with meanwhile")
    if answer.outcome != "new":
        why = "its backlog is full" if answer.outcome == "full" else "it is in shadow"
        raise DulyError(f"The hook {hook} did not take event {name}: {why}. `duly retry` this run.")
    return f"Started {', '.join(answer.runs.values())}."


def _ask(wiring: Wiring, events: Sequence[Event]) -> list[Answer]:
    """Each review is a run of its own, which holds none of the job's locks while it waits."""
    question = f"This event never came to the hook {wiring.name}. Start it now?"
    chain = [Node("approval", text=question), Node("step", act.name, [wiring.name], immutable=True)]
    graph = Graph(wiring.catalogue.engine.bind(chain, None))
    launch = Launch(f"{current_run().name}.review", graph, b"", job={})
    return _admit(wiring.bare_route(Target(launch, _MOST_REVIEWS)), events, "notice")


def _admit(route: Route, events: Sequence[Event], source: Source) -> list[Answer]:
    run = current_run()
    # The same in every attempt, so that one after a crash is told again what the first one took.
    tokens = (hashlib.sha256(f"{run.key} {x.id}".encode()).hexdigest()[:20] for x in events)
    arrivals = [
        Arrival(route, event, source, token, (run.name, run.id))
        for event, token in zip(events, tokens, strict=True)
    ]
    return Arrivals(_ledger().link).admit(arrivals)


def _listed(wiring: Wiring) -> list[Event]:
    """One bad item must not hold up the others, nor go unseen."""
    run = current_run()
    events, faults = listings.read(run.value, wiring.contract)
    if faults and not _is_trial():
        text = f"{len(faults):,} of the items that it listed were left out. {faults[0]}"
        _ledger().notices.post(f"listing:{run.name}", run.name, text, run.id)
    return events


def _wiring(hook: str) -> Wiring:
    from duly.jobs.catalogue import Catalogue  # which imports this module

    return Wiring(Catalogue.read(registry.current_engine()), hook)


def _ledger() -> Ledger:
    return current_attempt().context.ledger


def _is_trial() -> bool:
    run = _ledger().runs.get(current_run().id)
    return bool(run.get("sample") or run.get("shadow"))


def _with(outcome: str, events: Sequence[Event], answers: Sequence[Answer]) -> list[Event]:
    return [event for event, x in zip(events, answers, strict=True) if x.outcome == outcome]


def _named(events: Sequence[Event]) -> str:
    more = f" and {len(events) - _NAMED:,} more" if events[_NAMED:] else ""
    return ", ".join(event.id for event in events[:_NAMED]) + more
