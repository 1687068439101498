"""Keeps Redis small: from a thread of a scheduler, it moves ended runs to the archive."""

import logging
import threading
import time
from datetime import UTC, datetime

from duly.errors import DulyError, Unavailable, UsageError
from duly.ledger import Ledger
from duly.ledger.archiving import Archiver
from duly.ledger.orphans import Orphans
from duly.policies.retention import Retention
from duly.policies.settings import read_settings
from duly.workspace import Workspace

logger = logging.getLogger("duly")

_NOTICE = "archive"
_TIGHT, _CRITICAL = 0.6, 0.85  # shares of the server's maxmemory
_LAST_RESORT = 5  # seconds that a run stays even then


class Retainer:
    def __init__(self, ledger: Ledger) -> None:
        if not (folder := ledger.archive.folder):
            raise UsageError("This ledger has no folder for its archive.")
        self._ledger, self._folder = ledger, folder
        self._archiver = Archiver(ledger.link, ledger.values, folder)
        self._orphans = Orphans(ledger.link)
        self._after: str | None = None
        self._fruitless = 0  # rounds of this pass that found only runs which must stay
        self._failing: bool | None = None  # None until it is known: an alert may be left over

    def round(self, policy: Retention) -> float:
        """Archive some of what is due. Return the seconds until it is worth looking again."""
        now = self._ledger.history.now()
        day = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%d}"
        try:
            age = self._age(policy)
            deleted, self._after = self._archiver.move(
                now - age, policy.ids, day, self._after, sound=not self._failing
            )
        except Unavailable:
            raise
        except (OSError, DulyError) as error:
            self._tell(f"Runs stay in Redis, because {self._folder} cannot be written: {error}")
            return 5
        if deleted:
            self._tell(None)
        if self._after:
            self._fruitless += not deleted
            return 0 if deleted else 0.05
        self._orphans.look(now)
        pause, self._fruitless = min(60, self._fruitless + (0.2 if deleted else 2)), 0
        return pause

    def _age(self, policy: Retention) -> float:
        """Return how long ago a run must have ended. The oldest go first, so this needs no finesse."""
        info = self._ledger.history.server("memory")
        used, most = int(info["used_memory"]), int(info.get("maxmemory", 0)) or float("inf")
        if used > _CRITICAL * most:
            return min(policy.after, policy.at_least, _LAST_RESORT)
        if used > min(policy.memory, _TIGHT * most):
            return min(policy.after, policy.at_least)
        return policy.after

    def _tell(self, trouble: str | None) -> None:
        if self._failing == bool(trouble):
            return
        if trouble:
            logger.error("%s", trouble)
            self._ledger.notices.post(_NOTICE, "retention", trouble)
        else:
            self._ledger.notices.clear(_NOTICE)
        self._failing = bool(trouble)


def start(ledger: Ledger, workspace: Workspace | None) -> None:
    """It reads the policy itself: under a broken file it must not fall back on the defaults."""

    def keep() -> None:
        retainer, stamps = Retainer(ledger), None
        policy = None if workspace else Retention()
        while True:
            pause = 2.0
            try:
                if workspace and stamps != (stamps := workspace.stamps("policies/**/*.toml")):
                    policy = read_settings(workspace).retention
                if policy and policy.archive:  # leader or not: pick.lua says whose turn it is
                    pause = retainer.round(policy)
            except (Unavailable, UsageError):  # the scheduler reports both
                pass
            except Exception:
                logger.exception("Archiving failed, and is tried again in a minute.")
                pause = 60
            time.sleep(pause)

    threading.Thread(target=keep, name="retention", daemon=True).start()
