"""Where a run's time went: in a queue, at work, backing off, or waiting for something else."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from duly.ledger import Ledger, RunRecord
from duly.ledger.records import AttemptRecord, StepRecord
from duly.operations.outline import has_branches
from duly.operations.views import ENDED, StepView

# "failed" is work that ended in an error, and "holding" is the span of a node's branches.
Kind = Literal["queued", "work", "failed", "backoff", "waiting", "holding"]
_ATTEMPTS = 10  # only the latest attempts of a step are drawn


class Span(NamedTuple):
    kind: Kind
    start: float  # in milliseconds since the epoch
    end: float


def spans(ledger: Ledger, run: RunRecord, rows: Sequence[StepView]) -> list[list[Span]]:
    """Return the spans of each row of an outline."""
    history = ledger.history
    now = run.get("ended") or history.now() * 1000
    records = history.fields(
        run["id"], "step", [row.address for row in rows if row.state != "pending"]
    )
    attempts = history.fields(run["id"], "attempt", [x for row in rows for x in _attempts(row)])
    # A step that follows another was reached when that one ended.
    reached: dict[int, float | None] = {
        0: run["created"] if rows and rows[0].address == "0" else None
    }
    found = []
    for row in rows:
        record = records.get(row.address, {})
        earlier = [attempts[name] for name in _attempts(row) if name in attempts]
        start = None if row.opens or row.attempts > _ATTEMPTS else reached.get(row.depth)
        own = _of_step(row, record, earlier, start, now) if record else ()
        found.append([span for span in own if span.end > span.start or span.kind != "waiting"])
        reached[row.depth], reached[row.depth + 1] = record.get("ended"), None
    return found


def _attempts(row: StepView) -> list[str]:
    return [f"{row.address}:{n}" for n in range(1, row.attempts + 1)[-_ATTEMPTS:]]


def _of_step(
    row: StepView, record: StepRecord, earlier: list[AttemptRecord], since: float | None, now: float
) -> Iterator[Span]:
    end = record.get("ended", now) if row.state in ENDED else now
    holds = has_branches(record)
    if holds or (row.kind != "step" and "started" in record):
        start = record.get("started") or since or end
        yield Span("holding" if holds else "waiting", min(start, end), end)
        return
    if earlier and earlier[-1].get("started") == record.get("started"):
        # Until the next attempt starts, the step's record still has the times of the last one.
        record = record.copy()
        record.pop("started", None)
        if record.get("queued") == earlier[-1].get("queued"):
            record.pop("queued", None)
    attempts = [*earlier, record]
    # Only so many gaps are backoff. The rest are interruptions, or waits for a person's retry.
    backoffs = record.get("retries", 0) + record.get("tries", 1) - 1
    for number, attempt in enumerate(attempts):
        last, started = attempt is record, attempt.get("started")
        parked = last and row.state == "waiting" and not started
        queued = end if parked else attempt.get("queued", started or end)
        failed = number and attempts[number - 1]["state"] == "failed"
        if since is not None and queued > since:
            yield Span(
                "backoff" if failed and len(attempts) - number <= backoffs else "waiting",
                since,
                queued,
            )
        if (started or end) > queued:
            yield Span("queued", queued, started or end)
        if started:
            since = max(started, end if last else attempt["ended"])
            broke = attempt["state"] in ("failed", "interrupted")
            yield Span("failed" if broke else "work", started, since or started)
