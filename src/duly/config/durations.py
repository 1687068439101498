"""Lengths of time: seconds, a timedelta, or text such as "90s", "15m" and "1h30m"."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1, "ms": 0.001}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|[wdhms])\s*"
CENTURY = 100 * 365 * 86_400
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (1000, 9999))


def seconds(value: object) -> float:
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value  # an int may be too large for a float
    elif isinstance(value, str) and re.fullmatch(rf"\s*(?:{_PART})+", value):
        total = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, value))
    else:
        raise ValueError('write a length of time such as "30s", "15m", "1h30m" or "2d"')
    if not 0 <= total <= CENTURY:
        raise ValueError("a length of time must be between zero and a hundred years")
    return float(total)


def instant(value: datetime | str) -> float:
    """Return seconds since the epoch. A time without a zone is UTC, as it is for Celery."""
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    # datetime.max and .min stand for never and always, but overflow when they are shown in a zone.
    return min(max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), _EARLIEST), _LATEST)


def midnight(day: date, zone: ZoneInfo) -> int:
    """Return when a day begins, in seconds since the epoch."""
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp())


def in_words(total: float) -> str:
    """Write seconds as `seconds` reads them: 5400 is "1h30m"."""
    parts, total = [], round(total, 3)
    for unit in "dhm":
        amount, total = divmod(total, _SECONDS[unit])
        parts += [f"{amount:.0f}{unit}"] if amount else []
    return "".join(parts) + (f"{total:.3g}s" if total or not parts else "")


Duration = Annotated[float, BeforeValidator(seconds)]
TimeLimit = Annotated[Duration, Field(gt=0)]
