"""Celery's `revoke` and `purge`, for runs. They act on the ledger, so they need no worker."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from celery import Celery
from celery.app.control import Control as StockControl
from kombu import Connection
from kombu.utils.functional import maybe_list

from duly.celery import patches
from duly.celery.durable import revoking
from duly.celery.engine import Engine
from duly.ledger import Ledger, queues
from duly.ledger.work import lease

# Events and `inspect` name a step by its run's id and its address.
_STEP_ID = re.compile(r"(.+):(?:start|(?:[0-9a-f]+/)?\d+(?:\.\d+)*)")


class Control(StockControl):
    def broadcast(self, command: str, arguments: Any = None, *more: Any, **options: Any) -> Any:
        if (engine := Engine.current) and engine.durable:
            revoking.note(engine, command, arguments or {})
        if command in ("revoke", "terminate") and (ledger := _ledger()):
            given = arguments or {}
            ids = maybe_list(given.get("task_id")) or []
            terminate = command == "terminate" or bool(given.get("terminate"))
            if len(revoke(ledger, ids, terminate)) == len(ids) and not options.get("reply"):
                return None  # no worker has a message to drop
        return super().broadcast(command, arguments, *more, **options)

    def purge(self, connection: Connection | None = None) -> int:
        runs = _purge_runs(list(self.app.amqp.queues.consume_from))
        return runs + (super().purge(connection) or 0)

    discard_all = purge


def revoke(ledger: Ledger, ids: Iterable[str], terminate: bool) -> list[str]:
    """Cancel the runs that these ids name, or name a step of. Return the ids that did."""
    found = []
    for given in ids:
        step = _STEP_ID.fullmatch(str(given))
        run = ledger.runs.find(str(given)) or (step and ledger.runs.find(step[1]))
        if run and "delivery_tag" not in run:  # a durable app's tasks are left to `revoking`
            ledger.runs.cancel(run["id"], "revoked through Celery", graceful=not terminate)
            found.append(given)
    return found


def purge_steps_too(app: Celery) -> None:
    patches.add_to_purge(app, lambda queue: _purge_runs([queue]))


def _purge_runs(names: Collection[str]) -> int:
    ledger = _ledger()
    if not ledger:
        return 0
    served = {queue for x in ledger.history.executors(silent_for=lease()) for queue in x["queues"]}
    return queues.purge(ledger.connection, names, served)


def _ledger() -> Ledger | None:
    engine = Engine.current
    return engine.ledger if engine and engine.has_ledger else None
