"""The scheduler that `celery beat` runs: RedBeat's entries, order and lock, with duly's firing.

The lock only saves work. A slot is recorded once because the ledger compares and advances its entry
in one script, so a scheduler that has lost the lock without knowing it does no harm.
"""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

import redis
from celery import Celery
from kombu.exceptions import OperationalError
from redbeat.schedulers import RedBeatScheduler, ensure_conf, get_redis

from duly.celery import registry, urls
from duly.delivery import alerts
from duly.errors import Full, Unavailable, UsageError
from duly.jobs import journal, retention
from duly.jobs.clock import Clock
from duly.jobs.publisher import Publisher
from duly.jobs.watchdog import Watchdog
from duly.ledger.timetable import Due

logger = logging.getLogger("duly")

LOCK_SECONDS, RENEW_SECONDS, TICK_SECONDS = 3, 1, 0.5
_AT_ONCE, _QUIET_SECONDS = 1000, 0.1


class Scheduler(RedBeatScheduler):  # type: ignore[misc]
    def __init__(self, app: Celery, **options: Any) -> None:
        self._engine = registry.current_engine()
        super().__init__(app, **options | {"lazy": True})
        conf = ensure_conf(app)
        self._clock = Clock(self._engine, conf)
        self._lock = get_redis(app).lock(conf.lock_key, timeout=LOCK_SECONDS, blocking=False)
        # Or RedBeat would block for the lock as beat starts, and exit on losing it.
        self.lock_key = None
        self._publisher = Publisher(self._engine, self._clock)
        self._watchdog = Watchdog(self._engine.ledger)
        self._renew_at = self._complain_at = 0.0
        self._started = False
        self._outage = False
        if not options.get("lazy"):  # beat makes a lazy one for its banner
            retention.start(self._engine.ledger, self._engine.workspace)

    def tick(self, **_: Any) -> float:
        """Do what is due, and return the seconds until the next tick."""
        try:
            pause = self._tick()
        except (Unavailable, redis.RedisError, OperationalError) as error:
            if not self._outage:
                logger.warning("The scheduler is waiting for Redis: %s", error)
            self._outage = True
            return TICK_SECONDS
        except UsageError as error:
            if self._engine.workspace:
                raise
            logger.error("No flow is scheduled. %s", error)  # the app's own schedule goes on
            return 60
        self._outage = False
        return pause

    def _tick(self) -> float:
        if not self._started:
            self._engine.ledger.history.now()  # refuses a newer ledger, before anything is written
            self.setup_schedule()  # Celery's own `beat_schedule`
            self._publisher.start()
            self._started = True
        known, now, due, following = self._clock.timetable.look(_AT_ONCE)
        if not known:  # the server has lost its data
            self._publisher.forgotten.set()
            self.setup_schedule()
        if not self._lead():
            return TICK_SECONDS
        jobs = [entry for entry in due if entry.version]
        self._clock.fire(jobs, now)
        for entry in due:
            if not entry.version:
                self._send_plain(entry, now)
        wake_at = time.monotonic() + min(TICK_SECONDS, (following or now + 1) - now + 0.001)
        # Chores wait for a quiet moment, so that they never make a slot late.
        if jobs or (wake_at - time.monotonic() > _QUIET_SECONDS and self._chores(now)):
            return 0
        return max(0, wake_at - time.monotonic())

    def _chores(self, now: float) -> bool:
        """Return whether there are more."""
        ledger, workspace = self._engine.ledger, self._engine.workspace
        self._watchdog.tick(self._publisher.settings.watchdog, now)
        with suppress(Full):  # they wait, and the other chores may make room
            alerts.dispatch(self._engine)
        try:
            return bool(workspace and journal.flush(ledger, workspace))
        except OSError as error:
            if now >= self._complain_at:  # their lines wait in the ledger, and every tick tries
                self._complain_at = now + 600
                logger.error("The log files cannot be written: %s", error)
            return False

    def _lead(self) -> bool:
        if time.monotonic() >= self._renew_at:
            try:
                self._lock.reacquire()
            except redis.exceptions.LockError:
                if not self._lock.acquire():
                    return False
                logger.info("This scheduler leads now.")
            self._renew_at = time.monotonic() + RENEW_SECONDS
        return True

    def _send_plain(self, due: Due, now: float) -> None:
        try:
            entry = self.Entry.from_key(due.key, app=self.app)
        except (KeyError, ValueError, TypeError) as error:
            logger.error("Entry %s cannot be read, and is passed over: %r", due.key, error)
            self._clock.timetable.postpone(due.key, now + 60)
        else:
            self.maybe_due(entry, **self._maybe_due_kwargs)

    def close(self) -> None:
        with suppress(redis.RedisError):
            self._lock.release()
        super().close()


def run_beside(app: Celery) -> None:
    """Keep duly's jobs in a thread, beside whichever scheduler an adopted app has chosen."""
    own = Celery(set_as_current=False, fixups=[])
    own.conf.update(urls.connect_redbeat(own, registry.current_engine().ledger.link.url))
    own.conf.update(redbeat_key_prefix="duly:redbeat:", result_expires=None)

    def keep() -> None:
        scheduler = Scheduler(own)  # here, because its lock belongs to the thread that makes it
        while True:
            try:
                time.sleep(scheduler.tick())
            except Exception:
                logger.exception("The scheduler failed, and goes on.")
                time.sleep(5)

    threading.Thread(target=keep, name="duly", daemon=True).start()
