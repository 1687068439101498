"""Offsets jobs so that no two start in the same five-minute window."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice, pairwise, takewhile

from duly.config.schedules import Schedule
from duly.jobs.job import Job
from duly.ledger import Ledger

WINDOW = 300
_HORIZON = 35 * 86_400  # long enough to hold a monthly job
_MAX_OFFSET = 12 * 3600


@lru_cache(maxsize=4096)
def _windows(timing: str, day: int) -> frozenset[int]:
    """Return a schedule's coming five-minute windows, or none if it is more frequent than hourly."""
    schedule, start = Schedule.model_validate_json(timing), day * 86_400
    slots = list(
        islice(takewhile((start + _HORIZON).__gt__, schedule.slots(start)), _HORIZON // 3000)
    )
    # Not the shortest gap: a clock change can bring two slots of an hourly job half an hour apart.
    frequent = sum(b - a < 3600 for a, b in pairwise(slots)) > 1
    return frozenset(() if frequent else (slot // WINDOW for slot in slots))


def windows(schedule: Schedule, now: float) -> frozenset[int]:
    return _windows(json.dumps(schedule.timing()), int(now // 86_400))


def colliding_jobs(schedule: Schedule, jobs: Iterable[Job], now: float) -> list[Job]:
    """Return the jobs that have a slot in the same five minutes as one of this schedule's."""
    own = windows(schedule, now)
    return [job for job in jobs if own and not own.isdisjoint(windows(job.policy, now))]


def first_free_offset(schedule: Schedule, taken: set[int], now: float) -> int | None:
    """Return the least delay, in seconds, that moves a schedule out of the `taken` windows."""
    own = sorted(windows(schedule, now))
    # A job is never delayed as far as its own next slot.
    max_shift = min([_MAX_OFFSET // WINDOW, *(b - a for a, b in pairwise(own) if b - a > 6)])
    free = (
        shift for shift in range(max_shift) if not any(window + shift in taken for window in own)
    )
    return next((shift * WINDOW for shift in free), None)


def assign_offsets(jobs: Sequence[Job], ledger: Ledger) -> None:
    """Give each job an offset that puts it in a window of its own, if there is one.

    The ledger remembers the offsets, so a job keeps its time when others come and go.
    """
    now = ledger.history.now()
    movable = {
        f"{job.name} {json.dumps(job.policy.timing())}": job
        for job in sorted(jobs, key=lambda job: job.name)
        if not (job.policy.exact or job.policy.at) and windows(job.policy, now)
    }
    offsets = ledger.jobs.offsets(list(movable))
    if new := [key for key in movable if key not in offsets]:
        keys = {job: key for key, job in movable.items()}
        taken: set[int] = set()

        def take(job: Job, offset: int) -> None:
            taken.update(window + offset // WINDOW for window in windows(job.policy, now))

        for job in jobs:
            if job not in keys or keys[job] in offsets:
                take(job, offsets.get(keys.get(job, ""), 0))
        for key in new:
            offsets[key] = first_free_offset(movable[key].policy, taken, now) or 0
            take(movable[key], offsets[key])
        offsets |= ledger.jobs.settle_offsets({key: offsets[key] for key in new})
    for key, job in movable.items():
        job.policy = job.policy.model_copy(update={"offset": job.policy.offset + offsets[key]})
