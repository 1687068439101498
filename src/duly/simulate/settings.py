"""What a job's author expects of a run, for `duly simulate` to go by until there is history."""

from typing import Annotated

from pydantic import Field

from duly.budgets.settings import Amount
from duly.config.base import ConfigModel
from duly.config.durations import Duration
from duly.jobs.policy import JobPolicy


class Estimate(ConfigModel):
    takes: Duration | None = None
    """A run's time. Without it a step takes 2 s, a model 30 s, and an `each` has three items."""
    cost: Amount | None = None
    """A run's dollars. Without it a call pays for its prompt and 4,000 tokens in, and 1,000 out."""
    idle: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of runs that find no work."""


class EstimateOptions(JobPolicy):
    estimate: Estimate | None = None
    """A run's time, dollars and chance of finding no work, for `duly simulate`."""


JOB_OPTIONS = [EstimateOptions]
