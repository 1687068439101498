"""Has every worker save ended runs in history, in case no scheduler is running."""

import threading
from typing import Any

from celery import signals

from duly.celery.engine import Engine
from duly.ledger import retention


def install(engine: Engine) -> None:
    def on_setup(instance: Any, **_: object) -> None:
        if instance.app is engine.app and engine.has_ledger:
            retention.make_room(engine.ledger, engine.workspace)
            ready = threading.Event()
            signals.worker_ready.connect(lambda **_: ready.set(), weak=False)
            retention.start(engine.ledger, engine.workspace, ready)

    signals.celeryd_after_setup.connect(on_setup, weak=False)
