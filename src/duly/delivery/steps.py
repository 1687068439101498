"""The two steps of a delivery: one asks whether a person must see it first, and one sends it."""

from typing import Any

from duly.celery.steps import StepOptions, step
from duly.delivery.outbox import UNSENT
from duly.delivery.sending import Delivery, Progress
from duly.errors import Final, UsageError
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_run

# For faults around the sending, such as a policy file caught in mid-edit. A retry cannot send
# twice, because each part is sent through `once`.
_RETRIED: StepOptions = {
    "autoretry_for": (Exception,),
    "dont_autoretry_for": (Final,),
    "max_retries": 8,
    "retry_backoff": 2,
    "retry_jitter": False,
    "max_crashes": 10,
}


class Undelivered(Final):
    """A channel has refused a message for good, or for as long as it is retried."""


@step(**_RETRIED | {"name": "duly.draft"})
def draft(value: Any, channels: list[str], approve: bool) -> bool:
    """Return whether it needs approval. That can depend on a URL in the worker's environment."""
    return needs_approval(Delivery(value), channels, approve)


def needs_approval(delivery: Delivery, channels: list[str], approve: bool) -> bool:
    try:
        senders = [sender for sender in map(delivery.sender, channels) if sender.parts()]
    except UsageError as error:
        for name in channels:
            delivery.report(name, Progress("failed"))
        raise Undelivered(str(error)) from None
    if delivery.is_dry_run or not any(approve or sender.is_public for sender in senders):
        return False
    for sender in senders:
        delivery.report(sender.name, Progress("awaiting approval", reason=sender.describe()))
    return True


@step(**_RETRIED | {"name": "duly.deliver"})
def send(value: Any, channels: list[str], urgent: bool, approve: bool) -> list[dict[str, object]]:
    """Send to every channel. One that fails or has to wait does not hold up the others."""
    return send_to_all(Delivery(value), channels, urgent, approve)


draft.masks_input = send.masks_input = True


def send_to_all(
    delivery: Delivery, channels: list[str], urgent: bool, approve: bool
) -> list[dict[str, object]]:
    if delivery.is_dry_run:
        current_run().checkpoint(UNSENT, lambda: True)
        return [_preview(delivery, name, urgent, approve) for name in channels]
    for name in channels:
        delivery.advance(name, urgent=urgent, approve=approve)
    progress = delivery.progress.items()
    if waits := [(each.until, name, each) for name, each in progress if each.until]:
        until, name, first = min(waits)
        verb = "waiting to retry" if first.state == "retrying" else "held for"
        raise EndAttempt(
            outcome="snooze", due=round(until * 1000), reason=f"{verb} {name}: {first.reason}"
        )
    if delivery.unknown_outcomes:
        raise delivery.unknown_outcomes[0]
    if failures := [f"{name}: {each.reason}" for name, each in progress if each.state == "failed"]:
        raise Undelivered(f"Not delivered to {'; '.join(failures)}")
    return [{"channel": name, "state": each.state, "url": each.url} for name, each in progress]


def _preview(delivery: Delivery, name: str, urgent: bool, approve: bool) -> dict[str, object]:
    """Say what a sample or shadow run would have sent."""
    sender = delivery.sender(name)
    parts = sender.parts()
    waits = {
        "approval": approve or sender.is_public,
        "the end of quiet hours": not urgent and delivery.quiet_ends(sender),
    }
    awaited = " and ".join(what for what, must in waits.items() if must and parts)
    state, reason = "shadowed" if parts else "silent", f"after {awaited}" if awaited else None
    delivery.report(name, Progress(state, len(parts), reason=reason))
    return {"channel": sender.describe(), "state": state, "reason": reason, "parts": parts}
