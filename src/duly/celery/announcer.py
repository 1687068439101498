"""Tells Celery's signals, task hooks and event stream of each step, under the step's own name."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals, states
from celery.canvas import Signature

from duly.celery.requests import request_of
from duly.runtime.attempt import Attempt
from duly.runtime.failures import describe

logger = logging.getLogger("duly")

_STATES = {"failed": states.FAILURE, "retry": states.RETRY, "skipped": states.IGNORED}
_ENDINGS = (signals.task_success, signals.task_failure, signals.task_retry, signals.task_postrun)


class Announcer:
    def __init__(self, app: Celery, hostname: str, events_on: Callable[[], object]) -> None:
        self._app, self._hostname, self._events_on = app, hostname, events_on

    def started(self, task: Any, attempt: Attempt) -> None:
        key, args, kwargs = attempt.claim.key, attempt.args, attempt.kwargs
        attempt.began = time.monotonic()
        if signals.task_prerun.receivers:
            signals.task_prerun.send(sender=task, task_id=key, task=task, args=args, kwargs=kwargs)
        if self._events_on() and task.send_events:
            known = {
                "name": task.name,
                "root_id": attempt.claim.run,
                "retries": attempt.claim.retries,
            }
            self._send("task-received", uuid=key, args="(...)", kwargs="{...}", **known)
            self._send("task-started", uuid=key)
        if attempt.node.adopted:
            self._app.loader.on_task_init(key, task)
            task.before_start(key, args, kwargs)

    def ended(self, task: Any, attempt: Attempt, outcome: str, result: Any) -> None:
        if attempt.node.adopted or any(signal.receivers for signal in _ENDINGS):
            self._signal(task, attempt, _state(attempt, outcome, result), result)
        if self._events_on() and task.send_events:
            key, state = attempt.claim.key, _state(attempt, outcome, result)
            if state in (states.FAILURE, states.RETRY):
                error = describe(getattr(result, "exc", None) or result)
                text = f"{error['type']}({error['message']!r})"
                kind = "task-failed" if state == states.FAILURE else "task-retried"
                self._send(kind, uuid=key, exception=text, traceback=error["traceback"])
            else:
                self._send("task-succeeded", uuid=key, runtime=time.monotonic() - attempt.began)

    def _signal(self, task: Any, attempt: Attempt, state: str, result: Any) -> None:
        key, call = attempt.claim.key, {"args": attempt.args, "kwargs": attempt.kwargs}
        info = None
        if isinstance(result, BaseException):
            info = ExceptionInfo((type(result), result, result.__traceback__))
        if state == states.SUCCESS:
            _call(task.on_success, result, key, *call.values())
            runtime = time.monotonic() - attempt.began
            signals.task_success.send(task, result=result, runtime=runtime)
        elif state == states.RETRY:
            _call(task.on_retry, getattr(result, "exc", result), key, *call.values(), info)
            signals.task_retry.send(task, request=request_of(attempt), reason=result, einfo=info)
        elif state == states.FAILURE:
            _call(task.on_failure, result, key, *call.values(), info)
            failure = {"exception": result, "traceback": result.__traceback__, "einfo": info}
            signals.task_failure.send(task, task_id=key, **failure, **call)
        if state in states.READY_STATES:
            _call(task.after_return, state, result, key, *call.values(), info)
        signals.task_postrun.send(task, task_id=key, task=task, retval=result, state=state, **call)
        if attempt.node.adopted:
            _call(self._app.loader.on_process_cleanup)

    @cached_property
    def _dispatcher(self) -> Any:
        connection = self._app.connection_for_write()
        return self._app.events.Dispatcher(
            connection, hostname=self._hostname, buffer_while_offline=False
        )

    def _send(self, kind: str, **fields: Any) -> None:
        try:
            self._dispatcher.send(kind, **fields)
        except Exception as error:  # monitoring must not fail a step
            logger.debug("An event was not sent: %r", error)
            self.__dict__.pop("_dispatcher", None)


def _call(hook: Callable[..., object], *args: Any) -> None:
    try:
        hook(*args)
    except Exception:  # the step's own outcome stands, and the signals that clean up must follow
        logger.exception("The hook %r failed.", hook)


def _state(attempt: Attempt, outcome: str, result: Any) -> str:
    replaced = attempt.node.adopted and isinstance(result, Signature)
    unfinished = replaced or isinstance(result, BaseException)
    return _STATES.get(outcome, states.IGNORED if unfinished else states.SUCCESS)
