"""A deferred call is kept outside its run until its step has read the reply, which it may never do."""

from collections.abc import Iterable
from typing import Any

from duly.ai.batches import store
from duly.ledger import Ledger, RunRecord
from duly.ledger.erasing import HistoryExtension


class DeferredHistory(HistoryExtension):
    def erase(self, ledger: Ledger, run: RunRecord) -> Iterable[tuple[str, Any]]:
        if "spend" in run:
            store.erase(ledger, run["id"])
        return ()


HISTORY_EXTENSIONS = [DeferredHistory()]
