"""A turn of a function flow: give it the results that it has not seen, and report its next calls."""

import copy
import inspect
import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, cast

from celery.canvas import Signature

from duly.celery.engine import Engine
from duly.celery.functions import calls, mismatches, retries
from duly.celery.functions.loop import FunctionLoop
from duly.celery.interception import watch_messages
from duly.celery.registry import RegisteredFunction
from duly.errors import UsageError
from duly.graph.step_policy import StepPolicy
from duly.ledger import calls as recorded
from duly.ledger import keys, values
from duly.ledger.records import FunctionState, NewCall, ResultRecord
from duly.worker import execute
from duly.worker.attempt import Arguments, Attempt, EndAttempt, StepDefinition, current
from duly.worker.live_functions import LiveFunction, Result

_CALLS_AT_ONCE = 200  # in one script
_PAGE, _PAGE_BYTES = 1000, 2**22  # of results


class FunctionDefinition(StepDefinition):
    """To an executor even an async function is a sync step, since it has a loop of its own."""

    is_async, policy = False, StepPolicy()

    def __init__(self, engine: Engine, flow: RegisteredFunction) -> None:
        self._engine, self._flow = engine, flow
        self.name, self.contract = flow.name, flow.contract
        watch_messages(engine.app)  # so that a function cannot send one

    def load(self, attempt: Attempt) -> Arguments:
        """Only the claim of the first turn has the input."""
        return ([], {}) if _state(attempt)["turn"] else self._load(attempt)

    def _load(self, attempt: Attempt) -> Arguments:
        return self.contract.load(*attempt.arguments())

    def call(self, attempt: Attempt, args: list[object], kwargs: dict[str, object]) -> Any:
        state, waiting = _state(attempt), attempt.context.functions
        attempt.hides_secrets = True  # a result that held one may be passed on
        attempt.sent().report["after"] = state["turn"]
        if "ahead" in state:
            attempt.sent().report["ahead"] = state["results"]
        if "retried" in state:
            raise EndAttempt(**retries.rewind(attempt, _token()))
        function = waiting.take(attempt.claim)
        if function and not self._can_go_on(function, attempt):
            waiting.give_up(function)
            function = None
        function = function or self._begin(attempt, args, kwargs)
        try:
            _catch_up(function, attempt)
            ending = None if function.outcome else _report_calls(function, attempt)
        except BaseException:
            waiting.give_up(function)
            raise
        if ending:
            waiting.keep(function)
            raise ending
        return self._end(function, attempt)

    def _can_go_on(self, function: LiveFunction, attempt: Attempt) -> bool:
        """Whether all that the function has seen here is so in the ledger too."""
        old, new, claim = function.state, _state(attempt), attempt.claim
        if function.code is not self._flow.function or function.claim.address != claim.address:
            return False
        if function.turn == new["turn"]:
            return True
        # Another executor has had a turn since, or the ledger has refused the last one from here.
        last = function.position - 1
        return (
            (old["began"], old["generation"]) == (new["began"], new["generation"])
            and last < new["results"]
            and (last < 0 or _results(attempt, last, last + 1) == [function.last])
        )

    def _begin(
        self, attempt: Attempt, args: list[object], kwargs: dict[str, object]
    ) -> LiveFunction:
        claim, code = attempt.claim, self._flow.function
        first = attempt
        if _state(attempt)["turn"]:
            stored = attempt.context.ledger.history.step(claim.run, claim.address)["input"]
            first = Attempt(attempt.context, claim._replace(input=stored))
            args, kwargs = execute.read_input(first, self._load)
        own = copy.copy(attempt)
        own.claim = first.claim
        own.function = function = LiveFunction(code, claim, _state(attempt))
        function.ready_queue = keys.ready_queue(attempt.node.queue, attempt.node.step)
        function.context.run(current.set, own)

        def body() -> object:
            if not inspect.iscoroutine(result := code(*args, **kwargs)):
                return result
            step_call = partial(calls.of_step, self._engine, own)
            return FunctionLoop(function, partial(calls.of_timer, own), step_call).run(result)

        function.begin(body)
        return function

    def _end(self, function: LiveFunction, attempt: Attempt) -> object:
        assert function.outcome
        (value, error), function.outcome = function.outcome, (None, None)
        if error:
            if (cause := calls.failed_call(error)) is not None:
                attempt.sent().report["cause"] = cause
            raise error
        if isinstance(value, Signature):
            raise UsageError(f"{self.name} has returned a canvas. Write `return perform(canvas)`.")
        left = (call.frame for call in function.open.values() if call.is_recorded)
        if cancels := [*function.cancels, *left]:
            attempt.sent().report["cancels"] = cancels
        return value


def _state(attempt: Attempt) -> FunctionState:
    assert attempt.claim.function_state
    return attempt.claim.function_state


def _token() -> str:
    return os.urandom(6).hex()


def _results(attempt: Attempt, start: int, stop: int) -> list[ResultRecord]:
    state = _state(attempt)
    if "latest" in state and (start, stop) == (state["seen"], state["results"]):
        return [state["latest"]]
    return recorded.results(attempt.context.ledger.connection, attempt.claim, range(start, stop))


def _catch_up(function: LiveFunction, attempt: Attempt) -> None:
    """Run the function until it has ended, or has seen every result. Stop at a mismatch."""
    state, claim, ledger = _state(attempt), attempt.claim, attempt.context.ledger
    function.claim, function.state = claim, state
    cast(Attempt, function.context[current]).turn = attempt
    unsure, function.unrecorded = list(function.unrecorded.values()), {}
    if function.turn == state["turn"]:  # the ledger has taken the last turn from here
        unsure, function.cancels = [call for call in unsure if not call.is_recorded], []
    else:
        numbers = range(unsure[0].number if unsure else function.made, state["calls"])
        found = recorded.calls(ledger.connection, claim, numbers)
        wanted = {call.number for call in unsure}
        function.expect({n: x for n, x in found.items() if n in wanted or n >= function.made})
    for call in unsure:
        function.check(call)
    mismatches.settle(function, attempt)
    for page in _pages(attempt, function.position):
        function.results.extend(page)
        function.resume()
        while mismatches.settle(function, attempt) and not function.outcome:
            function.resume()
        if function.outcome or function.results:
            break
    mismatches.require_all_made(function, attempt)


def _pages(attempt: Attempt, start: int) -> Iterator[list[Result]]:
    """Yield the results from `start` on, with their values, in pages. The last may be empty."""
    load = partial(attempt.context.ledger.values.load, attempt.claim.run)
    page, size = list[Result](), 0
    for first in range(start, stop := _state(attempt)["results"], _PAGE):
        for position, record in enumerate(
            _results(attempt, first, min(first + _PAGE, stop)), first
        ):
            if size > _PAGE_BYTES:
                yield page
                page, size = [], 0
            text = load(record.get("output") or record.get("error") or "null")
            page.append(Result(record, position, text))
            size += 1000 + len(text)
    yield page


def _report_calls(function: LiveFunction, attempt: Attempt) -> EndAttempt:
    function.turn, fields = _token(), values.Fields()
    batch, made = list(islice(function.unrecorded.values(), _CALLS_AT_ONCE)), list[NewCall]()
    for call in batch:
        text = attempt.as_stored(call.input)
        made.append(
            NewCall(
                number=call.number,
                frame=call.frame,
                name=call.name[:200],
                digest=call.digest,
                graph=call.graph.hash,
                input=values.pack_arguments(text, call.frame + call.digest, fields),
                since=call.since,
            )
        )
        call.is_recorded = True
    graphs = attempt.context.ledger.graphs
    # A later attempt may be due to a graph that was dropped.
    store = graphs.store if attempt.claim.attempt > 1 else graphs.store_unless_recent
    store(*(call.graph for call in batch))
    ending = EndAttempt(
        fields, outcome="calls", calls=made, turn=function.turn, seen=function.position
    )
    if len(batch) < len(function.unrecorded):
        ending.outcome["more"] = True
    if function.cancels:
        ending.outcome["cancels"] = function.cancels
    if patches := {name for name, is_new in function.patches.items() if is_new}:
        ending.outcome["patches"] = sorted(patches.union(function.state.get("patches", ())))
    return ending
