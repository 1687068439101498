"""The step that applies an agent's proposal, once a person has approved it. See proposals.py."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from duly.celery.app import current_engine
from duly.celery.steps import step
from duly.config.workspace import host_name
from duly.errors import Final, UsageError
from duly.operations.deployment import Deployment
from duly.worker.context import current_run

if TYPE_CHECKING:
    from duly.jobs.registry import JobRegistry


@dataclass(kw_only=True)
class Change:
    operation: str
    arguments: dict[str, Any]
    before: str  # digests of the job
    after: str
    by: str


def digest_of(registry: "JobRegistry | None", name: str) -> str:
    """Comments and other jobs do not count, so an edit elsewhere in the file spoils no proposal."""
    files = registry and registry.files
    job = (files.sources.get(name), files.tables.get(name)) if files else (None, None)
    return hashlib.sha256(to_json(job, inf_nan_mode="strings")).hexdigest()


@step(name="duly.apply_proposal")
def apply(draft: str, change: Change) -> str:

    engine, run, name = current_engine(), current_run().id, change.arguments["name"]
    deployment = Deployment()
    deployment.engine, deployment.ledger = engine, engine.ledger
    try:
        _apply(deployment, change, engine.ledger.history.step(run, "0")["decision"]["by"])
    except (Final, UsageError) as error:
        text = f"the proposal of {change.by} was approved, but not applied. {error}"
        engine.ledger.notices.post(f"proposal:{run}", name, text)
        raise Final(f"Nothing was changed. {error}") from None
    return f"Applied on {host_name(deployment.workspace)}."


def _apply(deployment: Deployment, change: Change, approver: str) -> None:
    # Imported here, since every worker loads this module.
    from duly.api.caller import Caller, Service
    from duly.api.operations import OPERATIONS
    from duly.api.tokens import Grant
    from duly.jobs import editing
    from duly.jobs.current import job_registry
    from duly.operations.audit import acting_as

    caller = Caller(Service(deployment), Grant(name=change.by, scope="manage"))
    (beat := deployment.workspace.root / "beat").mkdir(exist_ok=True)
    with editing.locked(beat), acting_as(f"{change.by}, approved by {approver}", "mcp"):
        found = digest_of(job_registry(deployment).as_written(), change.arguments["name"])
        if found == change.before:
            OPERATIONS[change.operation].function(caller, **change.arguments)
        elif found != change.after:  # as it is if a worker died just after it wrote the file
            raise Final("The job has changed since it was proposed. Ask for a new proposal.")
