"""What Home reports about jobs: those in trouble, faulty definitions, and a missing scheduler."""

from collections.abc import Iterator

from duly.errors import UsageError
from duly.jobs import health
from duly.jobs.current import job_registry
from duly.operations.attention import NO_SCHEDULER, SHOWN, Problem
from duly.operations.deployment import Deployment

_HEADLINES = {
    "off": "is off",
    "failing": "failed",
    "overdue": "is overdue",
    "missed": "missed a slot",
    "undelivered": "was not delivered",
}


def _check(deployment: Deployment) -> Iterator[Problem]:
    try:
        registry = job_registry(deployment)
    except UsageError as error:
        scheduled = True
        faults = [Problem("failed", "The policies cannot be read", str(error))]
    else:
        scheduled = any(job.policy.is_scheduled for job in registry.jobs.values())
        title = "An edit is not in force" if registry.config.refused else "A definition is faulty"
        faults = [Problem("failed", title, x) for x in registry.problems]
    if scheduled and not deployment.ledger.history.beat_is_running():
        yield NO_SCHEDULER
    yield from faults[:SHOWN]
    if more := len(faults[SHOWN:]):
        yield Problem("failed", f"So are {more:,} more", "`duly list` has all.")


def _troubles(deployment: Deployment) -> Iterator[Problem]:
    troubles = list(health.troubles(deployment.ledger).values())
    for x in troubles[: 2 * SHOWN]:
        title, link = f"{x.name} {_HEADLINES[x.state]}", f"/jobs/{x.name}"
        if x.state == "failing":  # show only the cause, since the link to the run offers the fix
            yield Problem("failed", title, x.cause, run=x.run, at=x.since)
        else:
            yield Problem(
                "missed" if x.state == "missed" else "failed", title, str(x), link, at=x.since
            )
    if more := len(troubles[2 * SHOWN :]):
        yield Problem("failed", f"{more:,} more jobs are in trouble", "`duly list` has all.")


CHECKS = [_check, _troubles]
