"""What a job's author expects of a run, for `duly simulate` to go by until there is history."""

from typing import Annotated

from pydantic import Field

from duly.policies.base import Policy
from duly.policies.budgets import Amount
from duly.policies.durations import Duration


class Estimate(Policy):
    takes: Duration | None = None
    cost: Amount | None = None  # US dollars
    idle: Annotated[float, Field(ge=0, le=1)] = 0  # the share of runs that find no work
