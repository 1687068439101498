"""A run and its steps as people see them, put together from the ledger's records."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from duly.errors import worded
from duly.ledger import Ledger, Record
from duly.ledger.spend import Total
from duly.operations.history.deliveries import DeliveryView, delivery_of
from duly.secrets import redact

ENDED = ("succeeded", "skipped", "failed", "cancelled")
STATES = ("queued", "running", "waiting", *ENDED)


@dataclass(kw_only=True)
class AttemptView:
    attempt: int
    state: str
    worker: str | None
    started_at: datetime | None
    ended_at: datetime | None
    error: str | None
    traceback: str | None


@dataclass(kw_only=True)
class StepView:
    name: str
    state: str  # a run's states, or "pending" if the run has yet to reach it
    attempts: int = 0
    address: str
    kind: str
    depth: int  # how deep in branches it stands
    label: str | None = None  # what to call it in a drawing, if not by its name
    opens: str | None = None  # if it is the first of a branch: that branch's label
    reason: str | None = None
    until: datetime | None = None
    worker: str | None = None
    queued_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    error: str | None = None
    traceback: str | None = None
    items: dict[str, int] | None = None  # of an each or a group: total, done, failed, skipped
    progress: dict[str, Any] | None = None
    note: str | None = None  # of a job's stage: its capsule's branch, its report's path
    checks: list[dict[str, Any]] = field(default_factory=list)  # of verify: name, passed, detail
    child: str | None = None
    decision: dict[str, Any] | None = None
    undone: bool = False
    input: Any = None
    output: Any = None
    history: list[AttemptView] = field(default_factory=list)


@dataclass(kw_only=True)
class RunView:
    id: str
    name: str
    state: str
    slot: datetime | None
    input: Any = None
    output: Any = None
    error: str | None
    reason: str | None
    cost_usd: float | None = 0.0  # with its children's; None if any of it is not known
    tokens: int = 0
    traceback: str | None
    created_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    parent: str | None
    shadow: bool = False
    delivery: DeliveryView = field(default_factory=DeliveryView)
    archived: bool = False
    steps: list[StepView] = field(default_factory=list)


def moment(milliseconds: float | None) -> datetime | None:
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)


def summary(ledger: Ledger, run: Record, *, values: bool = True) -> RunView:
    """Describe a run without its steps. `run` is a record from History, which has its id."""
    error, traceback = error_of(ledger, run["id"], run.get("error"))
    spent = Total.of(run.get("spend", {}))
    view = RunView(
        id=run["id"],
        name=run["name"],
        state=run["state"],
        slot=moment(run["slot"] * 1000) if "slot" in run else None,
        error=error,
        traceback=traceback,
        cost_usd=spent.cost,
        tokens=spent.tokens,
        reason=redact(run.get("reason", "")) or _why_it_waits(ledger, run),
        archived="archived" in run,
        created_at=moment(run["created"]),
        started_at=moment(run.get("started")),
        ended_at=moment(run.get("ended")),
        parent=run.get("parent", "").partition(" ")[2] or None,
        shadow="shadow" in run,
        delivery=delivery_of(run),
    )
    if "unclean" in run:
        view.reason = "; ".join(filter(None, [view.reason, "an undo step or error handler failed"]))
    if values:
        view.input = ledger.values.shown(view.id, run["input"])
        view.output = ledger.values.shown(view.id, run.get("output"))
    return view


def error_of(ledger: Ledger, run: str, value: str | None) -> tuple[str | None, str | None]:
    if not (error := ledger.values.shown(run, value)):
        return None, None
    return worded(error), error.get("traceback")


def _why_it_waits(ledger: Ledger, run: Record) -> str | None:
    if run["state"] != "waiting":
        return None
    steps = ledger.history.fields(run["id"], "step", ledger.history.parked(run["id"])).values()
    return "; ".join(dict.fromkeys(filter(None, map(wait_of, steps)))) or None


def wait_of(step: Record) -> str:
    reason = redact(step.get("reason", ""))
    if step.get("wait") == "person":
        kind = "approval" if step["asks"] == "approval" else "a decision"
        return f"waiting for {kind} in the inbox: {reason}"
    until = moment(step.get("due"))
    return f"{reason}, until {until:%Y-%m-%d %H:%M:%S} UTC" if until else reason
