"""An alert is sent by a run of its own, whose input quotes other runs' errors and drafts."""

from collections.abc import Iterable, Iterator
from typing import Any

from duly.delivery.outbox import ALERT, Outbox
from duly.history import Search
from duly.ledger import Ledger, RunRecord
from duly.ledger.erasing import HistoryExtension


def message_of(ledger: Ledger, run: RunRecord) -> dict[str, Any]:
    """Return what an alert's run says of its message. For any other run, it is empty."""
    given = ledger.values.read(run["id"], run["input"]) if run["name"] == ALERT else None
    return given if isinstance(given, dict) else {}


class AlertHistory(HistoryExtension):
    def quoting(self, ledger: Ledger, since: float) -> Iterator[tuple[str, RunRecord]]:
        for alert in ledger.history.search(Search(ALERT, since=since)):
            yield from ((run, alert) for run in message_of(ledger, alert).get("runs", ()))

    def erase(self, ledger: Ledger, run: RunRecord) -> Iterable[tuple[str, Any]]:
        Outbox(ledger.connection).drop_alerts(run["id"])
        return ()


HISTORY_EXTENSIONS = [AlertHistory()]
