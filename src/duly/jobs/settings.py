"""What `policies/` says about jobs: failure policies, staggering and the watchdog."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from duly.config.base import ConfigModel
from duly.config.durations import Duration, TimeLimit
from duly.config.settings import Settings
from duly.errors import DefinitionError, suggest
from duly.graph.retries import RetryPolicy
from duly.jobs.health_records import LATE_AFTER
from duly.ledger.records import RetrySpec


class FailurePolicy(ConfigModel):
    """What follows when a step of a job has failed, after any retries of its own."""

    tries: PositiveInt = 1
    delay: Duration = 60
    backoff: Annotated[float, Field(ge=1, le=100)] = 2
    then: Literal["next", "alert", "review"] = "next"
    """What follows the last try."""

    def retry_spec(self) -> RetrySpec | None:
        delays = RetryPolicy(self.delay, self.backoff, max_delay=86_400).delays(self.tries - 1)
        return {"tries": self.tries, "delays": delays} if delays else None


_BUILT_IN: dict[str, dict[str, object]] = {
    "next": {},
    "retry": {"tries": 3, "then": "alert"},
    "review": {"then": "review"},
}


class WatchdogOptions(ConfigModel):
    late_after: TimeLimit = LATE_AFTER
    """How long stuck work waits before its job is overdue."""
    ping: Annotated[str, Field(pattern=r"^https?://")] | None = None
    """A URL to fetch while all is well, for a dead-man's switch."""
    every: TimeLimit = 60
    """How often to fetch it."""


class JobSettings(Settings):
    stagger: bool = False
    """Delays each job to five minutes of its own.

    A job is delayed by up to 12 hours, never as far as its next slot, and keeps its delay as others
    come and go. Jobs more frequent than hourly stay where they are.
    """
    on_failure: dict[str, FailurePolicy] = {}
    """Failure policies of your own."""
    watchdog: WatchdogOptions = Field(default_factory=WatchdogOptions)
    """How stopped jobs are noticed."""

    def failure_policy(self, name: str) -> FailurePolicy:
        if name not in (known := {*self.on_failure, *_BUILT_IN}):
            raise DefinitionError(f"on_failure = {name!r} names no policy.{suggest(name, known)}")
        return self.on_failure.get(name) or FailurePolicy.parse(_BUILT_IN[name])


SETTINGS = [JobSettings]
