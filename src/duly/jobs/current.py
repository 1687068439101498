"""A deployment's jobs as they are now. Celery and the user's code load when they are first asked for."""

from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from duly.config.watcher import JOBS, POLICIES, Watched, Watcher
from duly.operations.deployment import Deployment

if TYPE_CHECKING:
    from duly.jobs.registry import JobRegistry

_watched: "WeakKeyDictionary[Deployment, Watched[JobRegistry]]" = WeakKeyDictionary()


def job_registry(deployment: Deployment, *, fresh: bool = False) -> "JobRegistry":
    """Read the jobs again if a file has changed. Pass `fresh` after changing the environment."""
    if deployment not in _watched:
        from duly.jobs.registry import JobRegistry

        engine = deployment.engine
        watcher = Watcher(engine.workspace, JOBS, POLICIES)
        _watched[deployment] = Watched(
            watcher, partial(JobRegistry.read, engine), lambda x: x.faults
        )
    return _watched[deployment].get(fresh=fresh)
