"""Cron expressions, with Vixie cron's meaning.

cronsim finds the wall-clock times that match. Turning them into instants is done here, because
given a zone it loses and invents times where the clock changes by half an hour, or at midnight.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from duly.errors import suggest

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


@lru_cache(maxsize=4096)
def check(text: str) -> str:
    """Return an expression with its spacing tidied. Raise ValueError if it could never fire."""
    text = " ".join(text.split())
    if text.startswith("@") and text.lower() not in _MACROS:
        raise ValueError(f"it names no times.{suggest(text, _MACROS)}".rstrip("."))
    try:
        next(CronSim(normalize(text), datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(
            f"{str(error).lower()}, or it could never fire. Write minute, hour, day of month, "
            'month and day of week, as in "30 6 * * 1-5"; a sixth field, for seconds, goes first'
        ) from None
    except StopIteration:
        raise ValueError("no date matches it, so it would never fire") from None
    return text


@lru_cache(maxsize=4096)
def in_words(text: str) -> str:
    return CronSim(normalize(text), datetime.now(UTC)).explain()


def instants(text: str, zone: ZoneInfo, after: float) -> Iterator[int]:
    """Yield the instants that match, in order, from shortly before `after`. Some may repeat.

    A fixed time comes once: the first time round, or as the clock jumps over it. An expression with
    a star for its minute or hour follows real time, through a repeated hour twice.
    """
    expression = normalize(text)
    wildcard = any(field.startswith("*") for field in expression.split()[-5:-3])
    start = datetime.fromtimestamp(after, zone).replace(tzinfo=None, fold=0)
    first, second = _folds(start, zone)
    repeats: deque[int] = deque()
    # Inside a repeated hour, wall-clock times that have passed are yet to come again.
    for wall in CronSim(expression, start - timedelta(seconds=second - first)):
        first, second = _folds(wall, zone)
        while repeats and repeats[0] < first:
            yield repeats.popleft()
        if first <= second:
            yield first
            repeats += [second] if wildcard and first < second else []
        elif not wildcard:
            yield _clock_change(zone, second, first)


def _folds(wall: datetime, zone: ZoneInfo) -> tuple[int, int]:
    """Return a local time's instants at fold 0 and 1. They are reversed for a skipped time."""
    local = wall.replace(tzinfo=zone)
    return int(local.timestamp()), int(local.replace(fold=1).timestamp())


def _clock_change(zone: ZoneInfo, before: int, after: int) -> int:
    """Return the instant between these two at which the clock went forward."""
    span, old = range(before, after + 1), datetime.fromtimestamp(before, zone).utcoffset()
    return span[
        bisect_left(span, True, key=lambda at: datetime.fromtimestamp(at, zone).utcoffset() != old)
    ]


@lru_cache(maxsize=4096)
def normalize(text: str) -> str:
    """Rewrite it for cronsim, which has no macros, and takes Sunday at the end of a range only as 7."""
    *fields, days = _MACROS.get(text.lower(), text).split() or [""]
    return " ".join([*fields, re.sub(r"(?i)\b(?!(?:0|sun)-)(\w+)-(?:0|sun)\b", r"\1-7", days)])
