"""Where a retry starts a job's work over, so that it neither begins in a half-finished folder nor
keeps an output that failed its checks. A run's `rewind` holds these step addresses:

to           the step to start again from
first, last  a run that fails between the start of `first` and the end of `last` starts over
work         the last step of the work, for a job that has a setup stage

The ledger's lua/lib/retries.lua applies it to the failure policy's tries, and to `duly retry`.
"""

from duly.graph import Graph
from duly.jobs.stage_names import VERIFY
from duly.ledger.records import Rewind


def plan(graph: Graph, setup: range, work: range) -> Rewind | None:
    """`setup` and `work` are the indexes of those stages in the graph's outermost chain."""
    addresses = [str(number) for number in graph.walk()]
    stages = dict(zip((node.step for node in graph.chain), addresses, strict=True))
    verify, end = stages.get(VERIFY), addresses[work[-1]]
    if setup:
        first = addresses[setup[0]]
        return {"to": first, "first": first, "last": verify or end, "work": end}
    return {"to": addresses[work[0]], "first": verify, "last": verify} if verify else None
