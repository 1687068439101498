"""Keeps one workspace's scheduler from replacing the jobs of another that has the same database.

A link refuses a ledger that has another workspace's id. That leaves the workspaces that have no id,
and those that were copied from one another, which only their jobs tell apart.
"""

from collections.abc import Collection

from duly.errors import UsageError
from duly.ledger import keys, safety
from duly.ledger.history import History
from duly.ledger.jobs import Jobs
from duly.ledger.link import Link, without_secrets


def check(link: Link, scheduler: str, jobs: Collection[str]) -> None:
    """Refuse a scheduler that is new here, and has none of the jobs that are published."""
    owner, last = (
        x and x.decode() for x in link.call("HMGET", keys.META, "workspace", "scheduler")
    )
    if last == scheduler or not (published := Jobs(link).published().keys()):
        return
    takes_over = owner and owner == link.workspace and not History(link).beat_is_running()
    if published.isdisjoint(jobs) and not takes_over and "replace-jobs" not in safety.accepted():
        raise UsageError(
            f"The ledger at {without_secrets(link.url)} has the jobs of another workspace, such as "
            f"{min(published)!r}, and this one would remove them. Give each workspace a database "
            "of its own in DULY_REDIS_URL. If they are this workspace's former jobs, start it "
            f"once with {safety.SETTING}=replace-jobs."
        )


def record(link: Link, scheduler: str) -> None:
    owner = ("workspace", link.workspace) if link.workspace else ()
    link.store([("HSET", keys.META, "scheduler", scheduler, *owner)])
