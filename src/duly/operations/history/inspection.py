"""One run in depth, at a cost that does not grow with its size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic_core import to_json

from duly.errors import NotFound
from duly.ledger import Ledger, Record
from duly.ledger.previews import Preview, Previews
from duly.operations.history import runs
from duly.operations.history.outline import attempts_of, window
from duly.operations.history.views import AttemptView, RunView, StepView, summary
from duly.stages import reports
from duly.stages.run_info import stage_of

ROWS, ITEMS, LINES = 150, 25, 200
_UNFOLDED, _ATTEMPTS = 12, 10


class Items(NamedTuple):
    """Which branches of a large each or group to list."""

    first: int
    troubled: bool = False  # only those that failed or were skipped


@dataclass
class Inspection:
    run: RunView
    input: Preview
    output: Preview
    rows: list[StepView]
    more_rows: bool
    next_items: dict[str, int | None]  # by a fan's address: where its next page starts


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
    ledger: Ledger, run: Record, fans: Mapping[str, Items], first_row: int = 0
) -> Inspection:
    chosen, following = dict[str, Sequence[int]](), dict[str, int | None]()
    for address, fan in ledger.history.fields(run["id"], "step", list(fans)).items():
        rest = range(fans[address].first, fan.get("count", 0))
        if fans[address].troubled:
            found = ledger.browser.ended_items(run["id"], address, rest, ITEMS)
            chosen[address], following[address] = found
        else:
            chosen[address], following[address] = rest[:ITEMS], next(iter(rest[ITEMS:]), None)
    view = summary(ledger, run, values=False)
    rows = window(ledger, run, _UNFOLDED, chosen, range(first_row, first_row + ROWS + 1))
    runs.explain_queueing(ledger, run, view, rows)
    values = (
        Previews(ledger.link, ledger.archive).read(view.id, run.get(name))
        for name in ("input", "output")
    )
    return Inspection(view, next(values), next(values), rows[:ROWS], len(rows) > ROWS, following)


def telling_step(run: Record, rows: Sequence[StepView]) -> StepView | None:
    """Return the step that says most about how a run stands."""
    if at_fault := [row for row in rows if row.address == run.get("failed")]:
        return at_fault[0]
    for states in (("failed",), ("waiting",), ("running",), ("queued",)):
        if found := [row for row in rows if row.state in states and "ended" not in run]:
            return max(found, key=lambda row: row.depth)
    return max(rows, key=_work_done, default=None)


def _work_done(row: StepView) -> float:
    if row.kind != "step" or row.name == reports.STEP or not row.started_at or not row.ended_at:
        return -1
    return (row.ended_at - row.started_at).total_seconds()


def step(ledger: Ledger, run: str, address: str) -> StepDetails:
    record = ledger.history.fields(run, "step", [address]).get(address, {})
    given, made = (
        Previews(ledger.link, ledger.archive).read(run, record.get(x)) for x in ("input", "output")
    )
    own = "count" not in record and "state" in record
    return StepDetails(
        given, made, attempts_of(ledger, run, address, record, _ATTEMPTS) if own else []
    )


def whole_value(ledger: Ledger, run: Record, address: str | None, which: str) -> bytes:
    """Return the input or the output of a run, or of one of its steps, as JSON without its secrets."""
    holder = (
        ledger.history.fields(run["id"], "step", [address]).get(address, {}) if address else run
    )
    if which not in ("input", "output") or which not in holder:
        raise NotFound(f"Run {run['id']} has no {which!r} there.")
    return to_json(ledger.values.shown(run["id"], holder[which]))


def report(ledger: Ledger, run: Record) -> reports.Report | None:
    """Return a run's report, unless it is too large for a page."""
    stage = stage_of(ledger, run, reports.STEP) if "job" in run else None
    fits = stage and Previews(ledger.link, ledger.archive).read(run["id"], stage["input"]).whole
    return reports.of(ledger, run["id"]) if fits else None


def log(ledger: Ledger, run: Record, first: int | None) -> LogPage:
    length, first, lines = ledger.browser.log(run["id"], first, LINES)
    return LogPage(length, first, list(runs.named_lines(ledger, run, lines)))
