"""A thread of each scheduler and worker, which saves, trims and prunes ended runs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from duly.config.settings import Retention
from duly.config.snapshot import Snapshot, current_snapshot
from duly.config.workspace import Workspace
from duly.errors import DulyError, HistoryUnavailable, Unavailable, UsageError
from duly.ledger import Ledger, erasing, keys, saving
from duly.ledger.orphans import Orphans

logger = logging.getLogger("duly")

_HIGH, _CRITICAL = 0.6, 0.85  # shares of the server's maxmemory
_START_SECONDS, _MAINTAIN_SECONDS, _PRUNE_SECONDS, _ALERT_SECONDS = 3, 2, 3600, 30
_MIN_SECONDS = 5  # an ended run stays in Redis this long, even when memory is critical
# How long runs gather before they are saved. A worker waits longer, so it acts only when no scheduler
# does: its process may have tasks to run, and its disk is the less likely to be kept.
_SCHEDULER_SECONDS, _WORKER_SECONDS = 0.5, 2


class RetentionService:
    def __init__(self, ledger: Ledger, workspace: Workspace | None = None) -> None:
        self._ledger, self._workspace = ledger, workspace
        self._orphans = Orphans(ledger.connection)
        self._pruning: Iterator[None] = iter(())
        self._prune_at, self._renames = 0.0, 0
        self._problem: str | None = None

    def save(self, patience: float = 0) -> bool:
        """Save runs until none is left or a moment has passed, if they have waited for `patience`."""
        if (waited := self._waited()) is None or waited < patience:
            return False
        deadline = time.monotonic() + 1
        try:
            while saving.save(self._ledger) and time.monotonic() < deadline:
                pass
        except HistoryUnavailable as error:
            self._report(error)
            # Judged by the ledger, so that one host's trouble is no alert while another saves the runs.
            if (self._waited() or 0) >= _ALERT_SECONDS:
                text = f"finished runs are waiting in Redis. {error}"
                self._ledger.notices.post(saving.ALERT, saving.ALERT, text)
            return False
        self._problem = None
        return True

    def _waited(self) -> float | None:
        """Return for how long a run has been waiting while none was saved."""
        oldest, last = self._ledger.connection.pipeline(
            [("ZRANGE", keys.UNSAVED, 0, 0, "WITHSCORES"), ("HGET", keys.META, "saved")]
        )
        if not oldest:
            return None
        # In either direction, since the clock may have been set back.
        return abs(self._ledger.history.now() - max(float(oldest[1]), int(last or 0)) / 1000)

    def _report(self, error: HistoryUnavailable) -> None:
        self._ledger.location.forget()
        if self._problem != str(error):
            logger.error("Finished runs stay in Redis. %s", error)
        self._problem = str(error)

    def maintain(self, policy: Retention, config: Snapshot | None = None) -> bool:
        """Trim some runs from Redis, and with `config` prune history. Return whether more is due."""
        ledger, now = self._ledger, self._ledger.history.now()
        self._orphans.look(now)
        try:
            if (renames := ledger.connection.call("LLEN", keys.RENAMES)) != self._renames:
                ledger.renames.finish_everywhere()
                self._renames = renames
            more = policy.archive and saving.trim_older(
                ledger, now - self._stay(policy), policy.ids
            )
            if config and abs(now - self._prune_at) >= _PRUNE_SECONDS:
                self._pruning, self._prune_at = erasing.prune(ledger, config), now
            return next(self._pruning, False) is None or more
        except HistoryUnavailable as error:
            self._report(error)
            return False

    def is_full(self) -> bool:
        used, most = self._memory()
        return used > _CRITICAL * most

    def _memory(self) -> tuple[int, float]:
        info = self._ledger.history.server("memory")
        return int(info["used_memory"]), int(info.get("maxmemory", 0)) or float("inf")

    def _stay(self, policy: Retention) -> float:
        """Return how long after its end a run leaves Redis: sooner, if memory is short."""
        used, most = self._memory()
        if used > _CRITICAL * most:
            return min(policy.after, policy.at_least, _MIN_SECONDS)
        if used > min(policy.memory, _HIGH * most):
            return min(policy.after, policy.at_least)
        return policy.after

    def maintain_by_settings(self) -> bool:
        """Go by `policies/`. If that cannot be read, raise: the defaults might delete too much."""
        config = current_snapshot(self._workspace) if self._workspace else None
        return self.maintain(config.settings.retention if config else Retention(), config)

    def serve(self, *, is_scheduler: bool) -> None:
        patience = _SCHEDULER_SECONDS if is_scheduler else _WORKER_SECONDS
        saved_at = maintain_at = 0.0
        with suppress(DulyError):  # so that an archive of format 1 is imported at the first start
            self._ledger.store.existing()
        while True:
            pause = 1.0
            try:
                # Whoever has just saved goes on, so that the others never find that runs have waited.
                if self.save(0 if time.monotonic() < saved_at + 1 else patience):
                    saved_at = time.monotonic()
                    pause = 0.5 * (
                        self._ledger.connection.call("ZCARD", keys.UNSAVED) < saving.BATCH
                    )
                if time.monotonic() >= maintain_at:
                    maintain_at = time.monotonic() + _MAINTAIN_SECONDS
                    erasing.delete_files(self._ledger, self._workspace)
                    has_turn = is_scheduler or time.monotonic() < saved_at + 60
                    if has_turn or not self._ledger.history.beat_is_running():
                        deadline = time.monotonic() + 1
                        while self.maintain_by_settings():
                            if time.monotonic() > deadline:
                                pause = maintain_at = 0
                                break
            except (Unavailable, UsageError):  # the scheduler and the workers report both
                pass
            except Exception:
                logger.exception("Maintaining the history failed, and is tried again in 10 s.")
                pause = 10
            time.sleep(pause)


def make_room(ledger: Ledger, workspace: Workspace | None) -> None:
    """Trim runs until the server is no longer full, or nothing more can go.

    A worker does this as it starts, since Celery's own start fails on a broker that takes no writes.
    """
    with suppress(DulyError):  # the worker reports what is wrong with the server or the policies
        ledger.connection.send([("PING",)])  # once, so that an outage delays nothing
        service = RetentionService(ledger, workspace)
        while service.is_full() and service.save() | service.maintain_by_settings():
            pass


def start(
    ledger: Ledger, workspace: Workspace | None, worker_ready: threading.Event | None = None
) -> None:
    def serve() -> None:
        if worker_ready:  # so that it forks first; but on a full server it may never be ready
            worker_ready.wait(_START_SECONDS)
        RetentionService(ledger, workspace).serve(is_scheduler=not worker_ready)

    # They are imported before the thread starts, since a fork must not meet an import's lock.
    _ = erasing.HISTORY_EXTENSIONS.items
    threading.Thread(target=serve, name="retention", daemon=True).start()
