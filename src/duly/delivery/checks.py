"""`duly doctor` has Apprise parse each channel's URL. It sends nothing."""

from duly.config.needs import unset
from duly.delivery.channels import AppriseChannel
from duly.delivery.extensions import Message
from duly.delivery.settings import ADD_ALERT_CHANNEL, NO_ALERT_CHANNEL, DeliverySettings
from duly.errors import DulyError
from duly.jobs.current import job_registry
from duly.operations.checks import Check, Finding, Findings
from duly.operations.deployment import Deployment


def check_channels(deployment: Deployment) -> Findings:
    for name, channel in job_registry(deployment).settings.of(DeliverySettings).channels.items():
        if isinstance(channel, AppriseChannel) and not unset(channel):
            try:
                channel.sender(name, Message("doctor", "", None, "", ""))
                yield Finding("channels", "ok", f"Apprise can read the URL of channel {name!r}.")
            except DulyError as error:
                yield Finding("channels", "error", str(error))


def check_alerts(deployment: Deployment) -> Findings:
    registry = job_registry(deployment)
    settings = registry.settings.of(DeliverySettings)
    if names := [x for x in settings.alert_channels if not unset(settings.channels[x])]:
        yield Finding("alerts", "ok", f"Alerts go to {', '.join(names)}.")
    elif settings.alert_channels:
        name = settings.alert_channels[0]
        message = (
            f"No channel gets alerts: {name!r} needs {', '.join(unset(settings.channels[name]))}."
        )
        yield Finding("alerts", "warning", message, "Set that in .env.")
    elif settings.summary is not None or (
        settings.alerts is None and any(x.policy.is_unattended for x in registry.jobs.values())
    ):
        yield Finding("alerts", "warning", NO_ALERT_CHANNEL, ADD_ALERT_CHANNEL)


CHECKS = [Check("channels", check_channels, 40), Check("alerts", check_alerts, 40)]
