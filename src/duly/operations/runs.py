"""Finding, listing, cancelling and retrying runs, and reading their logs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from duly import limits
from duly.errors import DulyError, InvalidValue, NotFound, Stale, UsageError, suggest
from duly.history import Cursor, Search
from duly.ledger import Ledger, RunRecord
from duly.ledger.records import FAILED_ITEMS, split_address
from duly.operations import audit, status
from duly.operations.deployment import Deployment, HasEngine
from duly.operations.outline import outline, steps_of
from duly.operations.views import ENDED, RUN_EXTENSIONS, RunView, StepView, moment, summary

_SHORTEST_PREFIX = 4


@dataclass(frozen=True)
class Filter:
    name: str | None = None
    state: str | None = None
    since: float | datetime | None = None  # a number is seconds ago
    until: float | datetime | None = None
    tags: Sequence[tuple[str, str]] = ()
    error: str | None = None

    def __bool__(self) -> bool:
        return self != Filter()

    def search(self, ledger: Ledger) -> Search:
        now = ledger.history.now()

        def instant(when: float | datetime) -> float:
            return when.timestamp() if isinstance(when, datetime) else now - when

        since = 0 if self.since is None else max(0, instant(self.since))
        until = None if self.until is None else instant(self.until)
        return Search(self.name or None, self.state, since, until, self.tags, self.error)


def tag(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise UsageError(f"{text[:80]!r} is no tag. Write it as NAME=VALUE, such as customer=c-12.")
    return name, value


@dataclass
class LogLine:
    at: datetime | None
    run: str
    step: str
    address: str
    attempt: int
    level: str
    text: str


@dataclass
class Emitted:
    event: str
    woken: int  # steps that waited for it


def find(ledger: Ledger, text: str) -> RunRecord:
    """Return the run with this id, the latest of this name, or the only one with this id prefix."""
    if found := ledger.history.records([text]):
        return found[0]
    for latest in ledger.history.latest([text]).values():
        # Slots that are skipped while a run goes on must not hide that run.
        is_passed_over = latest["state"] == "skipped" and "started" not in latest
        states = ("running", "waiting", "queued") if is_passed_over else ()
        return next((run for x in states for run in matching(ledger, Filter(text, x))), latest)
    ids = ledger.history.ids_starting(text) if len(text) >= _SHORTEST_PREFIX else []
    if len(ids) > 1:
        raise UsageError(f"{len(ids)} runs have ids that start with {text!r}. Give more of the id.")
    if not ids:
        raise NotFound(f"No run has the id or name {text!r}. `duly runs` lists them.")
    return ledger.history.records(ids)[0]


def defined_names(deployment: Deployment) -> list[str]:
    """Return the names under which runs can be started. This loads the user's code."""
    try:
        return [name for x in RUN_EXTENSIONS.items for name in x.run_names(deployment)]
    except UsageError:  # history must stay readable while the definitions are not
        return []


def hint_for(deployment: Deployment, name: str) -> str:
    """Return " Did you mean ...?" if nothing has this name, and nothing has run under it."""
    if deployment.ledger.history.latest([name]):
        return ""
    return "" if name in (names := defined_names(deployment)) else suggest(name, names)


def matching(ledger: Ledger, wanted: Filter) -> Iterator[RunRecord]:
    """Yield runs, newest first."""
    return ledger.history.search(wanted.search(ledger))


def page(ledger: Ledger, wanted: Filter, at: Cursor, size: int) -> tuple[list[str], Cursor | None]:
    """Return the ids of up to `size` runs, newest first, and where to go on if there may be more."""
    return ledger.history.page(wanted.search(ledger), at, size)


def recent(ledger: Ledger, wanted: Filter, limit: int, *, full: bool) -> list[RunView]:
    """List runs. `full` adds their values, and their steps with large groups folded."""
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
        summary(ledger, run, values=values, detailed=True),
        outline(ledger, run, most=most, details=details),
    )
    view.steps = steps_of(rows)
    explain_queueing(ledger, run, view, rows)
    return view, rows


def explain_queueing(ledger: Ledger, run: RunRecord, view: RunView, rows: list[StepView]) -> None:
    """If no worker has a run or can take it, give that as its reason and its steps'."""
    if view.state not in ENDED and run.get("running") and not status.workers(ledger):
        view.reason = "its worker has stopped answering, and no other is running to take it over"
        for row in rows:
            row.reason = view.reason if row.state == "running" and not row.items else row.reason
    if view.state in ENDED or not run.get("enqueued"):
        return
    for unserved in status.unserved(ledger):
        for row in rows:
            unfinished = row.state == "queued" or (row.items and row.state == "running")
            if unfinished and unserved.step in (
                row.name,
                *row.name.removeprefix("each(")[:-1].split(", "),
            ):
                row.reason = f"waiting for a worker that knows {unserved}"
                view.reason = view.reason or row.reason
    if not view.reason and not status.workers(ledger):
        view.reason = "waiting for a worker: none is running"


def log(ledger: Ledger, run: RunRecord, start: int = 0) -> Iterator[LogLine]:
    return named_lines(ledger, run, ledger.history.log(run["id"], start))


def named_lines(ledger: Ledger, run: RunRecord, lines: Iterable[list[Any]]) -> Iterator[LogLine]:
    """Turn stored log lines, which have a step's address, into lines that have its name too."""
    name_of = step_namer(ledger, run)
    for at, address, attempt, level, text in lines:
        yield LogLine(moment(at), run["id"], name_of(address), address, attempt, level, text)


def step_namer(ledger: Ledger, run: RunRecord) -> Callable[[str], str]:
    """Return a function from the address of one of a run's steps to the step's name."""
    graphs = {"": run["graph"]}

    def name_of(address: str) -> str:
        prefix, number, _ = split_address(address)
        if prefix not in graphs:
            graphs[prefix] = ledger.history.fields(run["id"], "frame", [prefix])[prefix]["graph"]
        positions = ledger.graphs.load(graphs[prefix]).positions
        return positions[number].node.name if number < len(positions) else "(an earlier canvas)"

    return name_of


def follow_log(ledger: Ledger, run: RunRecord) -> Iterator[LogLine]:
    count, ended = 0, False
    while not ended:
        ended = "ended" in ledger.runs.wait(run["id"], 0.2)
        for line in log(ledger, run, count):
            count += 1
            yield line


def cancel(
    ledger: Ledger, run: RunRecord, reason: str | None = None, generation: int | None = None
) -> bool:
    """Return False if the run had ended already. `generation` is the one that a person was shown."""
    why = reason or f"cancelled by {audit.actor().name}"
    if cancelled := ledger.runs.cancel(run["id"], why, generation=generation):
        audit.record(ledger, "run.cancel", run["name"], run["id"], reason)
    elif generation is not None:
        _check_generation(ledger.runs.get(run["id"]), run["id"], generation)
    return cancelled


def _check_generation(run: RunRecord, id: str, generation: int | None) -> None:
    if generation not in (None, run.get("generation", 0)):
        raise Stale(f"Run {id} has been retried since it was shown. Nothing was done.")


def retry(
    deployment: HasEngine,
    run: RunRecord,
    from_step: str | None = None,
    *,
    failed_items: bool = False,
    generation: int | None = None,
) -> None:
    """Resume an ended run where it stopped, or run it anew from a step or from its failed items.

    A job's run goes on with the job as it is now. `generation` is the one that a person was shown.
    """
    ledger = deployment.ledger
    _check_generation(run, run["id"], generation)
    if "ended" not in run:
        raise DulyError(
            f"Run {run['id']} is {run['state']}. Wait for it to end, or cancel it first."
        )
    if run.get("slots", 1) > 1:
        first, last = (f"{moment(x * 1000):%FT%TZ}" for x in (run["slot"], run["last_slot"]))
        raise DulyError(
            f"{run['id']} is the record of {run['slots']:,} slots that did not run. To run them: "
            f"`duly backfill {run['name']} --from {first} --to {last}`"
        )
    redo = [_step_named(ledger, run, from_step)] if from_step else []
    if failed_items or (run["state"] == "succeeded" and not from_step):
        if not run.get("failed_items"):
            why = "has no failed items that it went on without" if failed_items else "succeeded"
            raise DulyError(f"Run {run['id']} {why}. Name a step to run it again --from.")
        redo.append(FAILED_ITEMS)
    if redo:
        redo += [x for each in RUN_EXTENSIONS.items for x in each.also_redo(ledger, run, redo[0])]
    mended = (x.mended_graph(deployment, run) for x in RUN_EXTENSIONS.items)
    graph = next(filter(None, mended), None)
    deadline = time.monotonic() + 2
    while not ledger.runs.retry(run["id"], redo, generation=run.get("generation", 0), graph=graph):
        if time.monotonic() > deadline:
            raise DulyError(
                f"Steps of run {run['id']} are still running. Wait for them, or stop them with "
                "`duly cancel`."
            )
        time.sleep(0.1)
    audit.record(ledger, "run.retry", run["name"], run["id"], from_step and f"from {from_step}")


def _step_named(ledger: Ledger, run: RunRecord, text: str) -> str:
    names = {p.node.name for p in ledger.graphs.load(run["graph"]).positions if p.role == "work"}
    names |= {row.name for row in outline(ledger, run, most=100)}
    found = [name for name in names if name == text] or [n for n in names if n.endswith(f".{text}")]
    if len(found) > 1:
        raise UsageError(f"{text!r} could be {' or '.join(sorted(found))}. Give the whole name.")
    if not found:
        short = {name.rpartition(".")[2] for name in names if "(" not in name} - {"group"}
        raise NotFound(f"Run {run['id']} has no step {text!r}.{suggest(text, short)}")
    return found[0]


def emit(ledger: Ledger, event: str, payload: object = None) -> int:
    """Record an event for `wait_for`. Return how many steps it woke at once."""
    from duly.graph.contracts import dump

    if not isinstance(event, str) or not event:
        raise InvalidValue(f"An event's name is text, and not {type(event).__name__} or empty.")
    text = dump(payload, "The payload")
    limits.EVENT_BYTES.check(len(text), "The payload")
    woken = ledger.runs.emit(event, text)
    if audit.actor().via != "python":  # a program's own events are its work, and not a change
        audit.record(ledger, "event.emit", event)
    return woken
