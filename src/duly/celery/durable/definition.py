"""A plain task as a worker knows it: it may come as a durable app's message, or as a flow's step."""

from typing import Any

from duly.celery import patches
from duly.celery.definitions import AdoptedTask, TimeLimits
from duly.celery.durable import batches
from duly.celery.durable.execution import Delivery
from duly.celery.lifecycle import LifecycleHooks
from duly.celery.registry import AnyTask
from duly.worker.attempt import Arguments, Attempt


class PlainTask(AdoptedTask):
    def __init__(self, task: AnyTask, worker_limits: TimeLimits, events: LifecycleHooks) -> None:
        super().__init__(task, worker_limits)
        self._events = events

    def load(self, attempt: Attempt) -> Arguments:
        return ([], {}) if attempt.node.durable else super().load(attempt)

    def call(self, attempt: Attempt, args: list[object], kwargs: dict[str, object]) -> Any:
        if attempt.node.durable:
            patches.add_base_class(self.task, _ReplaceMixin)
            Delivery(self.task, attempt, self._events).run()
        return super().call(attempt, args, kwargs)


class _ReplaceMixin:
    request: Any

    def replace(self, sig: object) -> Any:
        """The replacement is sent from inside the body, and must be committed with its end."""
        if (pending := batches.current()) and pending.is_of(self.request.id):
            pending.is_collecting = pending.is_replaced = True
        return super().replace(sig)  # type: ignore[misc]
