"""Keeps Redis small: a thread of each scheduler and worker moves ended runs to the archive."""

import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from duly.config.settings import Retention
from duly.config.snapshot import current_snapshot
from duly.config.workspace import Workspace
from duly.errors import DulyError, Unavailable, UsageError
from duly.ledger import Ledger
from duly.ledger.archiving import Archiver
from duly.ledger.orphans import Orphans

logger = logging.getLogger("duly")

_NOTICE = "archive"
_HIGH, _CRITICAL = 0.6, 0.85  # shares of the server's maxmemory
_START_SECONDS = 3
_MIN_SECONDS = 5  # that an ended run stays, even when memory is critical


class RetentionService:
    def __init__(self, ledger: Ledger) -> None:
        if not (folder := ledger.archive.folder):
            raise UsageError("This ledger has no folder for its archive.")
        self._ledger, self._folder = ledger, folder
        self._archiver = Archiver(ledger.connection, ledger.values, folder)
        self._orphans = Orphans(ledger.connection)
        self._cursor: str | None = None
        self._idle_batches = 0  # in this scan, that found only runs which must stay
        self._failing: bool | None = None  # None until it is known: an alert may be left over

    def run_once(self, policy: Retention) -> float:
        """Archive some of what is due. Return the seconds until it is worth looking again."""
        now = self._ledger.history.now()
        day = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%d}"
        try:
            age = self._min_age(policy)
            deleted, self._cursor = self._archiver.move(
                now - age, policy.ids, day, self._cursor, writable=not self._failing
            )
        except Unavailable:
            raise
        except (OSError, DulyError) as error:
            self._set_alert(
                f"Runs stay in Redis, because {self._folder} cannot be written: {error}"
            )
            return 5
        if deleted:
            self._set_alert(None)
        if self._cursor:
            self._idle_batches += not deleted
            return 0 if deleted else 0.05
        self._orphans.look(now)
        pause, self._idle_batches = min(60, self._idle_batches + (0.2 if deleted else 2)), 0
        return pause

    def is_full(self) -> bool:
        used, most = self._memory()
        return used > _CRITICAL * most

    def _memory(self) -> tuple[int, float]:
        info = self._ledger.history.server("memory")
        return int(info["used_memory"]), int(info.get("maxmemory", 0)) or float("inf")

    def _min_age(self, policy: Retention) -> float:
        """Return how long ago a run must have ended to be archived: less, if memory is short."""
        used, most = self._memory()
        if used > _CRITICAL * most:
            return min(policy.after, policy.at_least, _MIN_SECONDS)
        if used > min(policy.memory, _HIGH * most):
            return min(policy.after, policy.at_least)
        return policy.after

    def _set_alert(self, problem: str | None) -> None:
        if self._failing == bool(problem):
            return
        if problem:
            logger.error("%s", problem)
            self._ledger.notices.post(_NOTICE, "retention", problem)
        else:
            self._ledger.notices.clear(_NOTICE)
        self._failing = bool(problem)


def make_room(ledger: Ledger, workspace: Workspace | None) -> None:
    """Archive until the server is no longer full, or nothing more can go.

    A worker does this as it starts, since Celery's own start fails on a broker that takes no writes.
    """
    with suppress(DulyError):  # the worker reports what is wrong with the server or the policies
        ledger.connection.send([("PING",)])  # once, so that an outage delays nothing
        service, policy = RetentionService(ledger), _policy(workspace)
        while policy.archive and service.is_full() and service.run_once(policy) < 1:
            pass


def _policy(workspace: Workspace | None) -> Retention:
    return current_snapshot(workspace).settings.retention if workspace else Retention()


def start(
    ledger: Ledger, workspace: Workspace | None, worker_ready: threading.Event | None = None
) -> None:
    """While the policy cannot be read, nothing is archived: the defaults may not be wanted.

    A worker archives only while no scheduler runs, whose disk is the likelier one to be kept.
    """

    def loop() -> None:
        if worker_ready:  # so that it forks first; but on a full server it may never be ready
            worker_ready.wait(_START_SECONDS)
        service = RetentionService(ledger)
        while True:
            pause = 2.0
            try:
                policy = _policy(workspace)
                has_turn = not worker_ready or not ledger.history.beat_is_running()
                if policy.archive and has_turn:  # the ledger lets one place archive at a time
                    pause = service.run_once(policy)
            except (Unavailable, UsageError):  # the scheduler and the workers report both
                pass
            except Exception:
                logger.exception("Archiving failed, and is tried again in a minute.")
                pause = 60
            time.sleep(pause)

    threading.Thread(target=loop, name="retention", daemon=True).start()
