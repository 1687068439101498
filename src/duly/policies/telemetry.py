"""What `policies/` says about monitoring. Addresses come from each service's usual variables."""

from pydantic import Field

from duly.policies.base import Policy


class Sentry(Policy):
    crons: bool = True  # a monitor for each scheduled job


class TelemetrySettings(Policy):
    sentry: Sentry = Field(default_factory=Sentry)
