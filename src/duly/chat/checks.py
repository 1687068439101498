"""`duly doctor` says whether the buttons of each channel with `approvers` can work. It sends nothing."""

from duly.chat.channels import with_approvers
from duly.delivery.settings import DeliverySettings
from duly.errors import DefinitionError
from duly.extras import MissingExtra
from duly.jobs.current import job_registry
from duly.operations.checks import Check, Finding, Findings
from duly.operations.deployment import Deployment


def check_buttons(deployment: Deployment) -> Findings:
    settings = job_registry(deployment).settings
    for name, channel in with_approvers(settings).items():
        from duly.chat.poller import NOTICE

        try:
            service = channel.bot(name).service
        except (DefinitionError, MissingExtra) as error:
            yield Finding("buttons", "error", str(error))
            continue
        if name not in settings.of(DeliverySettings).alert_channels:
            message = f"Channel {name!r} has `approvers`, but gets nothing to approve."
            yield Finding("buttons", "warning", message, "Add it to `alerts` in policies/.")
        elif notice := deployment.has_history and deployment.ledger.notices.get(NOTICE + name):
            yield Finding("buttons", "error", f"Channel {name!r}: {notice['text']}")
        else:
            yield Finding("buttons", "ok", f"Channel {name!r} is set up for buttons in {service}.")


CHECKS = [Check("buttons", check_buttons, 40)]
