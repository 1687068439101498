"""Delivery as part of a canvas, for flows and for jobs alike."""

from typing import Any

from duly.celery.canvas import CONTROL
from duly.celery.primitives import approval, branch
from duly.celery.steps import Seconds
from duly.celery.tasks import Chainable
from duly.delivery import steps
from duly.delivery.settings import APPROVAL_TIMEOUT, DeliveryOptions
from duly.errors import DefinitionError
from duly.graph.step_policy import DEFAULT_TIME_LIMIT


def deliver(*channels: str, urgent: bool = False, approve: bool | Seconds = False) -> Chainable:
    """Send the value that comes in to channels of `policies/`, once, and pass it on.

    `urgent` passes quiet hours. With `approve` a person sees it first, within three days or the
    time given; they do so anyway for mail and social channels that are not the owner's own.
    """
    given = {"deliver": channels, "urgent": urgent, "approve": approve}
    options = DeliveryOptions.parse(given, "deliver()")
    if not options.deliver:
        raise DefinitionError('deliver() needs a channel, as in deliver("team").')
    return delivery_canvas(options)


def delivery_canvas(options: DeliveryOptions) -> Chainable:
    names, approve = options.deliver, bool(options.approve)
    asking = approval(
        f"Send this to {', '.join(names)}?", timeout=options.approve or APPROVAL_TIMEOUT
    )
    limit: dict[str, Any] = {"time_limit": DEFAULT_TIME_LIMIT}  # a job's timeout is for its work
    draft = branch(steps.draft.s(names, approve).set(**limit), asking)
    send = steps.send.s(names, options.urgent, approve).set(**limit)
    return Chainable(CONTROL, kwargs={"kind": "group", "branches": [draft | send], "through": True})
