"""A step's options, under the names that Celery gives them."""

import math
from typing import Self

from pydantic import NonNegativeInt, model_validator

from duly.config.durations import CENTURY, Duration, TimeLimit
from duly.config.needs import Needs
from duly.graph.retries import RetryPolicy
from duly.graph.semaphores import Count, StartPolicy

DEFAULT_TIME_LIMIT = 15 * 60.0


class StepPolicy(StartPolicy):
    time_limit: TimeLimit | None = None
    soft_time_limit: TimeLimit | None = None
    autoretry_for: tuple[type[BaseException], ...] = ()
    dont_autoretry_for: tuple[type[BaseException], ...] = ()
    max_retries: NonNegativeInt | None = 3
    default_retry_delay: Duration = 180
    retry_backoff: bool | Duration = False
    retry_backoff_max: Duration = 600
    retry_jitter: bool = True
    max_crashes: Count = 5
    threads: bool = False  # a sync step runs in a thread of the process that async steps share
    needs: Needs = ()  # a job that uses the step stays off until these are set

    @model_validator(mode="after")
    def _soft_comes_first(self) -> Self:
        if self.time_limit and (self.soft_time_limit or 0) > self.time_limit:
            raise ValueError("soft_time_limit is later than time_limit. Make it the shorter one")
        return self

    def retry_delay(self, error: BaseException, retries: int) -> float | None:
        """Return the seconds until the next attempt, or None if `error` is final."""
        if not isinstance(error, self.autoretry_for) or isinstance(error, self.dont_autoretry_for):
            return None
        rule = self._retry_policy()
        told = getattr(error, "retry_after", None)
        asked = min(told, CENTURY) if isinstance(told, int | float) and told < math.inf else 0
        return rule.delay(retries, asked) if rule.allows(retries) else None

    def _retry_policy(self) -> RetryPolicy:
        if not self.retry_backoff:
            return RetryPolicy(self.default_retry_delay, factor=1, max_retries=self.max_retries)
        return RetryPolicy(
            self.retry_backoff, 2, self.retry_backoff_max, self.retry_jitter, self.max_retries
        )
