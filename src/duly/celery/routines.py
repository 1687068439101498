"""Calls steps and adopted tasks for the runtime."""

import inspect
from collections.abc import Callable
from typing import Any

from celery._state import pop_current_task, push_current_task  # type: ignore[attr-defined]
from celery.canvas import Signature
from celery.exceptions import Reject, Retry
from celery.result import AsyncResult, GroupResult
from pydantic_core import to_json

from duly.celery import binding, dialect, django, errbacks
from duly.celery.requests import InLedger, Replaced, raise_pending_retry
from duly.celery.steps import Step
from duly.celery.tasks import AnyTask
from duly.policies.durations import CENTURY
from duly.policies.steps import StepPolicy
from duly.runtime.attempt import Attempt
from duly.runtime.program import Routine

Call = tuple[list[Any], dict[str, Any]]
TimeLimits = tuple[float | None, float | None]  # hard and soft


class TaskRoutine(Routine):
    task: AnyTask
    _function: Callable[..., Any]
    _own: tuple[AnyTask, ...] = ()  # what goes before the arguments

    def load(self, attempt: Attempt) -> Call:
        args, kwargs = attempt.arguments()
        if not (attempt.claim.cleanup and errbacks.hears_error(attempt)):
            return self._load(attempt, args, kwargs)
        error, *args = args
        if not errbacks.wants_details(self.task, self.contract.signature, args, kwargs):
            return self._load(attempt, [to_json(attempt.claim.run), *args], kwargs)
        rest, named = dialect.load_arguments(args, kwargs)
        return [*errbacks.details(attempt, error), *rest], named

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Call:
        return self.contract.load(args, kwargs)

    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_async and self._own:
            return self._await(attempt, args, kwargs)
        push_current_task(self.task)
        try:
            result = self._function(*self._own, *args, **kwargs)
        except Replaced as replaced:
            return replaced.canvas
        finally:
            pop_current_task()
        if attempt.request:
            raise_pending_retry(attempt)
        return result

    async def _await(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = await self._function(*self._own, *args, **kwargs)
        except Replaced as replaced:
            return replaced.canvas
        raise_pending_retry(attempt)
        return result


class StepRoutine(TaskRoutine):
    def __init__(self, step: Step[..., Any, Any]) -> None:
        self.task, self.name = step, step.name
        self.policy, self.contract = step.policy, step.contract
        function = step.function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
        self._function = django.with_own_connections(function) if self.is_async else function
        self._own = (step,) if step.bound else ()
        self.limits = [gate for gate in step.policy.gates(step.name) if not gate.get("lock")]
        self.is_built_in = self.takes_json = step.is_built_in
        self.sends_out = step.sends_out

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Call:
        if attempt.graph.adopts:
            args = list(map(dialect.to_plain, args))
            kwargs = {name: dialect.to_plain(text) for name, text in kwargs.items()}
        return self.contract.load(args, kwargs)


class AdoptedRoutine(TaskRoutine):
    """A plain Celery task. Its own `autoretry_for` calls `retry`, so it needs no policy for that."""

    is_async, takes_json = False, True

    def __init__(self, task: AnyTask, worker_limits: TimeLimits) -> None:
        self.task, self.name, self._function = task, task.name, self._as_celery_would
        self.contract = dialect.Contract(task.name, task.run)
        self.limits = binding.rate_of(task)
        hard, soft = worker_limits
        self.policy = StepPolicy.model_construct(
            time_limit=task.time_limit or hard or CENTURY,
            soft_time_limit=task.soft_time_limit or soft,
        )

    def _as_celery_would(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.task(*args, **kwargs)
        except Reject as rejection:
            if getattr(rejection, "requeue", False) and self.task.acks_late:
                raise Retry(exc=rejection, sig=self.task.signature_from_request()) from None
            raise
        # To Celery these are data. Only a step goes on with a canvas that it returns.
        if isinstance(result, AsyncResult | GroupResult):
            return result.as_tuple()
        return dict(result) if isinstance(result, Signature) else result

    def prepare(self) -> None:
        """Let the task's `request`, `retry` and `replace` find the ledger. Executors do this."""
        if not isinstance(self.task, InLedger):
            plain: Any = type(self.task)
            self.task.__class__ = type(
                plain.__name__, (InLedger, plain), {"__module__": plain.__module__}
            )
