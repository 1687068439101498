"""Stops a replay whose calls are not the recorded ones, and says how they differ."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from duly.celery import registry
from duly.celery.functions import calls
from duly.errors import InvalidValue
from duly.graph import Graph
from duly.ledger import values
from duly.ledger.records import CallRecord
from duly.secrets import storable
from duly.worker.attempt import Attempt, EndAttempt
from duly.worker.live_functions import Call, LiveFunction


def settle(function: LiveFunction, attempt: Attempt) -> bool:
    """Pass the calls whose values equal their records' though the JSON differs. Say if there were any."""
    differing, function.differing = function.differing, []
    for call, record in differing:
        graph, text = _read(attempt, record)
        is_alike = record["frame"] == call.frame and (
            calls.arguments_of(graph.chain) == calls.arguments_of(call.graph.chain)
        )
        if not is_alike or _arguments(call, text) != _arguments(call, call.input):
            now = f"calls {_in_words(call.name, call.graph, call.input)}"
            raise _mismatch(attempt, call.number, record, now)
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


def _arguments(call: Call, text: bytes) -> Any:
    """Return them as the step gets them, where the order of a set or of names no longer shows."""
    args, kwargs = from_json(text)
    if contract := registry.contract_of(call.name):
        with suppress(InvalidValue):
            named = {name: to_json(value) for name, value in kwargs.items()}
            return contract.named(*contract.load(list(map(to_json, args)), named))
    return args, kwargs


def _in_words(name: str, graph: Graph, text: bytes) -> str:
    args, kwargs = values.shown(text)
    for own, named, words, cases in values.shown(to_json(calls.arguments_of(graph.chain))):
        args, kwargs = [*args, *own, *cases, *filter(None, [words])], named | kwargs
    given = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"{name}({storable(', '.join(given), 500)})"
