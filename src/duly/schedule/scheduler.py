"""The scheduler that `celery beat` runs: RedBeat's entries, order and lock, with duly's firing.

The lock only saves work. A slot is recorded once because the ledger compares and advances its entry
in one script, so a scheduler that has lost the lock without knowing it does no harm.
"""

import logging
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import redis
from celery import Celery
from kombu.exceptions import OperationalError
from redbeat.schedulers import RedBeatScheduler, ensure_conf, get_redis

from duly.celery import urls
from duly.celery.app import current_engine
from duly.errors import Full, Unavailable, UsageError
from duly.ledger import retention
from duly.ledger.timetable import Due
from duly.schedule import journal
from duly.schedule.entries import Entries
from duly.schedule.services import scheduler_services

logger = logging.getLogger("duly")

LOCK_SECONDS, RENEW_SECONDS, TICK_SECONDS = 3, 1, 0.5
_BATCH, _IDLE_SECONDS = 1000, 0.1


class Scheduler(RedBeatScheduler):  # type: ignore[misc]
    def __init__(self, app: Celery, **options: object) -> None:
        self._engine = current_engine()
        if options.get("lazy") and self._engine.workspace:
            # Refuse a wrong server now. From a tick, beat would hide the error in tracebacks.
            try:
                with suppress(Unavailable):
                    self._engine.ledger.connection.send([("PING",)])
            except UsageError as error:
                sys.exit(f"Error: {error}")
        super().__init__(app, **options | {"lazy": True})
        conf = ensure_conf(app)
        self._entries = Entries(self._engine.ledger, conf)
        self._lock = get_redis(app).lock(conf.lock_key, timeout=LOCK_SECONDS, blocking=False)
        # Otherwise RedBeat would block for the lock as beat starts, and exit on losing it.
        self.lock_key = None
        self._services = [x(self._engine, self._entries) for x in scheduler_services.items]
        self._renew_at = self._log_error_at = self._clock_checked_at = 0.0
        self._unstarted = deque(self._services)
        self._started = False
        self._outage = False
        if not options.get("lazy"):  # beat makes a lazy one for its banner
            retention.start(self._engine.ledger, self._engine.workspace)

    def tick(self, **_: object) -> float:
        """Do what is due, and return the seconds until the next tick."""
        try:
            with self._engine.ledger.store.if_reachable():  # no slot or alert waits for history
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
            while self._unstarted:  # if one raises, those before it must not start twice
                self._unstarted[0].start()
                self._unstarted.popleft()
            self._started = True
        known, now, due, next_due = self._entries.timetable.look(_BATCH)
        if not known:  # the server has lost its data
            for service in self._services:
                service.on_data_loss()
            self.setup_schedule()
        if not self._hold_lock():
            return TICK_SECONDS
        if abs(now - self._clock_checked_at) >= RENEW_SECONDS:
            self._clock_checked_at = now
            if self._entries.follow_clock(now):
                self._reset_celery_entries()
                return 0
        jobs = [entry for entry in due if entry.version]
        try:
            self._entries.fire(jobs, now)
        except Full:  # its slots wait, but its alerts must not
            self._housekeeping(now)
            raise
        for entry in due:
            if not entry.version:
                self._send_celery_entry(entry, now)
        wake_at = time.monotonic() + min(TICK_SECONDS, (next_due or now + 1) - now + 0.001)
        # Housekeeping waits for an idle moment, so that it never makes a slot late.
        if jobs or (wake_at - time.monotonic() > _IDLE_SECONDS and self._housekeeping(now)):
            return 0
        return max(0, wake_at - time.monotonic())

    def _housekeeping(self, now: float) -> bool:
        """Tick the services and write the log files. Return whether there is more to write."""
        ledger, workspace = self._engine.ledger, self._engine.workspace
        for service in self._services:
            with suppress(Full):  # it can wait, and the others may make room
                service.tick(now)
        try:
            return bool(workspace and journal.flush(ledger, workspace))
        except OSError as error:
            if now >= self._log_error_at:  # their lines wait in the ledger, and every tick tries
                self._log_error_at = now + 600
                logger.error("The log files cannot be written: %s", error)
            return False

    def _hold_lock(self) -> bool:
        if time.monotonic() >= self._renew_at:
            try:
                self._lock.reacquire()
            except redis.exceptions.LockError:
                try:
                    if not self._lock.acquire():
                        # Its holder may have died before the server's clock was set back.
                        self._lock.redis.pexpire(self._lock.name, LOCK_SECONDS * 1000, lt=True)
                        return False
                    logger.info("This scheduler leads now.")
                except redis.OutOfMemoryError:  # a full server gives nobody the lock, so all lead
                    pass
            self._renew_at = time.monotonic() + RENEW_SECONDS
        return True

    def _send_celery_entry(self, due: Due, now: float) -> None:
        try:
            entry = self.Entry.from_key(due.key, app=self.app)
        except (KeyError, ValueError, TypeError) as error:
            logger.error("Entry %s cannot be read, and is passed over: %r", due.key, error)
            self._entries.timetable.postpone(due.key, now + 60)
        else:
            self.maybe_due(entry, **self._maybe_due_kwargs)

    def _reset_celery_entries(self) -> None:
        """RedBeat counts from an entry's last run, which the clock may have left in the future."""
        for name in self.app.conf.beat_schedule:
            with suppress(KeyError):
                entry = self.Entry.from_key(self.Entry.generate_key(self.app, name), app=self.app)
                if entry.last_run_at and entry.last_run_at > self.app.now():
                    entry.reschedule()

    def close(self) -> None:
        with suppress(redis.RedisError):
            self._lock.release()
        super().close()


def run_beside(app: Celery) -> None:
    """Schedule duly's jobs in a thread, beside whichever scheduler an adopted app has chosen."""
    own = Celery(set_as_current=False, fixups=[])
    own.conf.update(urls.connect_redbeat(own, current_engine().ledger.connection.url))
    own.conf.update(redbeat_key_prefix="duly:redbeat:", result_expires=None)

    def loop() -> None:
        scheduler = Scheduler(own)  # here, because its lock belongs to the thread that makes it
        while True:
            try:
                time.sleep(scheduler.tick())
            except Exception:
                logger.exception("The scheduler failed, and goes on.")
                time.sleep(5)

    threading.Thread(target=loop, name="duly", daemon=True).start()
