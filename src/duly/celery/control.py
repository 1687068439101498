"""Celery's `revoke`, for runs: stored in the ledger, so it holds when no worker is listening."""

from typing import Any

from celery.app.control import Control as StockControl
from kombu.utils.functional import maybe_list

from duly.celery import registry


class Control(StockControl):
    def broadcast(self, command: str, arguments: Any = None, *more: Any, **options: Any) -> Any:
        engine = registry.current_engine()
        if command in ("revoke", "terminate") and engine.has_ledger:
            for run in maybe_list((arguments or {}).get("task_id")) or ():
                if engine.ledger.runs.find(run):
                    engine.ledger.runs.cancel(run, "revoked through Celery")
        return super().broadcast(command, arguments, *more, **options)
