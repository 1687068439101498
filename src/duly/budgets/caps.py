"""Which jobs have reached a cap, and so get no more calls until its period ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from duly.budgets.accounts import WORKSPACE, Accounts, Unit
from duly.budgets.settings import BudgetOptions, BudgetSettings
from duly.jobs.current import job_registry
from duly.operations.deployment import Deployment


@dataclass
class Reached:
    job: str | None  # none for the workspace's own cap
    period: str
    unit: Unit
    limit: float


def reached(deployment: Deployment) -> Iterator[Reached]:
    registry, ledger = job_registry(deployment), deployment.ledger
    budgets = {name: job.policy.of(BudgetOptions).budget for name, job in registry.jobs.items()}
    budgets[WORKSPACE] = registry.settings.of(BudgetSettings).budget
    today = datetime.fromtimestamp(ledger.history.now(), ZoneInfo(registry.settings.tz)).date()
    for owner, budget in sorted(budgets.items()):
        for option, limit in budget.caps().items() if budget else ():
            period, _, tokens = option.partition("_")
            unit: Unit = "unpriced" if tokens else "usd"
            if period != "run" and Accounts(ledger).has_reached(owner, today, period, unit, limit):
                yield Reached(owner or None, period, unit, limit)
