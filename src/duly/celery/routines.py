"""Calls steps and adopted tasks for the runtime."""

import inspect
from typing import Any

from celery._state import pop_current_task, push_current_task  # type: ignore[attr-defined]
from celery.app.task import Context
from pydantic_core import from_json, to_json

from duly.celery import dialect
from duly.celery.backend import rebuild
from duly.celery.requests import InLedger, Replaced
from duly.celery.steps import Step
from duly.celery.tasks import AnyTask
from duly.policies.durations import CENTURY
from duly.policies.steps import StepPolicy
from duly.runtime.attempt import Attempt
from duly.runtime.program import Routine

Call = tuple[list[Any], dict[str, Any]]


class TaskRoutine(Routine):
    task: AnyTask

    def load(self, attempt: Attempt) -> Call:
        args, kwargs = attempt.arguments()
        hears_error = attempt.claim.cleanup and attempt.graph.opens_handler(attempt.claim.number)
        if not hears_error or attempt.node.immutable or attempt.claim.called:
            return self._load(attempt, args, kwargs)
        # Celery gives an errback the id alone if it takes one argument, and else three.
        parameters = self.contract.signature.parameters.values()
        wanted = sum(
            3 if p.kind is p.VAR_POSITIONAL else p.kind < p.VAR_POSITIONAL for p in parameters
        )
        if wanted - len(args) < 2:
            return self._load(attempt, [to_json(attempt.claim.run), *args[1:]], kwargs)
        error = from_json(args[0])
        request = Context(id=attempt.claim.run, root_id=attempt.claim.run, task=attempt.claim.name)
        heard = [request, rebuild(error, self.task.backend), error.get("traceback")]
        return [*heard, *map(dialect.load, args[1:])], {
            k: dialect.load(v) for k, v in kwargs.items()
        }

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Call:
        return self.contract.load(args, kwargs)


class StepRoutine(TaskRoutine):
    def __init__(self, step: Step[..., Any, Any]) -> None:
        self.task, self.name, self.policy, self.contract = (
            step,
            step.name,
            step.policy,
            step.contract,
        )
        self.function = step.function
        self.is_async = inspect.iscoroutinefunction(inspect.unwrap(self.function)) or (
            inspect.iscoroutinefunction(self.function)
        )
        self._own = [step] if step.bound else []

    def _load(self, attempt: Attempt, args: list[bytes], kwargs: dict[str, bytes]) -> Call:
        if attempt.graph.adopts:
            args = list(map(dialect.to_plain, args))
            kwargs = {name: dialect.to_plain(text) for name, text in kwargs.items()}
        return self.contract.load(args, kwargs)

    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_async and self._own:
            return self._await(args, kwargs)
        push_current_task(self.task)
        try:
            return self.function(*self._own, *args, **kwargs)
        except Replaced as replaced:
            return replaced.canvas
        finally:
            pop_current_task()

    async def _await(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return await self.function(*self._own, *args, **kwargs)
        except Replaced as replaced:
            return replaced.canvas


class AdoptedRoutine(TaskRoutine):
    """A plain Celery task. Its own `autoretry_for` calls `retry`, so it needs no policy for that."""

    is_async = False

    def __init__(self, task: AnyTask) -> None:
        self.task, self.name = task, task.name
        self.contract = dialect.Contract(task.name, task.run)
        self.policy = StepPolicy.model_construct(
            time_limit=task.time_limit or CENTURY, soft_time_limit=task.soft_time_limit
        )

    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self.task(*args, **kwargs)
        except Replaced as replaced:
            return replaced.canvas

    def prepare(self) -> None:
        """Let the task's `request`, `retry` and `replace` find the ledger. Executors do this."""
        if not isinstance(self.task, InLedger):
            plain: Any = type(self.task)
            self.task.__class__ = type(
                plain.__name__, (InLedger, plain), {"__module__": plain.__module__}
            )
