"""What `policies/` says about monitoring. Addresses come from each service's usual variables."""

from pydantic import Field

from duly.config.base import ConfigModel
from duly.config.settings import Settings


class Sentry(ConfigModel):
    crons: bool = True  # a monitor for each scheduled job


class TelemetrySettings(Settings):
    sentry: Sentry = Field(default_factory=Sentry)
    """Whether Sentry gets a monitor for each scheduled job."""


SETTINGS = [TelemetrySettings]
