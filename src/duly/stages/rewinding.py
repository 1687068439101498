"""Where a run's work starts over, so that no try begins in a half-finished tree or keeps an
output that has failed its checks. A run's `rewind` holds addresses:

to           the step that is done anew, and with it all that follows
first, last  the run is spoiled from when it reaches the first until it has finished the last
work         the last step of the work, if that is in a capsule

lua/lib/jobs.lua applies it to the failure policy's tries, and to a plain `duly retry`.
"""

from duly.graph import Graph
from duly.ledger import Ledger, Record
from duly.stages import capsules, checks


def plan(graph: Graph, work: range) -> Record | None:
    """`work` is where the work stands in the graph's outermost chain."""
    addresses = [str(number) for number in graph.walk()]
    stages = dict(zip((node.step for node in graph.chain), addresses, strict=True))
    verify, end = stages.get(checks.STEP), addresses[work[-1]]
    if capsule := stages.get(capsules.STEP):
        return {"to": capsule, "first": capsule, "last": verify or end, "work": end}
    return {"to": addresses[work[0]], "first": verify, "last": verify} if verify else None


def with_capsule(ledger: Ledger, run: Record, redo: list[str]) -> list[str]:
    """Add the capsule to the steps of a `retry --from`, unless they leave finished work alone."""
    if not redo or "work" not in (rewind := run.get("rewind", {})):
        return redo
    graph = ledger.graphs.load(run["graph"])
    later = {graph.positions[n].node.name for n in list(graph.walk(int(rewind["work"])))[1:]}
    found = ledger.history.fields(run["id"], "step", [rewind["to"], rewind["work"]])
    capsule, work = (found.get(rewind[key], {}) for key in ("to", "work"))
    finished = work.get("state") == "succeeded" and work.get("era", 0) >= capsule.get("era", 0)
    return redo if finished and later.issuperset(redo) else [*redo, rewind["to"]]
