"""How far a run's messages have come, and `duly awake`."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from duly.ledger import Ledger, Record
from duly.ledger.outbox import UNSENT

# A run's delivery is in the first of these states that any of its channels is in.
STATES = (
    "failed",
    "unknown",
    "awaiting approval",
    "retrying",
    "held",
    "sending",
    "rejected",
    "expired",
    "cancelled",
    "delivered",
    "shadowed",
    "silent",
    "none",
)
_UNFINISHED = STATES[1:6]
_WATCHED = 10  # seconds


@dataclass(kw_only=True)
class ChannelView:
    channel: str
    state: str
    parts: int = 0
    sent: int = 0
    tries: int = 0  # that have failed
    reason: str | None = None
    due_at: datetime | None = None  # when it is released, or tried again
    url: str | None = None  # of a pull request


@dataclass
class DeliveryView:
    state: str = "none"
    channels: list[ChannelView] = field(default_factory=list)
    # Of a shadow run, when it is shown alone: each message's channel, parts and reason to wait.
    unsent: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Awake:
    ends_at: datetime
    released: int


def delivery_of(run: Record) -> DeliveryView:
    """It needs only the run's own record, so a list of runs costs no more for it."""
    channels = [_channel(run, *each) for each in sorted(run.get("delivery", {}).items())]
    return DeliveryView(
        min((x.state for x in channels), key=STATES.index, default="none"), channels
    )


def unsent(ledger: Ledger, run: Record) -> list[dict[str, Any]]:
    """Return what a shadow run would have sent, and its children."""
    steps = ledger.history.fields(run["id"], "step", [*ledger.spend.checkpoints(run["id"], UNSENT)])
    in_order = sorted(steps.values(), key=lambda step: step.get("ended", 0))
    found = [ledger.values.shown(run["id"], step.get("output")) or [] for step in in_order]
    for child in ledger.history.records(list(ledger.spend.children(run["id"]).values())):
        found.append(unsent(ledger, child))
    return [message for messages in found for message in messages]


def is_parked(run: Record, now: float) -> bool:
    """Whether only its delivery is left, and waits for longer than anyone would watch."""
    if run["state"] != "waiting":
        return False
    channels = delivery_of(run).channels
    if tries := [x.due_at.timestamp() for x in channels if x.state == "retrying" and x.due_at]:
        return min(tries) - now > _WATCHED
    if any(x.state == "sending" for x in channels):  # behind other messages
        return bool(now - (run.get("worked") or run["created"]) / 1000 > 3 * _WATCHED)
    return any(x.state in _UNFINISHED for x in channels)


def awake(ledger: Ledger, seconds: float) -> Awake:
    until, waiting = ledger.outbox.awake(seconds)
    return Awake(datetime.fromtimestamp(until, UTC), waiting if seconds else 0)


def _channel(run: Record, name: str, text: str) -> ChannelView:
    until = (stored := from_json(text)).get("until")
    progress = {k: x for k, x in stored.items() if k in ChannelView.__annotations__}
    view = ChannelView(
        channel=name, due_at=until and datetime.fromtimestamp(until, UTC), **progress
    )
    if "ended" in run and view.state in _UNFINISHED:  # its step had no chance to say so
        reason = run.get("reason", "")
        view.due_at, view.reason = None, reason or view.reason
        view.state = "failed" if run["state"] == "failed" else "cancelled"
        if reason.startswith("rejected by"):
            view.state = "rejected"
        elif reason == "its approval expired":
            view.state = "expired"
    return view
