"""Keeps one workspace's scheduler from replacing the jobs of another that has the same database.

A connection already refuses a ledger that has another workspace's id. This covers workspaces that
have no id or were copied from one another, by comparing the names of their jobs.
"""

from collections.abc import Collection

from duly.errors import UsageError
from duly.jobs.dynamic import SOURCE
from duly.ledger import keys, safety
from duly.ledger.activity import Activity
from duly.ledger.connection import Connection, without_secrets
from duly.ledger.schedules import Jobs


def check(connection: Connection, scheduler: str, jobs: Collection[str]) -> None:
    """Refuse a scheduler that is new to this ledger and has none of its published jobs."""
    owner, last = (
        x and x.decode() for x in connection.call("HMGET", keys.META, "workspace", "scheduler")
    )
    if last == scheduler or not (published := _of_files(connection)):
        return
    takes_over = (
        owner and owner == connection.workspace and not Activity(connection).beat_is_running()
    )
    if published.isdisjoint(jobs) and not takes_over and "replace-jobs" not in safety.accepted():
        raise UsageError(
            f"The ledger at {without_secrets(connection.url)} has the jobs of another workspace, such as "
            f"{min(published)!r}, and this one would remove them. Give each workspace a database "
            "of its own in DULY_REDIS_URL. If they are this workspace's former jobs, start it "
            f"once with {safety.SETTING}=replace-jobs."
        )


def _of_files(connection: Connection) -> set[str]:
    """Any scheduler of a ledger has its dynamic jobs, so they say nothing of whose it is."""
    return {name for name, parts in Jobs(connection).published().items() if SOURCE not in parts}


def record(connection: Connection, scheduler: str) -> None:
    owner = ("workspace", connection.workspace) if connection.workspace else ()
    connection.store([("HSET", keys.META, "scheduler", scheduler, *owner)])
