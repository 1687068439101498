"""The two steps of a delivery: one asks whether a person must see it first, and one sends it."""

from typing import Any

from duly.celery.steps import StepOptions, step
from duly.delivery.sending import Delivery, Progress
from duly.errors import Final, UsageError
from duly.ledger.outbox import UNSENT
from duly.runtime.attempt import Pause
from duly.runtime.context import current_run

# For faults around the sending, such as a policy file caught in mid-edit. After a time limit, the
# next attempt finds the open intent.
_PERSISTENT: StepOptions = {
    "autoretry_for": (Exception,),
    "dont_autoretry_for": (Final,),
    "max_retries": 8,
    "retry_backoff": 2,
    "retry_jitter": False,
    "max_crashes": 10,
}


class Undelivered(Final):
    """A channel has refused a message for good, or for as long as it is retried."""


@step(**_PERSISTENT | {"name": "duly.draft"})
def draft(value: Any, channels: list[str], approve: bool) -> bool:
    """Return whether it needs approval. That is settled here: a URL may be in the environment."""
    return needs_approval(Delivery(value), channels, approve)


def needs_approval(delivery: Delivery, channels: list[str], approve: bool) -> bool:
    try:
        speaking = [sender for sender in map(delivery.sender, channels) if sender.parts()]
    except UsageError as error:
        for name in channels:
            delivery.report(name, Progress("failed"))
        raise Undelivered(str(error)) from None
    if delivery.is_trial or not any(approve or sender.is_public for sender in speaking):
        return False
    for sender in speaking:
        delivery.report(sender.name, Progress("awaiting approval", reason=sender.describe()))
    return True


@step(**_PERSISTENT | {"name": "duly.deliver"})
def send(value: Any, channels: list[str], urgent: bool, approve: bool) -> list[dict[str, Any]]:
    """Every channel goes as far as it can, whatever becomes of the others."""
    return carry(Delivery(value), channels, urgent, approve)


draft.sends_out = send.sends_out = True


def carry(
    delivery: Delivery, channels: list[str], urgent: bool, approve: bool
) -> list[dict[str, Any]]:
    if delivery.is_trial:
        current_run().checkpoint(UNSENT, lambda: True)
        return [_rehearse(delivery, name, urgent, approve) for name in channels]
    for name in channels:
        delivery.advance(name, urgent=urgent, approve=approve)
    progress = delivery.progress.items()
    if waits := [(each.until, name, each) for name, each in progress if each.until]:
        until, name, first = min(waits)
        verb = "waiting to retry" if first.state == "retrying" else "held for"
        raise Pause(
            outcome="hold", due=round(until * 1000), reason=f"{verb} {name}: {first.reason}"
        )
    if delivery.doubts:
        raise delivery.doubts[0]
    if failures := [f"{name}: {each.reason}" for name, each in progress if each.state == "failed"]:
        raise Undelivered(f"Not delivered to {'; '.join(failures)}")
    return [{"channel": name, "state": each.state, "url": each.url} for name, each in progress]


def _rehearse(delivery: Delivery, name: str, urgent: bool, approve: bool) -> dict[str, Any]:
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
