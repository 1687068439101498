"""What a running step can learn about its run: its slot, its parents and its finished stages."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self
from zoneinfo import ZoneInfo

from duly.celery import registry
from duly.celery.app import current_engine
from duly.config.workspace import Workspace
from duly.jobs import dynamic, identity
from duly.jobs.extensions import job_extensions
from duly.jobs.loader import current_policy, dynamic_policy, job_files
from duly.jobs.policy import JobPolicy
from duly.ledger import Ledger, RunRecord, StepRecord
from duly.ledger.records import parent_of
from duly.worker.context import current_attempt

STAMP = "%Y-%m-%d-%H%M"


def slot_of(run: RunRecord, tz: str) -> datetime:
    """Return a run's slot, or else when it was asked for. No retry changes either."""
    return datetime.fromtimestamp(run.get("slot") or run["created"] / 1000, ZoneInfo(tz))


def slot_time() -> datetime:
    """Return the calling step's slot, or else when its run was made, in its job's zone.

    It is the same in every step and attempt, so a retry or a backfill reads the same days.
    """
    attempt = current_attempt()
    *_, outermost = lineage(attempt.context.ledger, attempt.claim.run).values()
    job = policy_of(outermost["name"])
    return slot_of(outermost, (job and job.tz) or current_engine().config.settings.tz)


def policy_of(name: str) -> JobPolicy | None:
    """Return the options in force for a run of this name, or None if it is not a job's."""
    engine = current_engine()
    if name not in registry.tasks and (rows := dynamic.rows_of(engine.ledger.connection, [name])):
        return dynamic_policy(name, rows[name], engine.config.settings.tz)
    if (policy := current_policy(config := engine.config, name)) or name in registry.tasks:
        return policy
    return identity.same_job(engine.ledger, name, job_files(config).policies)


def with_slot(text: str, slot: datetime) -> str:
    """Expand {slot:FORMAT}, and leave every other brace as it is."""
    return re.sub(r"\{slot:([^{}]+)\}", lambda found: slot.strftime(found[1]), text)


def current_workspace() -> Workspace:
    """Return the worker's workspace. An adopted app has none, and works where it was started."""
    return current_engine().workspace or Workspace(Path.cwd())


def lineage(ledger: Ledger, run: str) -> dict[str, RunRecord]:
    """Return a run and its ancestors. They are read anew, since a job may be renamed."""
    record = ledger.runs.find(run)
    if not record:
        return {}
    parent = parent_of(record)
    return {run: record} | (lineage(ledger, parent) if parent else {})


def short_id(run: str) -> str:
    """Return a hash of a run's id, for the names of files and branches."""
    return hashlib.sha256(run.encode()).hexdigest()[:10]


def stage_of(ledger: Ledger, run: RunRecord, step: str) -> StepRecord | None:
    """Return the record of one of a run's stages, if it has that stage and has finished it."""
    graph = ledger.graphs.load(run["graph"])
    found = [str(number) for number in graph.walk() if graph.positions[number].node.step == step]
    records = ledger.history.fields(run["id"], "step", found).values() if found else ()
    return next((record for record in records if record["state"] == "succeeded"), None)


def used_a_model(ledger: Ledger, run: RunRecord) -> bool:
    """Whether a run's output may be a model's words, which are read more loosely than a program's."""
    nodes = (position.node for position in ledger.graphs.load(run["graph"]).positions)
    return "spend" in run or any(x.asks_a_model(n) for n in nodes for x in job_extensions.items)


@dataclass
class RunInfo:
    ledger: Ledger
    run: RunRecord
    tz: str

    @classmethod
    def current(cls, tz: str) -> Self:
        attempt = current_attempt()
        ledger, run = attempt.context.ledger, attempt.claim.run
        return cls(ledger, ledger.runs.get(run) | {"id": run}, tz)

    @property
    def slot(self) -> datetime:
        return slot_of(self.run, self.tz)

    @property
    def short_id(self) -> str:
        return short_id(self.run["id"])

    @property
    def is_dry_run(self) -> bool:
        """Whether it is a sample or a shadow run, whose output is not written or sent."""
        return bool(self.run.get("sample") or self.run.get("shadow"))

    def seconds_running(self) -> float:
        return float(max(0, self.ledger.history.now() - self.run["started"] / 1000))
