"""Runs the nodes that must look inside a value: `each`, `branch`, `wait_for` and child flows.

The ledger's scripts never parse users' values, so a worker decides these and commits the decision.
"""

import uuid
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from duly import limits
from duly.chunks import chunks
from duly.errors import InvalidValue
from duly.graph.contracts import dump
from duly.graph.semaphores import fields_of, fill
from duly.ledger import values
from duly.ledger.records import Outcome
from duly.secrets import storable
from duly.worker import sampling
from duly.worker.attempt import Attempt, EndAttempt

# The step names of `each` and `wait_for` nodes. They name ready queues, which every worker serves.
EACH, WAIT_FOR = "duly.each", "duly.wait_for"


class ItemError(BaseModel):
    """What stands for a failed item in the output of `each(..., errors="keep")`."""

    error: str
    message: str


def decide(attempt: Attempt) -> EndAttempt:
    return {"each": _split, "wait": _event_name, "child": _child_run}[attempt.node.kind](attempt)


def choose(attempt: Attempt, answer: object) -> Outcome:
    """Return which of a branch's chains its step has picked. The last may be the default."""
    node = attempt.node
    case = bool(answer) if node.cases == [True] else from_json(dump(answer, "The case"))
    if case in node.cases:
        return {"outcome": "choose", "chosen": node.cases.index(case)}
    if len(node.branches) > len(node.cases):
        return {"outcome": "choose", "chosen": len(node.cases)}
    if node.cases == [True]:
        return {"outcome": "choose"}
    raise InvalidValue(
        f"{node.step} chose {case!r}, but the branch has only {', '.join(map(repr, node.cases))}. "
        "Add that case, or a default."
    )


def items_of(name: str, value: object) -> list[Any]:
    """Return what an `each` is to run over, if that is a list and within the limit."""
    if not isinstance(value, list):
        raise InvalidValue(
            f"{name} needs a list, and was given {storable(to_json(value).decode(), 80)}"
        )
    limits.EACH_ITEMS.check(len(value), f"The input of {name}")
    return value


def only_argument(args: list[object], kwargs: dict[str, object]) -> Any:
    """Return the list that a flow which begins with `each` was called with, by name or not."""
    given = [*args, *kwargs.values()]
    return given[0] if len(given) == 1 else values.as_one_value(args, kwargs)


def _split(attempt: Attempt) -> EndAttempt:
    node, claim = attempt.node, attempt.claim
    value = node.args if node.immutable else from_json(attempt.input)
    items = items_of(
        node.name, only_argument(*value) if attempt.is_call and not node.immutable else value
    )
    if not attempt.position.depth:
        items = sampling.first_items(attempt, items)
    if size := node.batch:
        items = list(chunks(items, size))
    name, fields = f"{claim.address}:{claim.attempt}", values.Fields()
    values.pack_items(list(map(to_json, items)), name, fields)
    return EndAttempt(fields, outcome="split", count=len(items), items=name, page=values.PAGE_ITEMS)


def _event_name(attempt: Attempt) -> EndAttempt:
    value = from_json(attempt.input)
    value = values.as_one_value(*value) if attempt.is_call else value
    fields = value if isinstance(value, dict) else {}
    if "value" in fields and "value" in fields_of(attempt.node.text):
        raise InvalidValue(
            f"In {attempt.node.text!r}, {{value}} is all that comes in, but that has a field "
            "'value' too. For the field, write {value.value}."
        )
    names = fields | {"value": value, "run_id": attempt.claim.run}
    return EndAttempt(outcome="listen", event=fill(attempt.node.text, names))


def _child_run(attempt: Attempt) -> EndAttempt:
    args, kwargs = attempt.arguments()
    new_run = attempt.context.app.prepare_run(
        attempt.node.step, list(map(from_json, args)), {k: from_json(v) for k, v in kwargs.items()}
    )
    ledger, fields = attempt.context.ledger, values.Fields()
    # The same id in every attempt and generation, so a retry finds the child that it had.
    child = str(uuid.uuid5(uuid.NAMESPACE_URL, attempt.claim.key))
    spec = new_run.spec(child, fields)
    ledger.graphs.store(new_run.graph)
    ledger.values.save(child, fields)
    return EndAttempt(outcome="spawn", child=spec)
