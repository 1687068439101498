"""What the stages need to know of the run that they serve."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self
from zoneinfo import ZoneInfo

from duly.celery import registry
from duly.ledger import Ledger, Record
from duly.policies.prompts import PROMPT_ARGUMENT
from duly.runtime.context import current_attempt
from duly.workspace import Workspace

STAMP = "%Y-%m-%d-%H%M"


def here() -> Workspace:
    """Return the worker's workspace. An adopted app has none, and works where it was started."""
    return registry.current_engine().workspace or Workspace(Path.cwd())


def stage_of(ledger: Ledger, run: Record, step: str) -> Record | None:
    """Return the record of one of a run's stages, if it has that stage and has finished it."""
    graph = ledger.graphs.load(run["graph"])
    found = [str(number) for number in graph.walk() if graph.positions[number].node.step == step]
    records = ledger.history.fields(run["id"], "step", found).values() if found else ()
    return next((record for record in records if record["state"] == "succeeded"), None)


def used_a_model(ledger: Ledger, run: Record) -> bool:
    """Whether a run's output may be a model's words, which are read more loosely than a program's."""
    nodes = (position.node for position in ledger.graphs.load(run["graph"]).positions)
    return "spend" in run or any(PROMPT_ARGUMENT in node.kwargs for node in nodes)


@dataclass
class RunInfo:
    ledger: Ledger
    run: Record
    zone: ZoneInfo

    @classmethod
    def current(cls, tz: str) -> Self:
        attempt = current_attempt()
        ledger, run = attempt.context.ledger, attempt.claim.run
        return cls(ledger, ledger.runs.get(run) | {"id": run}, ZoneInfo(tz))

    @property
    def slot(self) -> datetime:
        """The run's slot, or else when it was asked for. No retry changes either."""
        return datetime.fromtimestamp(self.run.get("slot") or self.run["created"] / 1000, self.zone)

    @property
    def mark(self) -> str:
        """What tells the run from others of its minute, in a form that any name can hold."""
        return hashlib.sha256(self.run["id"].encode()).hexdigest()[:10]

    @property
    def is_trial(self) -> bool:
        return bool(self.run.get("sample") or self.run.get("shadow"))

    def seconds_running(self) -> float:
        return float(max(0, self.ledger.history.now() - self.run["started"] / 1000))
