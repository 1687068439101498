"""Delivery as part of a canvas, for flows and for jobs alike."""

from typing import Any

from duly.celery.canvas import compile_canvas
from duly.celery.controls import CONTROL, approval, branch
from duly.celery.steps import Seconds
from duly.celery.tasks import Chainable
from duly.delivery import steps
from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.policies.channels import DRAFT_SECONDS, DeliveryOptions, DeliverySettings
from duly.policies.steps import DEFAULT_TIME_LIMIT

_OWN_LIMIT: dict[str, Any] = {"time_limit": DEFAULT_TIME_LIMIT}  # a job's timeout is for its work


def deliver(*channels: str, urgent: bool = False, approve: bool | Seconds = False) -> Chainable:
    """Send the value that comes in to channels of `policies/`, once, and pass it on.

    `urgent` passes quiet hours. With `approve` a person sees it first, within three days or the
    time given; they do so anyway for mail and social channels that are not the owner's own.
    """
    given = {"deliver": channels, "urgent": urgent, "approve": approve}
    options = DeliveryOptions.parse(given, "deliver()")
    if not options.deliver:
        raise DefinitionError('deliver() needs a channel, as in deliver("team").')
    return _canvas(options)


def job_nodes(name: str, options: DeliveryOptions, settings: DeliverySettings) -> Chain:
    """Return what follows a job's work."""
    if not options.deliver:
        return []
    (sending,) = compile_canvas(_canvas(options), name)
    kinds = {settings.channel(channel).kind for channel in options.deliver}
    # A pull request is made of the capsule, and a command may look for what the work has left.
    for node in sending.branches[0]:
        node.host = (
            "same" if "pull_request" in kinds else "preferred" if "command" in kinds else "any"
        )
    return [Node("milestone"), sending]


def _canvas(options: DeliveryOptions) -> Chainable:
    names, approve = options.deliver, bool(options.approve)
    asking = approval(f"Send this to {', '.join(names)}?", timeout=options.approve or DRAFT_SECONDS)
    draft = branch(steps.draft.s(names, approve).set(**_OWN_LIMIT), asking)
    send = steps.send.s(names, options.urgent, approve).set(**_OWN_LIMIT)
    return Chainable(CONTROL, kwargs={"kind": "group", "branches": [draft | send], "through": True})
