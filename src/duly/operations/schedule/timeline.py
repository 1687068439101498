"""When jobs are due over some days, and which of them are due together."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo

from duly.jobs.job import Job
from duly.jobs.stagger import WINDOW
from duly.policies.schedules import Schedule
from duly.policies.settings import Settings

_HOURLY = 25  # slots in the longest day


@dataclass
class Track:
    name: str
    slots: list[int]
    bands: list[
        tuple[int, int]
    ]  # the hours in which a job that is more frequent than hourly is due


@dataclass
class Timeline:
    tracks: list[Track]
    collisions: dict[int, list[str]]  # the start of five minutes -> the jobs that share them

    def collides(self, slot: int) -> bool:
        return slot - slot % WINDOW in self.collisions


def timeline(jobs: Sequence[Job], midnights: Sequence[int]) -> Timeline:
    """As for staggering, a job that is more frequent than hourly collides with nothing."""
    tracks, windows = [], dict[int, list[str]]()
    for job in jobs:
        clock, track = json.dumps(job.policy.clock()), Track(job.name, [], [])
        for start, end in pairwise(midnights):
            slots, bands = _day(clock, start, end)
            track.slots += slots
            track.bands += bands
        for window in {slot - slot % WINDOW for slot in track.slots}:
            windows.setdefault(window, []).append(job.name)
        tracks += [track] if track.slots or track.bands else []
    return Timeline(tracks, {at: names for at, names in sorted(windows.items()) if names[1:]})


def quiet_hours(settings: Settings, start: int, end: int) -> list[tuple[float, float]]:
    """Return the spans, between two instants, in which messages to people are held."""
    if not (quiet := settings.quiet):
        return []
    zone = ZoneInfo(quiet.tz or settings.tz)
    first = datetime.fromtimestamp(start, zone).date()
    days = (first + timedelta(n) for n in range(-1, (end - start) // 86_400 + 2))
    starts = (datetime.combine(day, quiet.start, zone).timestamp() for day in days)
    spans = ((at, quiet.ends(at, settings.tz)) for at in starts if at < end)
    return [
        (max(a, start), min(b.timestamp(), end)) for a, b in spans if b and b.timestamp() > start
    ]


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
