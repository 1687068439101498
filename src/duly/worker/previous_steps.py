"""Finds the output of a step that ran before the current one, for `current_run().result()`."""

from collections.abc import Iterator

from duly.graph import Graph
from duly.ledger.records import split_address
from duly.worker.attempt import Attempt


def output(attempt: Attempt, name: str) -> tuple[str, bytes] | None:
    """Return the full name and the output of the nearest finished step of that name."""
    ledger, run = attempt.context.ledger, attempt.claim.run
    graph, address = attempt.graph, attempt.claim.address
    generation = ledger.runs.get(run).get("generation")
    while True:
        prefix = split_address(address)[0]
        names = dict(_candidates(graph, address, name))
        for found, record in ledger.history.fields(run, "step", list(names)).items():
            # A retry may have taken another branch.
            current = record.get("generation") == generation
            if current and record["state"] == "succeeded" and "output" in record:
                return names[found], ledger.values.load(run, record["output"])
        if not prefix:
            return None
        # Go on in the graph of the step that returned this canvas.
        address = ledger.history.fields(run, "frame", [prefix])[prefix]["back"]
        graph = ledger.graph_of(run, split_address(address)[0])


def _candidates(graph: Graph, address: str, name: str) -> Iterator[tuple[str, str]]:
    """Yield addresses and names, latest first. Skip steps in another `each`: they have many outputs."""
    prefix, number, indices = split_address(address)
    around = enclosing_eaches(graph, number)
    for other in reversed(range(len(graph.positions))):
        node = graph.positions[other].node
        if other != number and (node.name == name or node.name.endswith(f".{name}")):
            its = enclosing_eaches(graph, other)
            if its == around[: len(its)]:
                yield prefix + ".".join([str(other), *indices[: len(its)]]), node.name


def enclosing_eaches(graph: Graph, number: int | None) -> list[int]:
    """Return the `each` nodes around a node, outermost first."""
    found: list[int] = []
    while number is not None and (number := graph.positions[number].up) is not None:
        if graph.positions[number].node.kind == "each":
            found.insert(0, number)
    return found
