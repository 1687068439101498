"""Deletes the payloads of the events that an erased run was given. Their ids stay known."""

from collections.abc import Iterable
from typing import Any, cast

from duly.hooks.event_log import EventLog
from duly.hooks.records import EventRun
from duly.ledger import Ledger, RunRecord
from duly.ledger.erasing import HistoryExtension


class EventHistory(HistoryExtension):
    def erase(self, ledger: Ledger, run: RunRecord) -> Iterable[tuple[str, Any]]:
        if run.keys() & {"hook", "polled"}:
            EventLog(ledger.connection).erase_payloads(cast(EventRun, run))
        return ()


HISTORY_EXTENSIONS = [EventHistory()]
