"""Celery's `revoke`, for runs: stored in the ledger, so it holds when no worker is listening."""

from typing import Any

from celery.app.control import Control as StockControl
from kombu.utils.functional import maybe_list

from duly.celery import registry


class Control(StockControl):
    def broadcast(self, command: str, arguments: Any = None, *more: Any, **options: Any) -> Any:
        engine = registry.current_engine()
        if command in ("revoke", "terminate") and engine.has_ledger:
            ids, runs = maybe_list((arguments or {}).get("task_id")) or [], engine.ledger.runs
            found = [run for run in ids if runs.find(run)]
            for run in found:
                runs.cancel(run, "revoked through Celery")
            if len(found) == len(ids):
                return None  # no worker has a message to drop
        return super().broadcast(command, arguments, *more, **options)
