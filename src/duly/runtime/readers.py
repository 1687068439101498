"""Asks the steps that will read an output whether it would reach them as it was returned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import from_json, to_json

from duly.graph import Graph
from duly.graph.differences import Difference
from duly.ledger import Ledger
from duly.ledger.work import split_address

if TYPE_CHECKING:
    from duly.runtime.attempt import Attempt

Pair = tuple[Any, Any]  # a value, and the same as plain JSON
Readers = Iterator[tuple[str, Pair]]  # steps, each with the form in which it gets the value


class _Place(NamedTuple):
    run: str
    frame: str
    graph: Graph
    number: int


def changes(attempt: Attempt, value: Any, text: bytes) -> Iterator[Difference]:
    """An output that no step reads is given out as plain JSON, and so has none."""
    claim, routines = attempt.claim, attempt.context.program.routines
    here = _Place(claim.run, split_address(claim.address)[0], attempt.graph, claim.number)
    for name, (given, plain) in _after(attempt, here, (value, from_json(text))):
        # For a step that only other workers know, this one's annotation is the best guess.
        if (reader := routines.get(name)) is None:
            if given is value:
                yield from attempt.routine.contract.changes("return", value, text)
        elif not reader.takes_json and (parameter := reader.contract.first_parameter):
            yield from reader.contract.changes(parameter, given, to_json(plain))


def _after(attempt: Attempt, place: _Place, pair: Pair) -> Readers:
    position = place.graph.positions[place.number]
    if position.undo is not None:
        yield from _into(attempt, place.graph, position.undo, pair)
    if position.node.through or (position.role != "work" and position.next is None):
        return
    if position.next is not None:
        yield from _into(attempt, place.graph, position.next, pair)
    elif position.up is not None:
        holder = place.graph.positions[position.up].node
        joined = pair if holder.kind == "branch" or holder.batch else ([pair[0]], [pair[1]])
        yield from _after(attempt, place._replace(number=position.up), joined)
    elif caller := _caller(attempt.context.ledger, place):
        yield from _after(attempt, caller, pair)


def _caller(ledger: Ledger, place: _Place) -> _Place | None:
    """Return the step that returned this canvas, or the one that started this run as its child."""
    run = place.run
    if place.frame:
        address = ledger.history.fields(run, "frame", [place.frame])[place.frame]["back"]
    elif parent := ledger.runs.get(run).get("parent"):
        address, _, run = parent.partition(" ")
    else:
        return None
    frame, number, _ = split_address(address)
    holder = ledger.history.fields(run, "frame", [frame])[frame] if frame else ledger.runs.get(run)
    return _Place(run, frame, ledger.graphs.load(holder["graph"]), number)


def _into(attempt: Attempt, graph: Graph, number: int, pair: Pair) -> Readers:
    position = graph.positions[number]
    node, inner = position.node, [pair]
    if node.kind in ("step", "branch") and not node.immutable and not node.spread:
        yield node.step, pair
    if node.kind == "child" and not node.immutable:
        yield from ((name, pair) for name in attempt.context.program.first_steps(node.step))
    if node.kind == "each" and not node.batch:
        listed = isinstance(pair[0], list | tuple) and not node.immutable
        inner = list(zip(*pair, strict=False)) if listed else []
    for head in graph.heads(number):
        for each in inner:
            yield from _into(attempt, graph, head, each)
    passes_on = node.through or node.kind in ("sleep", "approval", "milestone")
    if passes_on and position.next is not None:
        yield from _into(attempt, graph, position.next, pair)
