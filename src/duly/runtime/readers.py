"""Asks the steps that will read an output whether it would reach them as it was returned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from duly.graph.differences import Difference

if TYPE_CHECKING:
    from duly.runtime.attempt import Attempt

Pair = tuple[Any, Any]  # a value, and the same as plain JSON


def changes(attempt: Attempt, value: Any, text: bytes) -> Iterator[Difference]:
    """An output that no step reads is given out as plain JSON, and so has none."""
    routines = attempt.context.program.routines
    for name, (given, plain) in _after(attempt, attempt.claim.number, (value, from_json(text))):
        # For a step that only other workers know, this one's annotation is the best guess.
        if (reader := routines.get(name)) is None:
            if given is value:
                yield from attempt.routine.contract.changes("return", value, text)
        elif not reader.takes_json and (parameter := reader.contract.first_parameter):
            yield from reader.contract.changes(parameter, given, to_json(plain))


def _after(attempt: Attempt, number: int, pair: Pair) -> Iterator[tuple[str, Pair]]:
    """Yield the steps that get a node's output, each with the form in which it gets that."""
    position = attempt.graph.positions[number]
    if position.undo is not None:
        yield from _into(attempt, position.undo, pair)
    if position.node.through:
        return
    if position.next is not None:
        yield from _into(attempt, position.next, pair)
    elif position.up is not None:
        holder = attempt.graph.positions[position.up].node
        as_it_is = holder.kind == "branch" or holder.batch
        yield from _after(attempt, position.up, pair if as_it_is else ([pair[0]], [pair[1]]))


def _into(attempt: Attempt, number: int, pair: Pair) -> Iterator[tuple[str, Pair]]:
    position = attempt.graph.positions[number]
    node, inner = position.node, [pair]
    if node.kind in ("step", "branch") and not node.immutable and not node.spread:
        yield node.step, pair
    if node.kind == "child" and not node.immutable:
        yield from ((name, pair) for name in attempt.context.program.first_steps(node.step))
    if node.kind == "each" and not node.batch:
        listed = isinstance(pair[0], list | tuple) and not node.immutable
        inner = list(zip(*pair, strict=False)) if listed else []
    for head in attempt.graph.heads(number):
        for each in inner:
            yield from _into(attempt, head, each)
    if position.next is not None and (
        node.through or node.kind in ("sleep", "approval", "milestone")
    ):
        yield from _into(attempt, position.next, pair)
