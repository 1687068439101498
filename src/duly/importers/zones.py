"""The daylight saving changes of the coming year, which schedulers handle differently."""

import time
from datetime import datetime, timedelta
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

from duly.config.schedules import Schedule
from duly.errors import DefinitionError

YEAR = 366 * 86_400


@cache
def clock_changes(zone: ZoneInfo) -> list[tuple[float, float]]:
    """Return what the clock shows just before and just after each change, as if it were UTC."""
    now = int(time.time()) // 3600 * 3600
    offsets = ((at, _offset(zone, at)) for at in range(now, now + YEAR, 1800))
    return [(at + old, at + new) for (_, old), (at, new) in pairwise(offsets) if old != new]


def have_same_offsets(one: ZoneInfo, other: ZoneInfo) -> bool:
    now = time.time()
    return _offset(one, now) == _offset(other, now) and clock_changes(one) == clock_changes(other)


@cache
def meets_clock_change(cron: str, tz: str) -> bool:
    """Whether one of an expression's times of day is skipped or repeated."""
    daily = cron if cron.startswith("@") else " ".join([*cron.split()[:-3], "* * *"])
    try:
        zone, wall = Schedule.parse({"tz": tz}).zone, Schedule.parse({"cron": daily})
    except DefinitionError:  # which is reported when the whole job is checked
        return False
    return any(next(wall.slots(min(span) - 1)) < max(span) for span in clock_changes(zone))


def _offset(zone: ZoneInfo, at: float) -> float:
    return (datetime.fromtimestamp(at, zone).utcoffset() or timedelta()).total_seconds()
