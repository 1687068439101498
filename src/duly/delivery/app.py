"""While no scheduler is running, each worker watches the jobs and sends the alerts in its place."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

from celery import signals

from duly.celery.engine import Engine
from duly.celery.extensions import AppExtension
from duly.errors import Full, Unavailable

logger = logging.getLogger("duly")

_CHECK_SECONDS = 2


class WithoutScheduler(AppExtension):
    def install(self, engine: Engine) -> None:
        stopping = threading.Event()

        def on_ready(sender: Any, **_: object) -> None:
            if sender.app is engine.app and engine.has_ledger:
                stopping.clear()
                threading.Thread(
                    target=_watch, args=(engine, stopping), name="watchdog", daemon=True
                ).start()

        signals.worker_ready.connect(on_ready, weak=False)
        # A worker that is stopping sends nothing. What it raised would arrive after the restart,
        # when it is no longer true.
        signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)


APP_EXTENSIONS = [WithoutScheduler()]


def _watch(engine: Engine, stopping: threading.Event) -> None:
    seen_at = time.monotonic()
    while not stopping.wait(_CHECK_SECONDS):
        try:
            if engine.ledger.history.beat_is_running():
                seen_at = time.monotonic()
            else:
                stand_in(engine, time.monotonic() - seen_at)
        except (Unavailable, Full):  # a scheduler would have been cut off too
            seen_at = time.monotonic()
        except Exception:
            logger.exception("The jobs could not be checked, and are again in a minute.")
            time.sleep(60)


def stand_in(engine: Engine, absent_for: float) -> None:
    """Do what a scheduler does to keep the owner told. Several workers may, and each alert goes once."""
    # Imported here, since every process that makes the app loads this module.
    from duly.delivery import alerts
    from duly.jobs import watchdog
    from duly.schedule import journal

    if not watchdog.report_all(engine.ledger, absent_for):
        return
    alerts.summarise(engine)
    alerts.dispatch(engine)
    with suppress(OSError):  # their lines wait in the ledger
        while engine.workspace and journal.flush(engine.ledger, engine.workspace):
            pass
