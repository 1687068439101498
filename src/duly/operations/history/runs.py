"""Starting runs, reading them, and repairing them."""

from __future__ import annotations

import getpass
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from duly import limits
from duly.errors import DulyError, InvalidValue, NotFound, UsageError, suggest
from duly.ledger import Ledger, Record
from duly.ledger.browse import Cursor
from duly.ledger.work import split_address
from duly.operations.deployment import Deployment
from duly.operations.history import deliveries
from duly.operations.history.outline import outline, steps_of
from duly.operations.history.views import ENDED, RunView, StepView, moment, summary
from duly.operations.processes import status

_SHORTEST_PREFIX = 4


@dataclass(frozen=True)
class Filter:
    name: str | None = None
    state: str | None = None
    since: float | None = None  # seconds ago


@dataclass
class LogLine:
    at: datetime | None
    run: str
    step: str
    address: str
    attempt: int
    level: str
    text: str


def start(deployment: Deployment, name: str, given: Any = None, key: str | None = None) -> str:
    """Start a job, or else a flow, and return the run's id."""
    return deployment.engine.ledger.runs.submit(deployment.catalogue.launch(name, given), key)


def find(ledger: Ledger, text: str) -> Record:
    """Return the run that has this id, the latest run of this name, or the one whose id starts so."""
    if found := ledger.history.records([text]) or list(ledger.history.latest([text]).values()):
        return found[0]
    ids = ledger.history.ids_starting(text) if len(text) >= _SHORTEST_PREFIX else []
    if len(ids) > 1:
        raise UsageError(f"{len(ids)} runs have ids that start with {text!r}. Give more of the id.")
    if not ids:
        raise NotFound(f"No run has the id or name {text!r}. `duly runs` lists them.")
    return ledger.history.records(ids)[0]


def hint_for(deployment: Deployment, name: str) -> str:
    """Return a sentence to follow another, if nothing has that name or has run under it."""
    from duly.jobs.job import flow_names

    if deployment.ledger.history.latest([name]):
        return ""
    try:
        names = {*deployment.catalogue.jobs, *flow_names()}
    except UsageError:  # history can be read while the definitions cannot
        return ""
    return "" if name in names else suggest(name, names)


def matching(ledger: Ledger, wanted: Filter) -> Iterator[Record]:
    """Yield runs, newest first."""
    at: Cursor | None = Cursor()
    size = 25
    while at:
        ids, at = page(ledger, wanted, at, size)
        yield from ledger.history.records(ids)
        size = 499


def page(ledger: Ledger, wanted: Filter, at: Cursor, size: int) -> tuple[list[str], Cursor | None]:
    """Return the ids of up to `size` runs, newest first, and where to go on if there may be more."""
    since = 0 if wanted.since is None else ledger.history.now() - wanted.since
    return ledger.browser.runs(wanted.name, wanted.state, since, at, size)


def recent(ledger: Ledger, wanted: Filter, limit: int, *, full: bool) -> list[RunView]:
    """List runs. `full` adds their values, and their steps with large fans folded."""
    views = []
    for run in islice(matching(ledger, wanted), limit):
        views.append(summary(ledger, run, values=full))
        if full:
            views[-1].steps = steps_of(outline(ledger, run, most=100))
    return views


def show(
    ledger: Ledger, text: str, *, most: int | None = None, details: bool = True, values: bool = True
) -> tuple[RunView, list[StepView]]:
    """Return a run, and the outline of its graph."""
    run = find(ledger, text)
    view, rows = (
        summary(ledger, run, values=values),
        outline(ledger, run, most=most, details=details),
    )
    view.steps = steps_of(rows)
    if view.shadow:
        view.delivery.unsent = deliveries.unsent(ledger, run)
    explain_queueing(ledger, run, view, rows)
    return view, rows


def explain_queueing(ledger: Ledger, run: Record, view: RunView, rows: list[StepView]) -> None:
    """Say, in a run's view and rows, which worker is lacking."""
    if view.state in ENDED or not run.get("listed"):
        return
    for lack in status.unserved(ledger):
        for row in rows:
            unfinished = row.state == "queued" or (row.items and row.state == "running")
            if unfinished and lack.step in (
                row.name,
                *row.name.removeprefix("each(")[:-1].split(", "),
            ):
                row.reason = f"waiting for a worker that knows {lack}"
                view.reason = view.reason or row.reason
    if not view.reason and not status.workers(ledger):
        view.reason = "waiting for a worker: none is running"


def log(ledger: Ledger, run: Record, start: int = 0) -> Iterator[LogLine]:
    return named_lines(ledger, run, ledger.history.log(run["id"], start))


def named_lines(ledger: Ledger, run: Record, lines: Iterable[list[Any]]) -> Iterator[LogLine]:
    graphs = {"": run["graph"]}
    for at, address, attempt, level, text in lines:
        prefix, number, _ = split_address(address)
        if prefix not in graphs:
            graphs[prefix] = ledger.history.fields(run["id"], "frame", [prefix])[prefix]["graph"]
        positions = ledger.graphs.load(graphs[prefix]).positions
        name = positions[number].node.name if number < len(positions) else "(an earlier canvas)"
        yield LogLine(moment(at), run["id"], name, address, attempt, level, text)


def follow_log(ledger: Ledger, run: Record) -> Iterator[LogLine]:
    count, ended = 0, False
    while not ended:
        ended = "ended" in ledger.runs.wait(run["id"], 0.2)
        for line in log(ledger, run, count):
            count += 1
            yield line


def cancel(ledger: Ledger, run: Record, reason: str | None = None) -> bool:
    """Return False if the run had ended already."""
    return ledger.runs.cancel(run["id"], reason or f"cancelled by {getpass.getuser()}")


def retry(ledger: Ledger, run: Record, from_step: str | None = None) -> None:
    """Resume an ended run where it stopped, or run it anew from a step."""
    from duly.stages import rewinding

    if "ended" not in run:
        raise DulyError(
            f"Run {run['id']} is {run['state']}. Wait for it to end, or cancel it first."
        )
    if run["state"] == "succeeded" and not from_step:
        raise DulyError(f"Run {run['id']} succeeded. Name a step to run it again --from.")
    redo = [_step_named(ledger, run, from_step)] if from_step else []
    redo = rewinding.with_capsule(ledger, run, redo)
    deadline = time.monotonic() + 2
    while not ledger.runs.retry(run["id"], redo):
        if time.monotonic() > deadline:
            raise DulyError(
                f"Steps of run {run['id']} are still running. Wait for them, or stop them with "
                "`duly cancel`."
            )
        time.sleep(0.1)


def _step_named(ledger: Ledger, run: Record, text: str) -> str:
    names = {p.node.name for p in ledger.graphs.load(run["graph"]).positions if p.role == "work"}
    names |= {row.name for row in outline(ledger, run, most=100)}
    found = [name for name in names if name == text] or [n for n in names if n.endswith(f".{text}")]
    if len(found) > 1:
        raise UsageError(f"{text!r} could be {' or '.join(sorted(found))}. Give the whole name.")
    if not found:
        short = {name.rpartition(".")[2] for name in names if "(" not in name} - {"group"}
        raise NotFound(f"Run {run['id']} has no step {text!r}.{suggest(text, short)}")
    return found[0]


def emit(ledger: Ledger, event: str, payload: Any = None) -> int:
    """Record an event for `wait_for`. Return how many steps it woke at once."""
    from duly.graph.contracts import dump

    if not isinstance(event, str) or not event:
        raise InvalidValue(f"An event's name is text, and not {type(event).__name__} or empty.")
    text = dump(payload, "The payload")
    limits.EVENT_BYTES.check(len(text), "The payload")
    return ledger.runs.emit(event, text)
