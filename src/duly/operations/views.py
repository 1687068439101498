"""A run and its steps as people see them, put together from the ledger's records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, cast

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from duly.errors import format_error
from duly.graph import Graph, Node
from duly.ledger import Ledger, RunRecord, StepRecord
from duly.ledger.records import parent_of
from duly.ledger.spend import Total
from duly.operations.deployment import Deployment, HasEngine
from duly.plugins import ExtensionPoint
from duly.secrets import redact

ENDED = ("succeeded", "skipped", "failed", "cancelled")
STATES = ("queued", "running", "waiting", *ENDED)


class Progress(TypedDict):
    done: float
    total: float | None
    note: str


class Check(TypedDict):
    name: str
    passed: bool
    detail: str


class Decision(TypedDict):
    approved: bool
    by: str
    note: str | None
    at: datetime | None
    edited: bool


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
    depth: int  # how many branches it is nested in
    label: str | None = None  # what to call it in a drawing, if not by its name
    opens: str | None = None  # the label of the branch that starts with this step, if one does
    reason: str | None = None
    until: datetime | None = None
    worker: str | None = None
    queued_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    error: str | None = None
    traceback: str | None = None
    items: dict[str, int] | None = None  # of an each or a group: total, done, failed, skipped
    progress: Progress | None = None
    note: str | None = None  # set by a `RunExtension`, for a step of its own
    item_input: str | None = None  # of a failed item or branch, as a line of JSON
    checks: list[Check] = field(default_factory=list)  # set by a `RunExtension`
    child: str | None = None
    decision: Decision | None = None
    undone: bool = False
    input: Any = None
    output: Any = None
    history: list[AttemptView] = field(default_factory=list)


@dataclass(kw_only=True)
class RunView:
    """A run as `duly show --json` has it. `RunExtension.fields` adds attributes to these."""

    id: str
    name: str
    state: str
    slot: datetime | None
    input: Any = None
    output: Any = None
    error: str | None
    reason: str | None
    cost_usd: float | None = 0.0  # with its children's; None if any of it has no price
    known_usd: float = 0.0  # less than that if a call has had no answer
    tokens: int = 0
    traceback: str | None
    created_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    seconds: float | None = None  # how long it has taken, without the waits between its tries
    generation: int = 0  # how often it has been retried
    failed_items: int = 0  # that an `each(errors="keep")` has gone on without
    parent: str | None
    tags: dict[str, str] = field(default_factory=dict)
    shadow: bool = False
    archived: bool = False
    steps: list[StepView] = field(default_factory=list)


class RunExtension:
    """What a plug-in adds to the way runs are shown and retried. Override only what you need."""

    field_types: Mapping[str, type] = {}  # of what `fields` returns, for the API's schema

    def fields(self, ledger: Ledger, run: RunRecord, *, detailed: bool) -> Mapping[str, object]:
        """Return more attributes for a run's view, which are also fields of its JSON.

        This is called for every run of a list, so read the ledger only if `detailed`.
        """
        return {}

    def facts(self, run: RunView) -> Mapping[str, str]:
        """Return rows for the table at the top of `duly show`. Empty ones are left out."""
        return {}

    def footer(self, run: RunView) -> Iterable[str]:
        """Return lines for the end of `duly show`."""
        return ()

    def note(self, run: RunView) -> str | None:
        """Return a few words for the dashboard's list of runs, shown if there is no error."""
        return None

    def trigger(self, run: RunRecord) -> str | None:
        """If you started this run, say why, for `duly why`."""
        return None

    def describe_step(
        self, ledger: Ledger, run: RunRecord, step: StepRecord, view: StepView
    ) -> None:
        """Set `view.note` or `view.checks`, if `view.name` is a step of yours."""

    def flatten_group(
        self, node: Node, rows: Callable[[], list[StepView]]
    ) -> list[StepView] | None:
        """Return rows to show in place of a group that you built. `rows()` gives its first branch."""
        return None

    def also_redo(self, ledger: Ledger, run: RunRecord, step: str) -> Iterable[str]:
        """Return the names or addresses of steps that `duly retry --from STEP` must repeat too."""
        return ()

    def mended_graph(self, deployment: HasEngine, run: RunRecord) -> Graph | None:
        """If you started this run and its definition has changed, return the graph for a retry.

        It must have the shape of the run's own, since steps' records go by their places in it.
        """
        return None

    def approval_choices(self, branch: Node) -> tuple[str, str] | None:
        """If you built this node, say what approving and rejecting its approval do."""
        return None

    def run_names(self, deployment: Deployment) -> Iterable[str]:
        """Return the names under which you start runs, to suggest one for a mistyped name.

        Home also asks, for each name's latest failure, so keep it quick.
        """
        return ()


RUN_EXTENSIONS = ExtensionPoint[RunExtension]("views", "RUN_EXTENSIONS", RunExtension)
"""`duly runs` imports every `views.py`, so it should import nothing slow, such as Celery."""


@cache
def _view_class(*fields: str) -> type[RunView]:
    return make_dataclass("RunView", fields, bases=(RunView,), kw_only=True)


def outcome_of(run: RunRecord) -> str:
    """Return a run's state, or "missed" if it only records slots that were not run."""
    return "missed" if "missed" in run else str(run["state"])


def moment(milliseconds: float | None) -> datetime | None:
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)


def seconds_taken(run: RunRecord, until: float) -> float | None:
    """Return the time from a run's start, less its waits for a retry. `until` is in milliseconds."""
    if "started" not in run:
        return None
    return (
        max(0, min(until, run.get("idle_since", until)) - run["started"] - run.get("idle", 0))
        / 1000
    )


def summary(
    ledger: Ledger, run: RunRecord, *, values: bool = True, detailed: bool = False
) -> RunView:
    """Describe a run without its steps. `run` is a record from History, which has its id."""
    error, traceback = error_of(ledger, run["id"], run.get("error"))
    spent = Total.of(run.get("spend", {}))
    added: dict[str, object] = {}
    for extension in RUN_EXTENSIONS.items:
        added |= extension.fields(ledger, run, detailed=detailed)
    view = _view_class(*added)(
        id=run["id"],
        name=run["name"],
        state=run["state"],
        slot=moment(run["slot"] * 1000) if "slot" in run else None,
        error=error,
        traceback=traceback,
        cost_usd=spent.cost,
        known_usd=spent.known,
        tokens=spent.tokens,
        reason=redact(run.get("reason", "")) or _why_it_waits(ledger, run),
        archived="archived" in run,
        created_at=moment(run["created"]),
        started_at=moment(run.get("started")),
        ended_at=moment(run.get("ended")),
        seconds=seconds_taken(run, run.get("ended") or ledger.history.now() * 1000),
        generation=run.get("generation", 0),
        failed_items=run.get("failed_items", 0),
        parent=parent_of(run) or None,
        tags=dict(sorted(run.get("tags", {}).items())),
        shadow="shadow" in run,
        **cast(Any, added),
    )
    if "forgotten" in run:
        view.reason = "its values, steps and log have been forgotten"
    if "unclean" in run:
        view.reason = "; ".join(filter(None, [view.reason, "an undo step or error handler failed"]))
    if values:
        view.input = ledger.values.shown(view.id, run["input"])
        view.output = ledger.values.shown(view.id, run.get("output"))
    return view


def error_of(ledger: Ledger, run: str, value: str | None) -> tuple[str | None, str | None]:
    """Return the message and the traceback of a stored error."""
    if not (error := ledger.values.shown(run, value)):
        return None, None
    return format_error(error), error.get("traceback")


def _why_it_waits(ledger: Ledger, run: RunRecord) -> str | None:
    if run["state"] != "waiting":
        return None
    steps = ledger.history.fields(run["id"], "step", ledger.history.parked(run["id"])).values()
    return "; ".join(dict.fromkeys(filter(None, map(wait_of, steps)))) or None


def wait_of(step: StepRecord) -> str:
    """Say what a waiting step waits for."""
    reason = redact(step.get("reason", ""))
    if step.get("wait") == "person":
        kind = "approval" if step["asks"] == "approval" else "a decision"
        return f"waiting for {kind} in the inbox: {reason}"
    until = moment(step.get("due"))
    return f"{reason}, until {until:%Y-%m-%d %H:%M:%S} UTC" if until else reason
