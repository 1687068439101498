"""Every adopted app gets these parts, so that it can finish what was begun while it was durable."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import signals
from celery.worker import WorkController

from duly.celery import patches
from duly.celery.durable import chords, intake, messages, reminders
from duly.celery.durable.publishing import PublishingMixin
from duly.celery.engine import Engine
from duly.errors import Unavailable, UsageError
from duly.ledger import Ledger


def install(engine: Engine) -> None:
    def on_worker_init(sender: WorkController, **_: object) -> None:
        if sender.app is engine.app and engine.durable:
            _check(engine)
            intake.install(engine.app)

    def on_worker_ready(sender: WorkController, **_: object) -> None:
        if sender.app is engine.app and engine.has_ledger:
            reminders.start(Ledger(engine.ledger.connection.clone(retry_for=0)))

    def send_task(stock: Callable[..., object], *args: object, **options: object) -> object:
        if engine.durable and options.get("producer", True) is None:  # as `apply_async` gives it
            options["producer"] = options.get("publisher") or amqp.on_demand_producer
        return stock(*args, **options)

    amqp: Any = engine.app.amqp
    patches.wrap_send_task(engine.app, send_task)
    patches.extend_amqp(engine.app, PublishingMixin)
    patches.wrap_chord_run(chords.run_chord)
    signals.worker_init.connect(on_worker_init, weak=False)
    signals.worker_ready.connect(on_worker_ready, weak=False)


def _check(engine: Engine) -> None:
    try:
        messages.on_interruption(engine.app)
        with suppress(Unavailable):
            engine.ledger.connection.check_for_work()
    except UsageError as error:
        sys.exit(f"Error: {error}")
