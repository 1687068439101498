"""Fires Celery's events for each step, and its signals for a `@step`.

A plain task gets its signals and hooks from Celery's tracer, which is too slow for every step, and
cannot call an async one.
"""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals, states
from celery.canvas import Signature

from duly.celery.registry import AnyTask
from duly.worker.attempt import Attempt
from duly.worker.failures import describe

logger = logging.getLogger("duly")

_STATES = {"failed": states.FAILURE, "retry": states.RETRY, "skipped": states.IGNORED}
_END_SIGNALS = (
    signals.task_success,
    signals.task_failure,
    signals.task_retry,
    signals.task_postrun,
)
_receivers = attrgetter("receivers")


class LifecycleHooks:
    def __init__(self, app: Celery, hostname: str, events_on: Callable[[], object]) -> None:
        self._app, self._hostname, self._events_on = app, hostname, events_on

    @property
    def enabled(self) -> bool:
        """With this and `send`, it is the event dispatcher of a durable app's `Request`."""
        return bool(self._events_on())

    def started(self, task: AnyTask, attempt: Attempt) -> None:
        if attempt.node.durable:
            return
        key, args, kwargs = attempt.claim.key, attempt.args, attempt.kwargs
        attempt.began = time.monotonic()
        if signals.task_prerun.receivers and not attempt.node.adopted:
            signals.task_prerun.send(sender=task, task_id=key, task=task, args=args, kwargs=kwargs)
        if self._events_on() and task.send_events:
            fields = {
                "name": task.name,
                "root_id": attempt.claim.run,
                "retries": attempt.claim.retries,
            }
            self.send("task-received", uuid=key, args="(...)", kwargs="{...}", **fields)
            self.send("task-started", uuid=key)

    def ended(self, task: AnyTask, attempt: Attempt, outcome: str, result: Any) -> None:
        if attempt.node.durable:
            return
        if not attempt.node.adopted and any(map(_receivers, _END_SIGNALS)):
            self._signal(task, attempt, _state(attempt, outcome, result), result)
        if self._events_on() and task.send_events:
            key, state = attempt.claim.key, _state(attempt, outcome, result)
            if state in (states.FAILURE, states.RETRY):
                error = describe(getattr(result, "exc", None) or result)
                text = f"{error['type']}({error['message']!r})"
                kind = "task-failed" if state == states.FAILURE else "task-retried"
                self.send(kind, uuid=key, exception=text, traceback=error["traceback"])
            else:
                self.send("task-succeeded", uuid=key, runtime=time.monotonic() - attempt.began)

    def _signal(self, task: AnyTask, attempt: Attempt, state: str, result: Any) -> None:
        key, call = attempt.claim.key, {"args": attempt.args, "kwargs": attempt.kwargs}
        info = None
        if isinstance(result, BaseException):
            info = ExceptionInfo((type(result), result, result.__traceback__))
        if state == states.SUCCESS:
            runtime = time.monotonic() - attempt.began
            signals.task_success.send(task, result=result, runtime=runtime)
        elif state == states.RETRY:
            signals.task_retry.send(task, request=task.request, reason=result, einfo=info)
        elif state == states.FAILURE:
            failure = {"exception": result, "traceback": result.__traceback__, "einfo": info}
            signals.task_failure.send(task, task_id=key, **failure, **call)
        signals.task_postrun.send(task, task_id=key, task=task, retval=result, state=state, **call)

    @cached_property
    def _dispatcher(self) -> Any:
        connection = self._app.connection_for_write()
        return self._app.events.Dispatcher(
            connection, hostname=self._hostname, buffer_while_offline=False
        )

    def send(self, kind: str, **fields: object) -> None:
        try:
            self._dispatcher.send(kind, **fields)
        except Exception as error:  # monitoring must not fail a step
            logger.debug("An event was not sent: %r", error)
            self.__dict__.pop("_dispatcher", None)


def _state(attempt: Attempt, outcome: str, result: object) -> str:
    replaced = attempt.node.adopted and isinstance(result, Signature)
    unfinished = replaced or isinstance(result, BaseException)
    return _STATES.get(outcome, states.IGNORED if unfinished else states.SUCCESS)
