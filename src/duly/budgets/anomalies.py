"""Signs that a job's spending has gone wrong, for `duly costs` to flag.

A plug-in adds its own with a function, which its `anomalies.py` lists in `ANOMALY_FINDERS`. That is
given a job, and what the job spent on each day of the report.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import combinations, islice, pairwise, takewhile
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from duly.budgets.accounts import Day
from duly.config.durations import midnight
from duly.operations.formatting import dollars
from duly.plugins import ExtensionPoint

if TYPE_CHECKING:  # it would bring Celery into the start-up of `duly status`
    from duly.jobs.extensions import JobDefinition

# Growth is steady if, over the last days with runs, nearly every later day costs more than every
# earlier one, the rise is large enough to matter, and no single jump accounts for it.
_MIN_DAYS, _MAX_DAYS, _MIN_RISING_SHARE, _MIN_GROWTH, _MAX_JUMP_SHARE = 5, 7, 0.9, 1.25, 0.7


@dataclass
class Anomaly:
    name: str  # of the job or flow
    kind: str  # one word, such as "frequency" or "growth"
    message: str  # a sentence without its subject, which is the name


AnomalyFinder = Callable[["JobDefinition", dict[date, Day]], Anomaly | None]
_finders = ExtensionPoint[AnomalyFinder]("anomalies", "ANOMALY_FINDERS")


def find(
    name: str, job: JobDefinition | None, past: dict[date, Day], period: list[date], zone: ZoneInfo
) -> Iterator[Anomaly]:
    days = {day: past[day] for day in period if day in past}
    if job:
        if message := _too_often(job, days, zone):
            yield Anomaly(name, "frequency", message)
        yield from filter(None, (finder(job, days) for finder in _finders.items))
    if days and (message := _steady_growth(past)):
        yield Anomaly(name, "growth", message)


def _too_often(job: JobDefinition, days: dict[date, Day], zone: ZoneInfo) -> str | None:
    """Only runs that no slot started count as extra, so catching up on a later day is not flagged."""
    extras, cost = {}, 0.0
    suspects = {day: spent for day, spent in days.items() if spent.unscheduled}
    for day, spent in suspects.items() if job.policy.is_scheduled else ():
        start, end = midnight(day, zone), midnight(day + timedelta(1), zone)
        slots = islice(takewhile(end.__gt__, job.policy.slots(start - 1)), spent.runs)
        if extra := min(spent.unscheduled, spent.runs - len(list(slots))):
            extras[day] = extra
            cost += extra * spent.total.spent / (spent.runs + spent.samples)
    if not extras:
        return None
    when = ", ".join(f"{count} on {day}" for day, count in extras.items())
    price = f", for about {dollars(cost)}" if cost else ""
    return f"ran more often than scheduled: extra runs {when}{price}"


def _steady_growth(past: dict[date, Day]) -> str | None:
    costs = [
        cost / spent.runs
        for _, spent in sorted(past.items())
        if spent.runs and not (spent.samples or spent.total.reserved) and (cost := spent.total.cost)
    ][-_MAX_DAYS:]
    if len(costs) < _MIN_DAYS or costs[-1] < _MIN_GROWTH * costs[0]:
        return None
    rising = [later > earlier for earlier, later in combinations(costs, 2)]
    jump = max(later - earlier for earlier, later in pairwise(costs))
    if sum(rising) < _MIN_RISING_SHARE * len(rising) or jump > _MAX_JUMP_SHARE * (
        costs[-1] - costs[0]
    ):
        return None
    return (
        f"grows steadily dearer: from {dollars(costs[0])} to {dollars(costs[-1])} a run, over its "
        f"last {len(costs)} days with runs"
    )
