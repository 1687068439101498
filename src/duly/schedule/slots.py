"""What to do about a job's due slots: which to run, and how to record those that were missed."""

from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Literal

from duly.config.durations import in_words
from duly.config.schedules import Schedule

CatchUp = Literal["latest", "all", "none"]
NEVER = 2**40
ON_TIME = 60  # seconds late that a slot may be under catch_up = "none", unless `max_late` says
ONE_SHOT_LATE = 86_400  # an old `at` in a fresh clone must not fire
_MAX_RECORDS = 100  # the newest due slots get a record each, and older ones share one
_BATCH = 5000


@dataclass(frozen=True)
class Slot:
    at: int
    missed: str | None = None  # why it is only recorded
    count: int = 1  # one record may stand for many missed slots, up to `last`
    last: int | None = None


def run_id(job: str, slot: int) -> str:
    """One id for a job and a slot, which is what lets the ledger accept each only once."""
    return f"{job}@{datetime.fromtimestamp(slot, UTC):%Y-%m-%dT%H:%M:%SZ}"


def due_slots(
    schedule: Schedule, catch_up: CatchUp, max_late: float | None, first: int, now: float
) -> tuple[list[Slot], int]:
    """Return the slots from `first` to `now`, up to a batch of them, and the slot after those."""
    default = ON_TIME if catch_up == "none" else ONE_SHOT_LATE if schedule.at else NEVER
    limit, due, next_slot = max_late or default, list[int](), NEVER
    for slot in chain([first], schedule.slots(first)):
        enough = len(due) >= _MAX_RECORDS and now - due[-_MAX_RECORDS] <= limit
        if slot > now or len(due) == _BATCH or (catch_up == "all" and enough):
            next_slot = slot
            break
        due.append(slot)

    def why_missed(slot: int) -> str | None:
        if now - slot > limit:
            rule = f"max_late is {in_words(limit)}" if max_late else f"catch_up is {catch_up!r}"
            rule = "that is over a day" if limit == ONE_SHOT_LATE and not max_late else rule
            return f"missed: no scheduler ran until {in_words(round(now - slot))} later, and {rule}"
        if catch_up != "all" and (slot != due[-1] or next_slot <= now):
            return (
                f"missed: no scheduler ran until a later slot was due, and catch_up is {catch_up!r}"
            )
        return None

    slots = [Slot(slot, why_missed(slot)) for slot in due[-_MAX_RECORDS:]]
    if older := due[:-_MAX_RECORDS]:  # or a long outage of a frequent job would fill memory
        slots.insert(0, Slot(older[0], why_missed(older[0]), len(older), older[-1]))
    return slots, next_slot
