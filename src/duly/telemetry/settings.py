"""What `policies/` says about monitoring. Addresses come from each service's usual variables."""

from pydantic import Field

from duly.config.base import ConfigModel
from duly.config.settings import Settings


class Sentry(ConfigModel):
    crons: bool = True
    """Each scheduled job gets a monitor, unless it has `at` or does not count in whole minutes.
    Only scheduled runs check in, and a skipped one counts as ok. Mute the monitor of a job that you
    pause or remove."""


class TelemetrySettings(Settings):
    sentry: Sentry = Field(default_factory=Sentry)
    """Whether Sentry gets a monitor for each scheduled job."""


SETTINGS = [TelemetrySettings]
