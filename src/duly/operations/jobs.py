"""What runs when."""

import time
from dataclasses import dataclass
from datetime import datetime

from duly.operations.deployment import Deployment
from duly.operations.views import RunView, summary


@dataclass
class JobView:
    name: str
    kind: str  # "job", or "flow" for one that no job of its name runs
    schedule: str
    cron: str | None = None
    every: float | None = None
    tz: str | None = None
    flow: str | None = None
    command: str | None = None
    source: str | None = None
    next_run: datetime | None = None
    last_run: RunView | None = None


def overview(deployment: Deployment) -> list[JobView]:
    """List the jobs, and after them the flows that are only called."""
    from duly.celery import registry
    from duly.celery.flows import Flow

    views, now = [], time.time()
    for name, job in sorted(deployment.catalogue.jobs.items()):
        policy = job.policy
        slot = next(policy.slots(now), None)
        fields = policy.model_dump(include={"cron", "every", "tz", "flow", "command"})
        due = None if slot is None else datetime.fromtimestamp(slot, policy.zone)
        views.append(
            JobView(name, "job", policy.in_words(), **fields, source=job.source, next_run=due)
        )
    flows = {name for name, task in registry.tasks.items() if isinstance(task, Flow)}
    flows -= {*deployment.catalogue.jobs, *deployment.catalogue.faulty_jobs}
    views += [JobView(name, "flow", "On demand", flow=name) for name in sorted(flows)]
    if deployment.has_history:
        ledger = deployment.ledger
        latest = ledger.history.latest([view.name for view in views])
        for view in views:
            if view.name in latest:
                view.last_run = summary(ledger, latest[view.name], values=False)
    return views
