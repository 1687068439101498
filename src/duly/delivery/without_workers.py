"""A scheduler sends the alerts itself while no worker can, or nobody would hear that none is running."""

import logging
import os
import uuid

from duly.celery.engine import Engine
from duly.celery.worker_app import CeleryWorkerApp
from duly.delivery import steps
from duly.delivery.outbox import ALERT
from duly.errors import Unavailable
from duly.ledger import Ledger, keys
from duly.ledger.records import ALERT_PRIORITY
from duly.ledger.work import ClaimLost, Commit, ExecutorClient
from duly.operations import status
from duly.worker import execute
from duly.worker.attempt import Attempt, ExecutorContext

logger = logging.getLogger("duly")

_STEPS = (steps.draft.name, steps.send.name)
_NEWEST = 20  # of the alerts' runs, so many are looked at


def is_needed(ledger: Ledger) -> bool:
    ids = next(ledger.history.pages(keys.RUNS_OF + ALERT), [])
    if all("ended" in run for run in ledger.history.in_redis(ids[:_NEWEST])):
        return False
    return not status.workers(ledger) or any(x.step in _STEPS for x in status.unserved(ledger))


def send_alerts(engine: Engine) -> None:
    """Run the alerts' steps that are due, as an executor that takes nothing else."""
    ledger, name = (
        Ledger(engine.ledger.connection),
        f"beat#{uuid.uuid4().hex}",
    )
    try:
        ledger.leases.sweep([])  # which ends their waits for a retry, or for the end of quiet hours
        queues = [
            x for x in ledger.history.ready_queues() if keys.split_ready_queue(x)[0] in _STEPS
        ]
        if not queues:
            return
        client = ExecutorClient(ledger.connection, ledger.values, name, queues, ALERT_PRIORITY)
        client.register(
            {"worker": "", "worker_pid": 0, "pid": os.getpid(), "host": "", "queues": []}
        )
        context = ExecutorContext(CeleryWorkerApp(engine, "beat", []), ledger, client)
        commits = list[Commit]()
        try:
            while claims := client.exchange(commits, capacity=1):
                attempts = (Attempt.of(context, claim) for claim in claims)
                commits = [execute.run(x) if isinstance(x, Attempt) else x for x in attempts]
        finally:
            ledger.leases.report_death(name, [], None, charged=False)
    except (Unavailable, ClaimLost):  # the next look, or a worker that has come, goes on
        pass
    except Exception:
        logger.exception("The scheduler could not send the alerts.")
