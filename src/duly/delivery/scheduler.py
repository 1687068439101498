"""Has the leading scheduler send the alerts and the daily summary."""

import threading

from duly.celery.engine import Engine
from duly.delivery import alerts, without_workers
from duly.schedule.entries import Entries
from duly.schedule.services import SchedulerService

_CHECK_SECONDS = 2


class Alerts(SchedulerService):
    def __init__(self, engine: Engine, entries: Entries) -> None:
        super().__init__(engine, entries)
        self._checked_at, self._sender = 0.0, threading.Thread()

    def tick(self, now: float) -> None:
        alerts.dispatch(self.engine)
        if abs(now - self._checked_at) < _CHECK_SECONDS:
            return
        self._checked_at = now
        alerts.summarise(self.engine)
        if not self._sender.is_alive() and without_workers.is_needed(self.engine.ledger):
            # In a thread, so that no slot waits for a slow channel.
            self._sender = threading.Thread(
                target=without_workers.send_alerts, args=(self.engine,), name="alerts", daemon=True
            )
            self._sender.start()


SERVICES = [Alerts]
