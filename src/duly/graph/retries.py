"""When to try again. Steps, jobs' failure policies, deliveries and restarts all go by this."""

import math
import random
from dataclasses import dataclass

_GROWS_FOR = 100  # retries, after which a delay stays as it is, and cannot overflow


@dataclass(frozen=True)
class RetryPolicy:
    """Exponential backoff. Lengths of time are seconds."""

    first_delay: float
    factor: float = 2
    max_delay: float = math.inf
    jitter: bool = False  # wait for a random part of each delay
    max_retries: int | None = None

    def allows(self, retries: int) -> bool:
        """Whether another try may follow, after so many retries."""
        return self.max_retries is None or retries < self.max_retries

    def delay(self, retries: int, retry_after: float = 0) -> float:
        """Return the wait before the next try. It is never under what a service has asked for."""
        delay = min(
            self.first_delay * float(self.factor) ** min(retries, _GROWS_FOR), self.max_delay
        )
        return max(random.uniform(0, delay) if self.jitter else delay, retry_after)

    def delays(self, retries: int) -> list[int]:
        """Return the waits for a script, in milliseconds. Any later wait is the same as the last."""
        waits = (round(1000 * self.delay(retry)) for retry in range(min(retries, _GROWS_FOR + 1)))
        return list(dict.fromkeys(waits))
