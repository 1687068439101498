"""A step's options, under the names that Celery gives them."""

import math
import random
from typing import Self

from pydantic import NonNegativeInt, model_validator

from duly.policies.durations import CENTURY, Duration, TimeLimit
from duly.policies.gates import Admission, Count
from duly.policies.needs import Needs

DEFAULT_TIME_LIMIT = 15 * 60.0


class StepPolicy(Admission):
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
        if self.max_retries is not None and retries >= self.max_retries:
            return None
        told = getattr(error, "retry_after", None)  # what a service has asked for
        asked = min(told, CENTURY) if isinstance(told, int | float) and told < math.inf else 0
        return max(self._backoff(retries), asked)

    def _backoff(self, retries: int) -> float:
        if not self.retry_backoff:
            return self.default_retry_delay
        ceiling = min(self.retry_backoff * 2.0 ** min(retries, 64), self.retry_backoff_max)
        return random.uniform(0, ceiling) if self.retry_jitter else ceiling
