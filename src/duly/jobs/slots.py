"""What to do about a job's due slots: which to run, and how to record the ones that were missed."""

from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain

from duly.policies.jobs import CatchUp
from duly.policies.schedules import Schedule

ON_TIME = 60  # seconds late that a slot may be, and not count as missed under catch_up = "none"
_SINGLY, _AT_ONCE = 100, 5000


@dataclass(frozen=True)
class Slot:
    at: int
    missed: str | None = None  # why it is only recorded


def run_id(job: str, slot: int) -> str:
    """One id for a job and a slot, which is what lets the ledger accept each only once."""
    return f"{job}@{_iso(slot)}"


def due_slots(
    schedule: Schedule, catch_up: CatchUp, first: int, now: float
) -> tuple[list[Slot], int]:
    """Return the slots from `first` to `now`, or the oldest of very many, and the one that follows."""
    due: list[int] = []
    following = 2**40  # if no date ever matches again
    for slot in chain([first], schedule.slots(first)):
        if slot > now or len(due) == (_SINGLY if catch_up == "all" else _AT_ONCE):
            following = slot
            break
        due.append(slot)
    if catch_up == "all":
        return [Slot(slot) for slot in due], following
    why = f"missed: no scheduler was running, and catch_up is {catch_up!r}"
    slots = [Slot(slot, why) for slot in due[-_SINGLY:]]
    if older := due[:-_SINGLY]:  # one record, or a long outage of a frequent job would fill memory
        slots.insert(0, Slot(older[0], f"{why} ({len(older):,} slots, to {_iso(older[-1])})"))
    if following > now and (catch_up == "latest" or now - due[-1] <= ON_TIME):
        slots[-1] = Slot(due[-1])
    return slots, following


def _iso(slot: int) -> str:
    return f"{datetime.fromtimestamp(slot, UTC):%Y-%m-%dT%H:%M:%SZ}"
