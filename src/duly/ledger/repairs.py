"""Finding open runs that nothing would ever wake. lua/repair.lua has the checks."""

import logging
import time
from typing import NamedTuple

from duly.ledger import replies
from duly.ledger.connection import Connection, Request

logger = logging.getLogger("duly")


class Inspection(NamedTuple):
    faults: dict[str, str]  # by run
    whole: bool  # whether there was time to look at every open run


def repair(connection: Connection) -> int:
    """Look at the next few open runs, and fix or fail any that is stuck. Say how many."""
    for run, what in (faults := connection.run(replies.REPAIR, {"fix": True})["faults"]):
        logger.warning("Run %s was stuck, and has been fixed or failed: %s.", run, what)
    return len(faults)


def inspect(connection: Connection, seconds: float) -> Inspection:
    """Look at the open runs for up to so long, and change nothing."""
    faults: dict[str, str] = {}
    request: Request = {"fix": False}
    deadline = time.monotonic() + seconds
    while True:
        reply = connection.run(replies.REPAIR, request)
        faults |= dict(reply["faults"])
        if "cursor" not in reply or time.monotonic() > deadline:
            return Inspection(faults, "cursor" not in reply)
        request["cursor"] = reply["cursor"]
