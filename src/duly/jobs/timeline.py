"""When jobs are due over some days, and which of them are due together."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise, takewhile

from duly.config.schedules import Schedule
from duly.jobs.job import Job
from duly.jobs.stagger import WINDOW

_HOURLY = 25  # an hourly job's slots in the longest day


@dataclass
class Track:
    name: str
    slots: list[int]
    # For a job that is more frequent than hourly: the spans of hours in which it is due.
    bands: list[tuple[int, int]]


@dataclass
class Timeline:
    tracks: list[Track]
    collisions: dict[int, list[str]]  # by the start of a five-minute window: the jobs due in it

    def collides(self, slot: int) -> bool:
        return slot - slot % WINDOW in self.collisions


def timeline(jobs: Sequence[Job], midnights: Sequence[int]) -> Timeline:
    """Lay out the days between `midnights`. A job more frequent than hourly collides with nothing."""
    tracks, windows = [], dict[int, list[str]]()
    for job in jobs:
        clock, track = json.dumps(job.policy.timing()), Track(job.name, [], [])
        for start, end in pairwise(midnights):
            slots, bands = _day(clock, start, end)
            track.slots += slots
            track.bands += bands
        for window in {slot - slot % WINDOW for slot in track.slots}:
            windows.setdefault(window, []).append(job.name)
        tracks += [track] if track.slots or track.bands else []
    return Timeline(tracks, {at: names for at, names in sorted(windows.items()) if names[1:]})


@lru_cache(maxsize=4096)
def _day(clock: str, start: int, end: int) -> tuple[list[int], list[tuple[int, int]]]:
    schedule = Schedule.model_validate_json(clock)
    slots = list(islice(takewhile(end.__gt__, schedule.slots(start - 1)), _HOURLY + 1))
    if sum(b - a < 3600 for a, b in pairwise(slots)) <= 1:
        return slots, []
    bands: list[tuple[int, int]] = []
    slot = slots[0]
    while slot < end:
        hour = slot - (slot - start) % 3600
        first = bands.pop()[0] if bands and bands[-1][1] == hour else hour
        bands.append((first, min(hour + 3600, end)))
        slot = next(schedule.slots(hour + 3599), end)
    return [], bands
