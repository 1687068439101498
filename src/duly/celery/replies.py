"""Hands a run's result to those who do not read the ledger: the app's result backend, and links.

It is the run's last step, however the run ends, so a crash cannot lose it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from celery import states
from celery.app.task import Context

from duly.celery import kombu_json
from duly.celery.backend import result_of
from duly.celery.engine import REPLY, Engine
from duly.errors import InvalidValue, NotFound
from duly.graph.step_policy import StepPolicy
from duly.worker.attempt import Arguments, Attempt, StepDefinition
from duly.worker.context import CurrentRun

_Act = Callable[[], object]


class Reply(StepDefinition):
    name, is_async, is_built_in = REPLY, False, True
    policy = StepPolicy(
        autoretry_for=(Exception,),
        dont_autoretry_for=(InvalidValue, NotFound),
        retry_backoff=True,
        max_retries=10,
    )

    def __init__(self, engine: Engine) -> None:
        self._engine, self.contract = engine, kombu_json.Contract(REPLY, lambda: None)

    def load(self, attempt: Attempt) -> Arguments:
        return [], {}

    def call(self, attempt: Attempt, args: list[object], kwargs: dict[str, object]) -> None:
        ledger, run = attempt.context.ledger, attempt.claim.run
        record = ledger.runs.get(run)
        sender = kombu_json.load(ledger.values.load(run, record.get("sender", "{}")))
        request = Context(sender, id=run, task=record["name"], delivery_info={})
        result: Any = result_of(self._engine, run)
        backend, state = self._engine.app.backend, result.state
        value, acts = result.result, list[_Act]()
        if state == states.SUCCESS:
            acts.append(partial(backend.mark_as_done, run, value, request))
        else:
            how = {"state": state, "call_errbacks": False}
            acts += [partial(backend.mark_as_failure, run, value, result.traceback, request, **how)]
        if state == states.FAILURE:
            acts += _errbacks(backend, request, value, result.traceback)
        if record["ending"] == "succeeded":
            acts += _links(self._engine.app, request, value)
        # A retry must not send a link again, nor count a chord's part twice.
        for number, act in enumerate(acts):
            key = f"{record.get('generation', 0)} {number}"
            CurrentRun(attempt).checkpoint(key, partial(_do, act))


def _do(act: _Act) -> None:
    """Drop what it returns, which a checkpoint could not store."""
    act()


def _errbacks(backend: Any, request: Context, error: object, traceback: object) -> Iterator[_Act]:
    for errback in request.errbacks or ():
        alone = Context(vars(request), errbacks=[errback])
        yield partial(backend._call_task_errbacks, alone, error, traceback)


def _links(app: Any, request: Context, value: object) -> Iterator[_Act]:
    family = {"parent_id": request.id, "root_id": request.root_id or request.id}
    for callback in request.callbacks or ():
        yield partial(app.signature(callback).apply_async, (value,), **family)
    if chain := request.chain:
        yield partial(app.signature(chain[-1]).apply_async, (value,), chain=chain[:-1], **family)
