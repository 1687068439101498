"""`duly costs`: what was spent, by whom, and what looks wrong. It reads the ledger and calls no model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

from duly.budgets import anomalies, tagged
from duly.budgets.accounts import WORKSPACE, Accounts, Day, UnderWay
from duly.budgets.anomalies import Anomaly
from duly.budgets.settings import BudgetOptions, BudgetSettings
from duly.config.durations import midnight
from duly.jobs.current import job_registry
from duly.ledger.spend import Total
from duly.operations.deployment import Deployment

_MIN_HISTORY_DAYS = 42  # so that a weekly job has a trend too


class _Amounts:
    cost_usd: float | None
    reserved_usd: float

    @property
    def spent_usd(self) -> float | None:
        """The most that has been spent, without what is only reserved."""
        return self.cost_usd and round(self.cost_usd - self.reserved_usd, 9)


@dataclass
class Spender(_Amounts):
    name: str
    cost_usd: float | None  # None if any of it has no price
    known_usd: float  # less than that if a call has had no answer
    share: float | None  # of the known total
    models: list[str]  # the most expensive first
    runs: int  # that spent anything
    calls: int
    tokens: int
    unpriced_tokens: int
    trend: float | None  # against the period before: 0.25 is a quarter more
    skipped: int  # runs that found no work, and spent nothing
    saved_usd: float | None  # what those would have cost at its average
    cache_saving_usd: float
    batch_saving_usd: float
    reserved_usd: float  # the part of `cost_usd` that is the worst case of calls under way

    @property
    def all_saved_usd(self) -> float:
        return (self.saved_usd or 0) + self.cache_saving_usd + self.batch_saving_usd


@dataclass
class DayCost(_Amounts):
    day: date
    cost_usd: float | None
    known_usd: float
    reserved_usd: float


@dataclass
class BudgetView:
    period: str
    limit_usd: float
    known_usd: float


@dataclass
class Costs(_Amounts):
    first_day: date
    last_day: date
    tz: str
    cost_usd: float | None
    known_usd: float
    unpriced_tokens: int
    unconfirmed_usd: float  # the worst case of the calls that have had no answer
    reserved_usd: float  # the part of that whose calls are still under way
    trend: float | None
    skipped: int
    saved_usd: float  # by those
    cache_saving_usd: float
    batch_saving_usd: float
    spenders: list[Spender]
    days: list[DayCost]
    budgets: list[BudgetView]  # the workspace's
    anomalies: list[Anomaly]


def costs(deployment: Deployment, days: int = 7, tags: Sequence[tuple[str, str]] = ()) -> Costs:
    """Report on today and the days before it, in the workspace's zone.

    With `tags` it counts only the runs that have them all, and leaves out what is known only by name.
    """
    registry, ledger = job_registry(deployment), deployment.ledger
    zone, now = ZoneInfo(registry.settings.tz), ledger.history.now()
    today = datetime.fromtimestamp(now, zone).date()
    known = [today - timedelta(back) for back in reversed(range(max(2 * days, _MIN_HISTORY_DAYS)))]
    period, before = known[-days:], known[-2 * days : -days]
    if tags:
        history, under_way = tagged.days(ledger, tags, before[0], zone)
    else:
        history, under_way = Accounts(ledger).days(known), Accounts(ledger).under_way()
    _mark_reserved(history, under_way)
    totals = {name: _total(past, period) for name, past in history.items()}
    total = sum(totals.values(), Total())
    names = [] if tags else sorted(history)
    skips = Counter(ledger.history.skips(names, midnight(period[0], zone)))
    spenders = [
        _spender(name, past, period, before, total, skips[name])
        for name, past in history.items()
        if totals[name].calls or skips[name]
    ]
    daily = {day: Total.sum(x[day].total for x in history.values() if day in x) for day in period}
    return Costs(
        period[0],
        today,
        zone.key,
        total.cost,
        total.known,
        total.unpriced,
        round(total.unconfirmed, 9),
        round(total.reserved, 9),
        _trend(total, sum((_total(past, before) for past in history.values()), Total())),
        sum(spender.skipped for spender in spenders),
        round(sum(spender.saved_usd or 0 for spender in spenders), 9),
        round(total.cache_saving, 9),
        round(total.batch_saving, 9),
        sorted(spenders, key=lambda x: (-x.known_usd, -x.unpriced_tokens, x.name)),
        [DayCost(day, x.cost, x.known, round(x.reserved, 9)) for day, x in daily.items()],
        [] if tags else budgets(deployment),
        [
            anomaly
            for name in names
            for anomaly in anomalies.find(
                name, registry.jobs.get(name), history[name], period, zone
            )
        ],
    )


def _mark_reserved(history: dict[str, dict[date, Day]], calls: list[UnderWay]) -> None:
    """Replace the days that have these calls, since the ledger shares them between its readers."""
    for call in calls:
        day = history.get(call.name, {}).get(call.day)
        if day and (line := day.models.get(call.model)):
            line = replace(line, reserved=min(line.reserved + call.usd, line.unconfirmed))
            history[call.name][call.day] = replace(day, models=day.models | {call.model: line})


def _spender(
    name: str,
    past: dict[date, Day],
    period: list[date],
    before: list[date],
    whole: Total,
    skips: int,
) -> Spender:
    days, total = [past[day] for day in period if day in past], _total(past, period)
    by_model: dict[str, float] = {}
    for model, spent in (line for day in days for line in day.models.items()):
        by_model[model] = by_model.get(model, 0) + spent.spent
    runs = sum(day.runs for day in days)
    # A job that found no work at all in these days is judged by its earlier runs.
    basis = days if runs else list(past.values())
    paid, count = Total.sum(day.total for day in basis), sum(x.runs for x in basis)
    return Spender(
        name,
        total.cost,
        total.known,
        total.spent / whole.spent if whole.spent and (total.spent or not total.unpriced) else None,
        sorted(by_model, key=lambda model: -by_model[model]),
        runs + sum(day.samples for day in days),
        total.calls,
        total.tokens,
        total.unpriced,
        _trend(total, _total(past, before)),
        skips,
        round(skips * paid.spent / count, 9) if count and not paid.unpriced else None,
        round(total.cache_saving, 9),
        round(total.batch_saving, 9),
        round(total.reserved, 9),
    )


def _total(past: dict[date, Day], days: list[date]) -> Total:
    return Total.sum(past[day].total for day in days if day in past)


def _trend(now: Total, before: Total) -> float | None:
    is_priced = not (now.unpriced or before.unpriced)
    return now.spent / before.spent - 1 if before.spent and is_priced else None


def budgets(deployment: Deployment, job: str | None = None) -> list[BudgetView]:
    """Return how much is used of a job's budgets, or of the workspace's."""
    registry, ledger = job_registry(deployment), deployment.ledger
    budget = (
        registry.get(job).policy.of(BudgetOptions).budget
        if job
        else registry.settings.of(BudgetSettings).budget
    )
    if not budget:
        return []
    today = datetime.fromtimestamp(ledger.history.now(), ZoneInfo(registry.settings.tz)).date()
    caps, spent = budget.caps(), Accounts(ledger).so_far(job or WORKSPACE, today)
    return [BudgetView(x, caps[x], round(total.usd, 9)) for x, total in spent.items() if x in caps]
