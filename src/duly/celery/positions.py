"""What `self.request` says about a task's place in its canvas: its parent, group and chain."""

from functools import cache, lru_cache
from typing import Any

from celery.canvas import Signature

from duly.errors import UsageError
from duly.graph import Graph, Node
from duly.graph.nodes import first_nodes
from duly.ledger.records import Address, MessageRecord, split_address
from duly.worker.attempt import Attempt

_LONGEST_CHAIN = 1000  # each attempt gets a copy, so a longer one is cut short


class _Upcoming(Signature):
    """A task that the ledger will start. Celery's tracer sends it too, which must do nothing."""

    def apply_async(self, *args: Any, **options: Any) -> Any:
        return None if "parent_id" in options else super().apply_async(*args, **options)


class _Layout:
    """Who comes before and after each node of a graph. Nodes are named by their numbers."""

    def __init__(self, graph: Graph) -> None:
        self._graph, positions = graph, graph.positions
        self.first_tasks, self.next_tasks = cache(self._first_tasks), cache(self._next_tasks)
        self._previous = {x.next: number for number, x in enumerate(positions)}
        # The nodes of a chain share one list, last task first, and each has a part of it.
        self.chains: dict[int, tuple[list[_Upcoming], int]] = {}
        self.callbacks: dict[int, _Upcoming] = {}
        for number in reversed(range(len(positions))):
            if (following := positions[number].next) is None:
                continue
            rest, _ = self.chains.get(following, ([], 0))
            if (node := positions[following].node).through:
                self.callbacks[number] = _signature(node)
            else:
                rest.append(_signature(node))
            self.chains[number] = rest, len(rest)

    def chain(self, number: int) -> list[_Upcoming] | None:
        rest, count = self.chains.get(number, ([], 0))
        return rest[max(0, count - _LONGEST_CHAIN) : count] or None

    def _next_tasks(self, number: int) -> list[Node] | None:
        """Return None for a step that nothing in its graph follows."""
        position = self._graph.positions[number]
        while position.next is None and position.up is not None:
            position = self._graph.positions[position.up]
        return None if position.next is None else self.first_tasks(position.next)

    def _first_tasks(self, number: int) -> list[Node]:
        position = self._graph.positions[number]
        nodes = first_nodes([position.node])
        if position.node.through and position.next is not None:
            nodes = [*nodes, *self.first_tasks(position.next)]
        return list({node.step: node for node in nodes if node.adopted}.values())

    def parent(self, number: int) -> int | None:
        """Return the step whose result a node gets. Of a group, that is the last member."""
        positions = self._graph.positions
        found = self._previous.get(number)
        if found is None:
            up = positions[number].up
            return (
                self.parent(up) if up is not None and positions[up].node.kind == "group" else None
            )
        while (node := positions[found].node).kind == "group" and node.branches:
            if node.through:
                return self.parent(found)
            *_, found = self._graph.walk(self._graph.heads(found)[-1])
        return found


_layout = lru_cache(maxsize=256)(_Layout)


def _signature(node: Node) -> _Upcoming:
    if node.through and len(node.branches) == 1:
        return _signature(node.branches[0][0])
    name = "celery.group" if node.kind == "group" else node.name
    return _Upcoming(name, tuple(node.args), dict(node.kwargs), immutable=node.immutable)


def address_of(number: int, beside: Address) -> Address:
    """Return the address of a node that is in the same frame and item as another."""
    frame, _, indices = split_address(beside)
    return ".".join([f"{frame}{number}", *indices])


@lru_cache(maxsize=4096)
def _relatives(graph: Graph, address: Address) -> tuple[Address | None, Address | None]:
    """Return a step's parent, and the group that it ends a member of."""
    layout, number = _layout(graph), split_address(address)[1]
    parent, up = layout.parent(number), graph.positions[number].up
    ends_member = up is not None and graph.positions[up].node.kind == "group"
    group = up if ends_member and not layout.chain(number) else None
    return (
        None if parent is None else address_of(parent, address),
        None if group is None else address_of(group, address),
    )


def fields_of(attempt: Attempt) -> dict[str, object]:
    claim, position = attempt.claim, attempt.position
    parent, group = _relatives(attempt.graph, claim.address)
    found: dict[str, object] = {"parent_id": f"{claim.run}:{parent}"} if parent else {}
    if group:
        found["group"], found["group_index"] = f"{claim.run}:{group}", position.branch
    if position.next is not None and attempt.node.adopted:
        layout, number = _layout(attempt.graph), claim.number
        found["chain"] = layout.chain(number)
        if callback := layout.callbacks.get(number):
            found["callbacks"] = [callback]
    return found


def first_tasks(graph: Graph) -> list[Node]:
    """Return the plain tasks that get a run's input, one for each name."""
    return _layout(graph).first_tasks(0) if graph.adopts else []


def next_tasks(attempt: Attempt) -> list[Node]:
    """Return the plain tasks that may get a step's result, one for each name."""
    found = _layout(attempt.graph).next_tasks(attempt.claim.number)
    # What follows a returned canvas is in another graph, so the step's own task stands for it.
    return [attempt.node] if found is None and "/" in attempt.claim.address else found or []


def dropped_by(attempt: Attempt) -> dict[Address, MessageRecord]:
    """Return what a task has kept from running, by clearing its request's `chain` or `callbacks`."""
    request: Any = attempt.request
    graph, following = attempt.graph, attempt.position.next
    if request is None or following is None:
        return {}
    layout, claim = _layout(graph), attempt.claim
    cleared: dict[int, str] = {}
    if claim.number in layout.callbacks:
        cleared = {} if request.callbacks else dict.fromkeys(graph.heads(following), "callbacks")
        following = graph.positions[following].next
    if following is not None and request.chain != layout.chain(claim.number):
        if request.chain:
            raise UsageError(
                f"{attempt.node.step} has edited self.request.chain, which in a flow can only be "
                "cleared. To go on with other tasks, use self.replace()."
            )
        cleared[following] = "chain"
    return {
        address_of(number, claim.address): {"dropped": f"{attempt.node.step} cleared its {what}"}
        for number, what in cleared.items()
    }
