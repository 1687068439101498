"""Gives a retried run what has been mended in its job since it failed, such as a command or a timeout.

The run keeps the shape of its graph, since its steps' records go by their places in that.
"""

from collections import defaultdict
from copy import deepcopy

from duly.config.snapshot import REFUSED
from duly.errors import DefinitionError, DulyError
from duly.graph import Graph, Node
from duly.jobs.registry import JobRegistry
from duly.ledger import RunRecord

_OF_ANY_STEP = ("time_limit", "soft_time_limit", "queue")
# The arguments of a flow's own steps may have been given for this run alone.
_OF_A_STAGE = (*_OF_ANY_STEP, "args", "kwargs")


def mended_graph(registry: JobRegistry, run: RunRecord) -> Graph | None:
    """Return the run's graph with its job's present options, unless that is the same."""
    if not (job := registry.find(run["name"])):
        return None
    if job.source in registry.config.held_back:
        raise DefinitionError("\n".join([*registry.problems, REFUSED]))
    own = registry.engine.ledger.graphs.load(run["graph"])
    # Compile the job as if it ran `after` another, since that form needs no input.
    present = _by_step(job.as_follower(registry.engine).graph)
    mended = Graph(deepcopy(own.chain))
    failed = run.get("failed", "").partition(".")[0]
    failed_step = own.positions[int(failed)].node.step if failed.isdecimal() else ""
    if _is_stage(failed_step) and failed_step not in present:
        raise DulyError(
            f"Job {job.name!r} no longer has the stage at which run {run['id']} failed, "
            f"{failed_step}. Start a new run with `duly run {job.name}`."
        )
    for step, nodes in _by_step(mended).items():
        _mend(nodes, present.get(step, []), _OF_A_STAGE if _is_stage(step) else _OF_ANY_STEP)
    graph = Graph(mended.chain)
    return None if graph.text == own.text else graph


def _mend(old: list[Node], new: list[Node], options: tuple[str, ...]) -> None:
    """Nodes that have not changed stay as they are. So a channel that has only moved gets nothing twice."""

    def values(node: Node) -> list[object]:
        return [getattr(node, option) for option in options]

    had, has = list(map(values, old)), list(map(values, new))
    changed = [node for node in old if values(node) not in has]
    changes = [x for x in has if x not in had]
    for node, change in zip(changed, changes, strict=True) if len(changed) == len(changes) else ():
        for option, value in zip(options, change, strict=True):
            setattr(node, option, value)


def _by_step(graph: Graph) -> dict[str, list[Node]]:
    nodes = defaultdict[str, list[Node]](list)
    for position in graph.positions:
        if position.node.kind == "step":
            nodes[position.node.step].append(position.node)
    return nodes


def _is_stage(step: str) -> bool:
    return step.startswith("duly.")
