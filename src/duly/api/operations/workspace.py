"""What is about the whole workspace: its health and its costs."""

from typing import Annotated

from pydantic import Field

from duly.api.caller import Caller
from duly.api.operation import operation
from duly.budgets import costs
from duly.jobs import health


@operation("GET", "/health", "read", whole=True)
def get_health(caller: Caller) -> health.Health:
    """Say whether workers and a scheduler are running, and which jobs are in trouble, and why."""
    return health.health(caller.ledger)


@operation("GET", "/costs", "read", whole=True)
def get_costs(
    caller: Caller, days: Annotated[int, Field(ge=1, le=200, description="To today.")] = 7
) -> costs.Costs:
    """Say what was spent on models, by job and by day. A cost of null is unknown, and not free."""
    return costs.costs(caller.deployment, days)
