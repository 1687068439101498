"""Budgets: the most that a run, a job or the workspace may spend."""

import math
from typing import Annotated

from pydantic import Field

from duly.policies.base import Policy

Amount = Annotated[float, Field(ge=0, strict=True)]  # TOML's `inf` lifts a cap


class Budget(Policy):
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


def dollars(amount: float) -> str:
    """Write an amount in cents, or more finely where that would hide it."""
    places = 2 if amount >= 0.1 or amount <= 0 else 1 - math.floor(math.log10(amount))
    return f"${amount:,.{places}f}"
