"""Stops a replay whose calls are not the recorded ones, and says how they differ."""

from contextlib import suppress
from dataclasses import fields, is_dataclass

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from duly.celery import registry
from duly.celery.functions import calls
from duly.errors import InvalidValue
from duly.graph import Graph
from duly.ledger import values
from duly.ledger.records import CallRecord
from duly.secrets import storable
from duly.worker.attempt import Attempt, EndAttempt
from duly.worker.live_functions import LiveFunction


def settle(function: LiveFunction, attempt: Attempt) -> bool:
    """Pass the calls whose values equal their records' though the JSON differs. Say if there were any."""
    differing, function.differing = function.differing, []
    for call, record in differing:
        graph, text = _read(attempt, record)
        made = Graph.from_text(call.graph.text), call.input
        if _identity(call.name, graph, text) != _identity(call.name, *made):
            now = f"calls {_in_words(call.name, call.graph, call.input)}"
            raise _mismatch(attempt, call.number, record, now)
    if function.unreadable:
        call, error = function.unreadable
        reason = (
            f"Call {call.number + 1} of {attempt.node.step} was to {call.name}, whose recorded output "
            f"does not fit its type. Let the type take that output, and approve this. {error}"
        )
        raise EndAttempt(outcome="mismatch", reason=storable(reason, 2000))
    return bool(differing)


def require_all_made(function: LiveFunction, attempt: Attempt) -> None:
    """For a function that can go no further."""
    if not function.records:
        return
    now = "waits for an earlier one"
    if function.outcome:
        error = function.outcome[1]
        now = f"raises {storable(repr(error), 300)}" if error else "returns"
    raise _mismatch(attempt, number := min(function.records), function.records[number], now)


def _mismatch(attempt: Attempt, number: int, record: CallRecord, now: str) -> EndAttempt:
    reason = (
        f"Call {number + 1} of {attempt.node.step} was "
        f"{_in_words(record['name'], *_read(attempt, record))}, but there the function now {now}. "
        "Its code has changed, or is not deterministic. Put it right, with patched() for a change, "
        "and approve this."
    )
    return EndAttempt(outcome="mismatch", reason=storable(reason, 2000))


def _read(attempt: Attempt, record: CallRecord) -> tuple[Graph, bytes]:
    ledger, run, frame = attempt.context.ledger, attempt.claim.run, record["frame"]
    stored = ledger.history.step(run, f"{frame}0")["input"]
    return ledger.graph_of(run, frame), ledger.values.load(run, stored[1:])


def _identity(name: str, graph: Graph, text: bytes) -> object:
    """The input is read as the step would, so it may be given by name or by position."""
    args, kwargs = given = from_json(text)
    if contract := registry.contract_of(name):
        with suppress(InvalidValue):
            named = {name: to_json(value) for name, value in kwargs.items()}
            args, kwargs = contract.load(list(map(to_json, args)), named)
            given = contract.signature.bind(*args, **kwargs).arguments
    return calls.shape_of(graph.chain), _exact([calls.arguments_of(graph.chain), given])


def _exact(value: object) -> object:
    """`==` is too lax: a step can tell 1 from True, and sees a dict's order. A set has no order."""
    if isinstance(value, set | frozenset):
        return sorted(repr(_exact(member)) for member in value)
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return "dict", _exact(list(value.items()))
    if isinstance(value, list | tuple):
        return list(map(_exact, value))
    return to_json(value, bytes_mode="base64", serialize_unknown=True)


def _in_words(name: str, graph: Graph, text: bytes) -> str:
    args, kwargs = values.shown(text)
    for own, named in values.shown(to_json(calls.arguments_of(graph.chain))):
        args, kwargs = [*args, *own], named | kwargs
    given = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"{name}({storable(', '.join(given), 500)})"
