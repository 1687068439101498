"""Reads one run a page at a time, so that the cost does not grow with the run's size."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from pydantic_core import to_json

from duly.errors import NotFound
from duly.ledger import Ledger, RunRecord, StepRecord
from duly.ledger.previews import Preview, Previews
from duly.operations import runs
from duly.operations.outline import attempts_of, outline, window
from duly.operations.views import AttemptView, RunView, StepView, summary

ROWS, ITEMS, LINES = 150, 25, 200
_UNFOLDED, _ATTEMPTS = 12, 10


class Items(NamedTuple):
    """Which branches of a large each or group to list."""

    first: int
    unsuccessful: bool = False  # only those that failed or were skipped


@dataclass
class Inspection:
    run: RunView
    rows: list[StepView]
    more_rows: bool
    next_items: dict[str, int | None]  # by an each's or group's address: its next page's start


@dataclass
class StepDetails:
    input: Preview
    output: Preview
    attempts: list[AttemptView]


@dataclass
class LogPage:
    length: int
    first: int
    lines: list[runs.LogLine]


def inspect(
    ledger: Ledger, run: RunRecord, listed: Mapping[str, Items], first_row: int = 0
) -> Inspection:
    """`listed` says, by the address of a large each or group, which of its items to list."""
    chosen, following = dict[str, Sequence[int]](), dict[str, int | None]()
    for address, record in ledger.history.fields(run["id"], "step", list(listed)).items():
        rest = range(listed[address].first, record.get("count", 0))
        if listed[address].unsuccessful:
            found = ledger.history.ended_items(run["id"], address, rest, ITEMS)
            chosen[address], following[address] = found
        else:
            chosen[address], following[address] = rest[:ITEMS], next(iter(rest[ITEMS:]), None)
    view = summary(ledger, run, values=False)
    rows = window(ledger, run, _UNFOLDED, chosen, range(first_row, first_row + ROWS + 1))
    runs.explain_queueing(ledger, run, view, rows)
    return Inspection(view, rows[:ROWS], len(rows) > ROWS, following)


def failed_items(
    ledger: Ledger, run: RunRecord, address: str | None, first: int, most: int
) -> tuple[list[StepView], int | None]:
    """Return the steps at which some items of an each have failed, and the next item to look at."""
    eaches = {x.address: x.items for x in outline(ledger, run, most=_UNFOLDED) if x.items}
    if address and address not in eaches:
        raise NotFound(f"Run {run['id']} has no each at {address!r}.", field="address")
    if not (address := address or next((k for k, x in eaches.items() if x["failed"]), None)):
        return [], None
    rest = range(first, eaches[address]["total"])
    found, following = ledger.history.ended_items(run["id"], address, rest, most, "!")
    rows = window(ledger, run, _UNFOLDED, {address: found}, range(sys.maxsize))
    each, *after = dropwhile(lambda row: row.address != address, rows)
    inside = takewhile(lambda row: row.depth > each.depth, after)
    return [row for row in inside if row.error], following


def previews(ledger: Ledger, run: str, record: RunRecord | StepRecord) -> tuple[Preview, Preview]:
    """Return the input and the output of a run or a step, cut short if they are large."""
    read = Previews(ledger.connection, ledger.store).read
    return read(run, record.get("input")), read(run, record.get("output"))


def main_step(run: RunRecord, rows: Sequence[StepView]) -> StepView | None:
    """Return the step to select at first: one that failed, else one under way, else the longest."""
    if failed := [row for row in rows if row.address == run.get("failed")]:
        return failed[0]
    for states in (("failed",), ("waiting",), ("running",), ("queued",)):
        if found := [row for row in rows if row.state in states and "ended" not in run]:
            return max(found, key=lambda row: row.depth)
    return max(rows, key=_seconds_worked, default=None)


def _seconds_worked(row: StepView) -> float:
    """A step with a note is a plug-in's bookkeeping, and not the run's work."""
    if row.kind != "step" or row.note or not row.started_at or not row.ended_at:
        return -1
    return (row.ended_at - row.started_at).total_seconds()


def step(ledger: Ledger, run: str, address: str) -> StepDetails:
    record = ledger.history.step(run, address)
    has_attempts = "count" not in record and "state" in record
    attempts = attempts_of(ledger, run, address, record, _ATTEMPTS) if has_attempts else []
    return StepDetails(*previews(ledger, run, record), attempts)


def whole_value(ledger: Ledger, run: RunRecord, address: str | None, which: str) -> bytes:
    """Return the input or the output of a run, or of one of its steps, as JSON without its secrets."""
    holder = ledger.history.step(run["id"], address) if address else run
    if which not in ("input", "output") or which not in holder:
        raise NotFound(f"Run {run['id']} has no {which!r} there.")
    return to_json(ledger.values.shown(run["id"], dict[str, Any](holder)[which]))


def log(ledger: Ledger, run: RunRecord, first: int | None, most: int = LINES) -> LogPage:
    length, first, lines = ledger.history.log_page(run["id"], first, most)
    return LogPage(length, first, list(runs.named_lines(ledger, run, lines)))
