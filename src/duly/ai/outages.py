"""Waits out a provider's outage for as long as the step's time limit, counted from its first failure."""

from duly.ai.errors import ModelUnavailable
from duly.graph.retries import RetryPolicy
from duly.secrets import storable
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_attempt

_SINCE = "unavailable since"  # a checkpoint
_RETRY = RetryPolicy(first_delay=10, max_delay=120, jitter=True)
_MIN_DELAY = 5  # seconds


def snooze_while_allowed(error: ModelUnavailable, time_limit: float) -> None:
    """Put the step off if its own retries are used up and time remains. This blocks."""
    attempt = current_attempt()
    claim, client = attempt.claim, attempt.context.client
    now = attempt.context.ledger.history.now()
    if not claim.retries:  # also after `duly retry`, which so gives it the whole time again
        client.checkpoint(claim, _SINCE, str(now).encode())
    if attempt.definition.policy.retry_delay(error, claim.retries) is not None:
        return
    left = float(client.read_checkpoint(claim, _SINCE) or 0) + time_limit - now
    if left > 0:
        delay = min(_RETRY.delay(claim.attempt, _MIN_DELAY), left)
        reason = f"waiting to retry: {storable(str(error), 400)}"
        raise EndAttempt(outcome="snooze", reason=reason, delay=round(delay * 1000) + 1)
