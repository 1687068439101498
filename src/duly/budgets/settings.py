"""Budgets: the most that a run, a job or the workspace may spend."""

import math
from typing import Annotated

from pydantic import Field

from duly.config.base import ConfigModel
from duly.config.settings import Settings
from duly.jobs.policy import JobPolicy

Amount = Annotated[float, Field(ge=0, strict=True)]  # TOML's `inf` lifts a cap


class Budget(ConfigModel):
    """US dollars, and tokens for the models that have no price. Periods follow the calendar."""

    run: Amount | None = None
    day: Amount | None = None
    week: Amount | None = None
    month: Amount | None = None
    run_tokens: Amount | None = None
    day_tokens: Amount | None = None

    def caps(self) -> dict[str, float]:
        return {name: cap for name, cap in self if cap is not None and math.isfinite(cap)}


class WorkspaceBudget(Budget):
    run: Amount | None = 10
    day: Amount | None = 25
    run_tokens: Amount | None = 10_000_000
    day_tokens: Amount | None = 25_000_000


class BudgetSettings(Settings):
    budget: WorkspaceBudget = Field(default_factory=WorkspaceBudget)
    """Caps on the workspace's spend, in dollars or tokens. `inf` lifts one.

    Days, weeks (from Monday) and months follow the calendar in the workspace's zone. The token caps
    count only the models that have no price.
    """


class BudgetOptions(JobPolicy):
    budget: Budget | None = None
    """Caps on its spend, in dollars or tokens.

    Its `run` replaces the workspace's, and its other caps apply as well as the workspace's. A cap
    that it does not set is its flow's.
    """


SETTINGS, JOB_OPTIONS = [BudgetSettings], [BudgetOptions]
