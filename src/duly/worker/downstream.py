"""Checks that an output will reach the steps after it unchanged.

JSON loses types: a tuple becomes a list, and a datetime a string. Whether the type is restored
depends on the annotation of each step that takes the value, so this walks the graph to find them.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from duly.graph import Graph
from duly.graph.differences import Difference, differences
from duly.ledger import Ledger
from duly.ledger.records import split_address
from duly.worker.attempt import Attempt, WorkerApp

Pair = tuple[Any, Any]  # a value, and the same as plain JSON
_FUNCTION = ""  # a function flow, which reads an output by the annotation of the step that made it
_UNTYPED = " "  # the same, where it cannot tell which step that was, and so reads plain JSON
Consumers = Iterator[tuple[str, Pair]]  # steps, each with the form in which it gets the value


class _Location(NamedTuple):
    run: str
    frame: str
    graph: Graph
    number: int
    reader: str = _FUNCTION  # if the value ends up in a function flow


def changes(attempt: Attempt, value: object, text: bytes, is_plain: bool) -> Iterator[Difference]:
    """Yield how the steps that take an output would get it changed. `text` is its JSON.

    Plain JSON is changed only by a `bytes` parameter, which reads text as Base64. That is right
    after duly's own steps, which pass on what came from outside or from an earlier step.
    """
    claim, definitions = attempt.claim, attempt.context.app.definitions
    takes_bytes = _steps_that_take_bytes(attempt.context.app)
    if is_plain and (not takes_bytes or attempt.definition.takes_json or b'"' not in text):
        return
    here = _Location(claim.run, split_address(claim.address)[0], attempt.graph, claim.number)
    if is_plain and takes_bytes.isdisjoint(dict(_consumers_after(attempt, here, (value, value)))):
        return
    for name, (given, plain) in _consumers_after(attempt, here, (value, from_json(text))):
        if is_plain and name not in takes_bytes:
            continue
        # For a step that only other workers know, this one's annotation is the best guess.
        if name == _UNTYPED:
            yield from differences(value, from_json(text))
        elif name == _FUNCTION and attempt.definition.is_built_in:
            continue  # such as a prompt, whose node names the type of its output
        elif (consumer := definitions.get(name)) is None:
            if given is value or name == _FUNCTION:
                yield from attempt.definition.contract.changes("return", value, text)
        elif not consumer.takes_json and (parameter := consumer.contract.first_parameter):
            yield from consumer.contract.changes(parameter, given, to_json(plain))


@lru_cache(maxsize=1)
def _steps_that_take_bytes(app: WorkerApp) -> set[str]:
    return {x.name for x in app.definitions.values() if not x.takes_json and x.contract.takes_bytes}


def _consumers_after(attempt: Attempt, location: _Location, pair: Pair) -> Consumers:
    position = location.graph.positions[location.number]
    if position.undo is not None:
        yield from _consumers_in(attempt, location._replace(number=position.undo), pair)
    if position.node.through or (position.role != "work" and position.next is None):
        return
    if position.next is not None:
        yield from _consumers_in(attempt, location._replace(number=position.next), pair)
    elif position.up is not None:
        parent_node = location.graph.positions[position.up].node
        before = [parent_node.cases[position.branch]] if parent_node.kind == "first" else []
        is_whole = parent_node.kind == "branch" or parent_node.batch
        joined = pair if is_whole else ([*before, pair[0]], [*before, pair[1]])
        reader = _UNTYPED if parent_node.kind == "branch" else location.reader
        parent = location._replace(number=position.up, reader=reader)
        yield from _consumers_after(attempt, parent, joined)
    elif caller := _caller(attempt.context.ledger, location):
        if caller.graph.positions[caller.number].node.kind == "function":
            yield location.reader, pair
        else:
            reader = _UNTYPED if location.frame else location.reader
            yield from _consumers_after(attempt, caller._replace(reader=reader), pair)


def _caller(ledger: Ledger, location: _Location) -> _Location | None:
    """Return the step that returned this canvas, or the one that started this run as its child."""
    run = location.run
    if location.frame:
        address = ledger.history.fields(run, "frame", [location.frame])[location.frame]["back"]
    elif parent := ledger.runs.get(run).get("parent"):
        address, _, run = parent.partition(" ")
    else:
        return None
    frame, number, _ = split_address(address)
    return _Location(run, frame, ledger.graph_of(run, frame), number)


def _consumers_in(attempt: Attempt, location: _Location, pair: Pair) -> Consumers:
    position = location.graph.positions[location.number]
    node, inner = position.node, [pair]
    if node.kind in ("step", "branch", "function") and not node.immutable and not node.spread:
        yield node.step, pair
    if node.kind == "child" and not node.immutable:
        yield from ((name, pair) for name in attempt.context.app.first_steps(node.step))
    if node.kind == "each" and not node.batch:
        listed = isinstance(pair[0], list | tuple) and not node.immutable
        inner = list(zip(*pair, strict=False)) if listed else []
    for head in location.graph.heads(location.number):
        for each in inner:
            yield from _consumers_in(attempt, location._replace(number=head), each)
    passes_on = node.through or node.kind in ("sleep", "approval", "milestone")
    if passes_on and position.next is not None:
        yield from _consumers_in(attempt, location._replace(number=position.next), pair)
    elif node.kind in ("sleep", "approval"):
        yield from _consumers_after(attempt, location, pair)
