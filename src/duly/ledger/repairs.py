"""Finding open runs that nothing would ever wake. lua/repair.lua has the checks."""

import logging
import time
from typing import NamedTuple

from duly.ledger.link import Link

logger = logging.getLogger("duly")


class Inspection(NamedTuple):
    faults: dict[str, str]  # by run
    whole: bool  # whether there was time to look at every open run


def mend(link: Link) -> int:
    """Look at the next few open runs, and mend or fail any that is stuck. Say how many."""
    for run, what in (faults := link.run("repair", {"mend": True})["faults"]):
        logger.warning("Run %s was stuck, and has been mended or failed: %s.", run, what)
    return len(faults)


def inspect(link: Link, seconds: float) -> Inspection:
    """Look at the open runs for up to so long, and change nothing."""
    faults: dict[str, str] = {}
    request, deadline = {"mend": False}, time.monotonic() + seconds
    while True:
        reply = link.run("repair", request)
        faults |= dict(reply["faults"])
        if "cursor" not in reply or time.monotonic() > deadline:
            return Inspection(faults, "cursor" not in reply)
        request["cursor"] = reply["cursor"]
