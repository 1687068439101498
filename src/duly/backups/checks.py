"""`duly doctor` reports a restore that nobody has approved yet."""

from duly.operations import status
from duly.operations.checks import Check, Finding, Findings
from duly.operations.deployment import Deployment


def check_restore(deployment: Deployment) -> Findings:
    if hold := status.hold(deployment.ledger):
        fix = "Read in `duly inbox` what may repeat, and approve it."
        yield Finding("restore", "error", f"No job fires: {hold}.", fix)


CHECKS = [Check("restore", check_restore, 75)]
