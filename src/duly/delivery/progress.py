"""How far a run's messages have come, and `duly awake`."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import cast

from pydantic_core import from_json
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from duly.delivery.outbox import UNSENT, Outbox
from duly.delivery.records import DeliveringRun
from duly.ledger import Ledger, RunRecord
from duly.operations.views import RunView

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
_SHORT_WAIT = 10  # seconds for which `--follow` waits for a retry


@dataclass(kw_only=True)
class ChannelView:
    channel: str
    state: str
    parts: int = 0
    sent: int = 0
    tries: int = 0  # that have failed
    reason: str | None = None
    due_at: datetime | None = None  # when it is released, or tried again
    url: str | None = None  # of what was sent, if it has one


class Unsent(TypedDict):
    channel: str
    parts: list[str]
    reason: str | None  # why it would have waited


@dataclass
class DeliveryView:
    state: str = "none"
    channels: list[ChannelView] = field(default_factory=list)
    unsent: list[Unsent] = field(default_factory=list)  # of a shadow run; empty in a list of runs


@dataclass
class Awake:
    ends_at: datetime
    released: int


def delivery_of(run: RunRecord) -> DeliveryView:
    """Read a run's delivery from its record alone, with no call to the ledger."""
    channels = [
        _channel(run, *each)
        for each in sorted(cast(DeliveringRun, run).get("delivery", {}).items())
    ]
    return DeliveryView(
        min((x.state for x in channels), key=STATES.index, default="none"), channels
    )


def of_view(run: RunView) -> DeliveryView:
    """Return `run.delivery`, which this plug-in adds to every view, with its type."""
    delivery: DeliveryView = vars(run)["delivery"]
    return delivery


def unsent(ledger: Ledger, run: RunRecord) -> list[Unsent]:
    """Return what a shadow run and its child runs would have sent."""
    steps = ledger.history.fields(
        run["id"], "step", [*ledger.history.checkpoints_named(run["id"], UNSENT)]
    )
    in_order = sorted(steps.values(), key=lambda step: step.get("ended", 0))
    found = [ledger.values.shown(run["id"], step.get("output")) or [] for step in in_order]
    for child in ledger.history.records(list(ledger.history.children(run["id"]).values())):
        found.append(unsent(ledger, child))
    return [message for messages in found for message in messages]


def delivery_waits_long(run: RunRecord, now: float) -> bool:
    """Whether a run has only its delivery left, and that will take too long to follow."""
    if run["state"] != "waiting":
        return False
    channels = delivery_of(run).channels
    if tries := [x.due_at.timestamp() for x in channels if x.state == "retrying" and x.due_at]:
        return min(tries) - now > _SHORT_WAIT
    if any(x.state == "sending" for x in channels):  # queued behind other messages
        return bool(now - (run.get("worked") or run["created"]) / 1000 > 3 * _SHORT_WAIT)
    return any(x.state in _UNFINISHED for x in channels)


def awake(ledger: Ledger, seconds: float) -> Awake:
    until, waiting = Outbox(ledger.connection).awake(seconds)
    return Awake(datetime.fromtimestamp(until, UTC), waiting if seconds else 0)


def _channel(run: RunRecord, name: str, text: str) -> ChannelView:
    until = (stored := from_json(text)).get("until")
    progress = {k: x for k, x in stored.items() if k in ChannelView.__annotations__}
    view = ChannelView(
        channel=name, due_at=until and datetime.fromtimestamp(until, UTC), **progress
    )
    if "ended" in run and view.state in _UNFINISHED:  # the step never recorded its own end
        reason = run.get("reason", "")
        view.due_at, view.reason = None, reason or view.reason
        view.state = "failed" if run["state"] == "failed" else "cancelled"
        if reason.startswith("rejected by"):
            view.state = "rejected"
        elif reason == "its approval expired":
            view.state = "expired"
    return view
