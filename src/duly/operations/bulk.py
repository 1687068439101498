"""Cancelling and retrying many runs."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from duly.errors import DulyError
from duly.ledger import Ledger, RunRecord
from duly.operations import runs


@dataclass
class Outcome:
    done: list[str] = field(default_factory=list)
    refusals: list[DulyError] = field(default_factory=list)
    finished: bool = True


def cancel(
    ledger: Ledger, run: RunRecord, reason: str | None, generation: int | None = None
) -> None:
    """Cancel a run, or refuse if it has ended."""
    if not runs.cancel(ledger, run, reason, generation):
        raise DulyError(f"Run {run['id']} had ended already.")


def apply(
    chosen: Iterable[RunRecord], act: Callable[[RunRecord], object], seconds: float = float("inf")
) -> Outcome:
    """Act on each run, for at most `seconds`. An error for one does not stop the others."""
    outcome, deadline = Outcome(), time.monotonic() + seconds
    for record in chosen:
        if time.monotonic() > deadline:
            outcome.finished = False
            break
        try:
            act(record)
            outcome.done.append(record["id"])
        except DulyError as error:
            outcome.refusals.append(error)
    return outcome
