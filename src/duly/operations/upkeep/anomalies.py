"""The three ways in which a job's spending goes wrong unnoticed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import combinations, islice, pairwise, takewhile
from typing import TYPE_CHECKING, Literal
from zoneinfo import ZoneInfo

from duly.ledger.spend import Day, midnight
from duly.policies.budgets import dollars

if TYPE_CHECKING:
    from duly.jobs.job import Job

# Growth is steady if, over the last days with runs, nearly every later day is dearer than every
# earlier one, the rise is large enough to matter, and no single jump accounts for it.
_FEWEST_DAYS, _MOST_DAYS, _RISING, _GROWTH, _JUMP = 5, 7, 0.9, 1.25, 0.7


@dataclass
class Anomaly:
    name: str
    kind: Literal["frequency", "model", "growth"]
    message: str


def find(
    name: str, job: Job | None, past: dict[date, Day], period: list[date], zone: ZoneInfo
) -> Iterator[Anomaly]:
    days = {day: past[day] for day in period if day in past}
    if job and (message := _too_often(job, days, zone)):
        yield Anomaly(name, "frequency", message)
    if job and (message := _other_model(job, days)):
        yield Anomaly(name, "model", message)
    if days and (message := _dearer(past)):
        yield Anomaly(name, "growth", message)


def _too_often(job: Job, days: dict[date, Day], zone: ZoneInfo) -> str | None:
    """A slot's run is never one too many, even if it was caught up on a later day."""
    extras, cost = {}, 0.0
    suspects = {day: spent for day, spent in days.items() if spent.unscheduled}
    for day, spent in suspects.items() if job.policy.is_scheduled else ():
        start, end = midnight(day, zone), midnight(day + timedelta(1), zone)
        slots = islice(takewhile(end.__gt__, job.policy.slots(start - 1)), spent.runs)
        if extra := min(spent.unscheduled, spent.runs - len(list(slots))):
            extras[day] = extra
            cost += extra * spent.total.usd / (spent.runs + spent.samples)
    if not extras:
        return None
    when = ", ".join(f"{count} on {day}" for day, count in extras.items())
    price = f", for about {dollars(cost)}" if cost else ""
    return f"ran more often than scheduled: extra runs {when}{price}"


def _other_model(job: Job, days: dict[date, Day]) -> str | None:
    from duly.agents.prompts import tier_of

    policy = job.policy
    if not (policy.prompt or policy.prompt_file) or not (tier := tier_of(policy, job.settings)):
        return None
    days = {day: x for day, x in days.items() if not x.samples}  # a trial's spend is mixed in
    used = {model for day in days.values() for model in day.models if "/" in model}
    if policy.runner == "duly":
        others = used - set(tier.models)
    else:  # it reports full names for aliases, and Claude Code does its own chores with Haiku
        meant = [*map(_bare, tier.models), *["haiku"] * (policy.runner == "claude")]
        others = {model for model in used if not any(name in _bare(model) for name in meant)}
    if not others:
        return None
    cost = sum(day.models[x].usd for day in days.values() for x in others & set(day.models))
    own = f"its tier {policy.model or 'data'!r}" if tier.model != policy.model else tier.model
    price = f", for {dollars(cost)}" if cost else ""
    return f"used {', '.join(sorted(others))} in place of {own}{price}"


def _bare(model: str) -> str:
    return model.rpartition("/")[2].lower().replace(".", "-")


def _dearer(past: dict[date, Day]) -> str | None:
    costs = [
        cost / spent.runs
        for _, spent in sorted(past.items())
        if spent.runs and not spent.samples and (cost := spent.total.cost)
    ][-_MOST_DAYS:]
    if len(costs) < _FEWEST_DAYS or costs[-1] < _GROWTH * costs[0]:
        return None
    rising = [later > earlier for earlier, later in combinations(costs, 2)]
    jump = max(later - earlier for earlier, later in pairwise(costs))
    if sum(rising) < _RISING * len(rising) or jump > _JUMP * (costs[-1] - costs[0]):
        return None
    return (
        f"grows steadily dearer: from {dollars(costs[0])} to {dollars(costs[-1])} a run, over its "
        f"last {len(costs)} days with runs"
    )
