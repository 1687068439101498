"""Cancelling and retrying many runs."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from duly.errors import DulyError
from duly.ledger import Ledger, Record
from duly.operations.history import runs


@dataclass
class Outcome:
    done: list[str] = field(default_factory=list)
    refusals: list[DulyError] = field(default_factory=list)
    finished: bool = True


def cancel(ledger: Ledger, run: Record, reason: str | None) -> None:
    """Cancel a run, or refuse if it has ended."""
    if not runs.cancel(ledger, run, reason):
        raise DulyError(f"Run {run['id']} had ended already.")


def apply(
    chosen: Iterable[Record], act: Callable[[Record], object], seconds: float = float("inf")
) -> Outcome:
    """One run that refuses does not hold up the others. It stops after so many seconds."""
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
