"""Finds a plain cron expression that fires at every slot of a job, for `duly export`.

Each time it fires, duly runs the latest slot unless that has run, so firing too often does no harm.
Where cron cannot say a schedule exactly, it gets the nearest expression that misses no slot.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo

from duly.config.schedules import Schedule
from duly.importers.entry import Unsupported
from duly.importers.zones import YEAR, clock_changes

_SAMPLE = 1500  # more than a day has minutes
_TERM = r"(\*|\d+-[1-9]\d?)(/\d+)?|\d+|[a-z]{3}(-(?!sun)[a-z]{3})?"
_FIELD = rf"({_TERM})(,({_TERM}))*"
_PORTABLE = re.compile(rf"@[a-z]+|(?i:{_FIELD}( {_FIELD}){{4}})")


@dataclass(frozen=True)
class CoveringCron:
    cron: str
    exact: bool  # whether it fires only at slots


def is_portable(schedule: Schedule) -> bool:
    """Whether a schedule is only a cron expression, with none of the extensions."""
    return bool(schedule.cron and not schedule.offset and _PORTABLE.fullmatch(schedule.cron))


def covering(schedule: Schedule, zone: ZoneInfo, now: int) -> CoveringCron:
    """Return five fields that, in `zone`, match the first whole minute of each coming slot."""
    return _covering(Schedule.model_validate(schedule.timing()), zone, now)


@lru_cache(maxsize=4096)
def _covering(schedule: Schedule, zone: ZoneInfo, now: int) -> CoveringCron:
    slots = list(islice(takewhile((now + 8 * YEAR).__gt__, schedule.slots(now)), _SAMPLE))
    minutes = [-(-slot // 60) * 60 for slot in slots]
    if not slots:
        raise Unsupported("it has no slot to come")
    if any(earlier == later for earlier, later in pairwise(minutes)):
        raise Unsupported("it fires more than once a minute")
    times = [datetime.fromtimestamp(minute, zone) for minute in minutes]
    hours, days, months, weekdays = (
        _field({t.hour for t in times}, range(24)),
        _field({t.day for t in times}, range(1, 32)),
        _field({t.month for t in times}, range(1, 13)),
        _field({t.isoweekday() % 7 for t in times}, range(7)),
    )
    # Less than a year shows neither every date nor both sides of a clock change.
    if len(slots) == _SAMPLE and slots[-1] - slots[0] < YEAR:
        days = months = weekdays = "*"
        hours = "*" if clock_changes(zone) or clock_changes(schedule.zone) else hours
    if any(t.fold for t in times):  # cron repeats an hour only for a wildcard
        hours = "*"
    if "*" not in (days, weekdays):  # cron would fire when either matches
        weekdays = "*"
    cron = " ".join([_field({t.minute for t in times}, range(60)), hours, days, months, weekdays])
    if (schedule.every or 0) % 60:  # its minutes drift, so the sample may not show them all
        cron = "* * * * *"
    fires = Schedule(cron=cron, tz=zone.key).slots(minutes[0] - 1)
    return CoveringCron(cron, exact=list(islice(fires, len(slots))) == slots)


def _field(values: set[int], every: range) -> str:
    if values == set(every):
        return "*"
    step = min(values - {0}, default=0)
    if len(every) == 60 and len(values) > 2 and values == set(every[::step]):
        return f"*/{step}"
    starts = sorted(value for value in values if value - 1 not in values)
    ends = sorted(value for value in values if value + 1 not in values)
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True))
