"""What a pause does to the slots that were recorded before it."""

import math
from collections.abc import Collection

from duly.ledger import Ledger


def skip_queued_slots(ledger: Ledger, names: Collection[str]) -> None:
    """Skip the jobs' slots that have not started. A backfill can still run them.

    The newest go first, or each would hand its turn to the next, which a worker could then start.
    """
    for run in ledger.history.opened(0, math.inf) if names else ():
        is_slot = "slot" in run and not run.keys() & {"parent", "generation"}
        if is_slot and run["name"] in names and "started" not in run:
            ledger.runs.skip_unstarted(run["id"], "the job is paused")
