"""Home reports a budget of the workspace that is spent, or nearly."""

from collections.abc import Iterator
from contextlib import suppress

from duly.budgets import costs
from duly.errors import UsageError
from duly.operations.attention import Problem
from duly.operations.deployment import Deployment
from duly.operations.formatting import cost_text

_NEARLY = 0.8


def _check(deployment: Deployment) -> Iterator[Problem]:
    with suppress(UsageError):  # policies that cannot be read are reported with the jobs
        for budget in costs.budgets(deployment):
            if budget.known_usd and budget.known_usd >= _NEARLY * budget.limit_usd:
                how = "spent" if budget.known_usd >= budget.limit_usd else "nearly spent"
                used = f"{cost_text(budget.known_usd)} of {cost_text(budget.limit_usd)}"
                yield Problem("missed", f"The {budget.period}'s budget is {how}", used, "/costs")


CHECKS = [_check]
