"""A deployment's jobs as they are now. Celery and the user's code load when they are first asked for."""

import threading
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from duly.config.watcher import JOBS, POLICIES, Watched, Watcher
from duly.errors import DulyError
from duly.jobs.dynamic import DynamicJobs
from duly.operations.deployment import Deployment, HasEngine

if TYPE_CHECKING:
    from duly.celery.engine import Engine
    from duly.jobs.registry import JobRegistry


class _Current:
    def __init__(self, engine: "Engine") -> None:
        from duly.jobs.registry import JobRegistry

        watcher = Watcher(engine.workspace, JOBS, POLICIES)
        self.files = Watched["JobRegistry"](
            watcher, partial(JobRegistry.read, engine), lambda x: x.faults
        )
        self.all: JobRegistry | None = None
        self.lock = threading.Lock()


_current: "WeakKeyDictionary[Deployment, _Current]" = WeakKeyDictionary()
_of_engine = lru_cache(maxsize=1)(_Current)


def job_registry(
    deployment: HasEngine, *, fresh: bool = False, dynamic: bool = True
) -> "JobRegistry":
    """Read the jobs again if they have changed. Pass `fresh` after changing the environment.

    Without `dynamic`, leave out those that `schedules.put` has made.
    """
    current: _Current | None
    if not isinstance(deployment, Deployment):
        current = _of_engine(deployment.engine)
    elif not (current := _current.get(deployment)):
        current = _current[deployment] = _Current(deployment.engine)
    files = current.files.get(fresh=fresh)
    if not dynamic:
        return files
    jobs = current.all.dynamic if current.all else DynamicJobs()
    # The files can be read and edited without the ledger. Whatever needs it says what is wrong.
    with suppress(DulyError):
        if not isinstance(deployment, Deployment) or deployment.has_history:
            jobs = jobs.refreshed(deployment.ledger.connection)
    with current.lock:
        current.all = files.with_dynamic(jobs, current.all)
        return current.all


def file_jobs(engine: "Engine") -> "JobRegistry":
    """Return the jobs of the files, for code that runs in the application itself."""
    return _of_engine(engine).files.get()
