"""How a worker calls a `@step`, and a plain Celery task that is part of a flow."""

import asyncio
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery._state import _task_stack  # type: ignore[attr-defined]
from celery.canvas import Signature
from celery.exceptions import Ignore, Reject
from celery.result import AsyncResult, GroupResult
from pydantic_core import to_json

from duly.celery import binding, django, errbacks, kombu_json, positions, sending, tracer
from duly.celery.registry import AnyTask, RegisteredStep
from duly.celery.requests import Replaced, request_fields
from duly.config.durations import CENTURY
from duly.graph.step_policy import StepPolicy
from duly.worker.attempt import Arguments, Attempt, EndAttempt, StepDefinition

TimeLimits = tuple[float | None, float | None]  # hard and soft


class TaskDefinition(StepDefinition):
    task: AnyTask

    def load(self, attempt: Attempt) -> Arguments:
        args, kwargs = attempt.arguments()
        if not (attempt.claim.cleanup and errbacks.takes_error(attempt)):
            return self._load(attempt, args, kwargs)
        error, *args = args
        if not errbacks.wants_details(self.task, self.contract.signature, args, kwargs):
            return self._load(attempt, [to_json(attempt.claim.run), *args], kwargs)
        rest, named = kombu_json.load_arguments(args, kwargs)
        return [*errbacks.details(attempt, error), *rest], named

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Arguments:
        return self.contract.load(args, kwargs)


class DecoratedStep(TaskDefinition):
    def __init__(self, step: RegisteredStep) -> None:
        self.task, self.name = step, step.name
        self.policy, self.contract = step.policy, step.contract
        function = step.function
        self.is_async = step.is_async or step.policy.threads
        if step.is_async:
            function = django.with_own_connections(function)
        elif step.policy.threads:
            function = partial(asyncio.to_thread, django.closing_connections(function))
        self._function = function
        self._self = (step,) if step.bound else ()  # a bound step's first argument
        self.limits = [
            semaphore
            for semaphore in step.policy.semaphores(step.name)
            if semaphore["kind"] != "lock"
        ]
        self.is_built_in = self.takes_json = step.is_built_in
        self.masks_input = step.masks_input

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Arguments:
        if attempt.graph.adopts:
            args = list(map(kombu_json.to_plain, args))
            kwargs = {name: kombu_json.to_plain(text) for name, text in kwargs.items()}
        return self.contract.load(args, kwargs)

    def call(self, attempt: Attempt, args: list[object], kwargs: dict[str, object]) -> Any:
        if self.is_async and self._self:
            return self._await(attempt, args, kwargs)
        _task_stack.push(self.task)  # for `celery.current_task`
        try:
            result = self._function(*self._self, *args, **kwargs)
            if attempt.pending:
                raise attempt.pending
        except Replaced as replaced:
            return replaced.canvas
        finally:
            _task_stack.stack.pop()  # its own `pop` discards the list, which costs 2 µs a step
        return result

    async def _await(
        self, attempt: Attempt, args: list[object], kwargs: dict[str, object]
    ) -> object:
        try:
            result = await self._function(*self._self, *args, **kwargs)
            if attempt.pending:
                raise attempt.pending
        except Replaced as replaced:
            return replaced.canvas
        return result


class AdoptedTask(TaskDefinition):
    """A plain Celery task. Celery's wrapper handles its `autoretry_for`, by calling `retry`."""

    is_async, takes_json = False, True

    def __init__(self, task: AnyTask, worker_limits: TimeLimits) -> None:
        self.task, self.name = task, task.name
        self.contract = kombu_json.Contract(task.name, task.run)
        self.limits = binding.rate_of(task)
        hard, soft = worker_limits
        self.policy = StepPolicy.model_construct(
            time_limit=task.time_limit or hard or CENTURY,
            soft_time_limit=task.soft_time_limit or soft,
        )

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Arguments:
        call = super()._load(attempt, args, kwargs)
        if not attempt.was_called:
            sending.send_late(self.task.app, attempt, call)
        return call

    def call(self, attempt: Attempt, args: list[object], kwargs: dict[str, object]) -> Any:
        try:
            result = tracer.call(self.task, request_fields(attempt))
        except Reject as rejection:
            if getattr(rejection, "requeue", False) and self.task.acks_late:
                raise EndAttempt(outcome="snooze", delay=0, reason="it was rejected") from None
            call = {"args": args, "kwargs": kwargs, "einfo": ExceptionInfo()}
            failure = {"exception": rejection, "traceback": rejection.__traceback__}
            signals.task_failure.send(self.task, task_id=attempt.claim.key, **failure, **call)
            raise
        except Ignore:
            if not attempt.pending:
                raise
        if isinstance(attempt.pending, Replaced):
            return attempt.pending.canvas
        if attempt.pending:
            raise attempt.pending
        if dropped := positions.dropped_by(attempt):
            attempt.sent().report.setdefault("messages", {}).update(dropped)
        # To Celery these are data. Only a step goes on with a canvas that it returns.
        if isinstance(result, AsyncResult | GroupResult):
            return result.as_tuple()
        return dict(result) if isinstance(result, Signature) else result
