"""Tells a worker's log of the interrupted tasks that wait in the inbox.

An adopted app has no channel for alerts, and the worker that ran such a task is usually dead. So
every worker reads the inbox, or the task would wait with nobody told.
"""

import logging
import threading
import time
from contextlib import suppress
from itertools import islice

from duly.errors import DulyError
from duly.ledger import Ledger

logger = logging.getLogger("duly")

_SECONDS, _NEWEST = 2, 200


def start(ledger: Ledger) -> None:
    def serve() -> None:
        seen = set[tuple[str, str]]()
        while True:
            with suppress(DulyError):  # the worker reports an outage
                seen = log_new(ledger, seen)
            time.sleep(_SECONDS)

    threading.Thread(target=serve, name="duly inbox", daemon=True).start()


def log_new(ledger: Ledger, seen: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Log those that are not among the entries `seen`, and return the inbox's newest entries."""
    entries = list(islice(ledger.history.inbox(), _NEWEST))
    new = [entry for entry in entries if entry not in seen]
    for (run, _), step in zip(new, ledger.history.open_steps(new), strict=True):
        if step.get("asks") == "rerun":
            answers = "Run it again with `duly approve`, or fail it with `duly reject`"
            logger.error("Run %s waits in `duly inbox`. %s. %s.", run, step["reason"], answers)
    return set(entries)
