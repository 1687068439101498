"""Inside a flow, `self.request`, `self.retry` and `self.replace` work through the ledger."""

import sys
from contextlib import suppress
from typing import Any, NoReturn

from celery import states
from celery.app import trace
from celery.app.task import Context
from celery.canvas import Signature
from celery.exceptions import Ignore, Retry

from duly.celery import kombu_json, positions, sending
from duly.celery.engine import Engine
from duly.celery.registry import AnySignature
from duly.config.durations import CENTURY
from duly.errors import InvalidValue
from duly.ledger import keys
from duly.worker.attempt import Attempt, current

_TRACER = vars(trace)
_NOT_PROGRESS = {None, *states.ALL_STATES, states.IGNORED, states.REJECTED}


class Replaced(BaseException):
    """Raised by `self.replace(canvas)`. To the ledger the step has returned that canvas."""

    def __init__(self, canvas: AnySignature) -> None:
        self.canvas = canvas


class _RetrySignature(Signature):
    """The signature that `Task.retry` sends. Sending it only notes the retry, for the commit.

    So, as in Celery, the retry happens even if the task catches `Retry`, or says `throw=False`.
    """

    def apply_async(self, *args: object, **options: object) -> Any:
        if attempt := current.get():
            if attempt.node.adopted:
                sending.send_retry(self.app, attempt, self)
            attempt.pending = Retry(when=self.options["eta"] or self.options["countdown"], sig=self)


class StepRequestMixin:
    """Mixed into a task's class. It changes nothing unless the task is running as a step."""

    name: str
    app: Any

    def _attempt(self) -> Attempt | None:
        attempt = current.get()
        return (
            attempt
            if attempt and attempt.node.step == self.name and not attempt.node.durable
            else None
        )

    @property
    def request(self) -> Any:
        attempt = self._attempt()
        if attempt and not attempt.node.adopted:
            # Celery keeps one request per thread, but async steps share their thread.
            return attempt.request or _complete(Context(request_fields(attempt)), attempt)
        request = super().request  # type: ignore[misc]
        # The tracer reads it after every call, and needs none of what is costly to fill in.
        if attempt and not attempt.request and sys._getframe(1).f_globals is not _TRACER:
            return (
                request
                if request.called_directly or request.is_eager
                else _complete(request, attempt)
            )
        return request

    def signature_from_request(
        self,
        request: object = None,
        args: object = None,
        kwargs: object = None,
        *more: object,
        **options: object,
    ) -> Any:
        signature = super().signature_from_request(request, args, kwargs, *more, **options)  # type: ignore[misc]
        return _RetrySignature(signature, app=self.app) if self._attempt() else signature

    def replace(self, sig: AnySignature) -> NoReturn:
        if not (attempt := self._attempt()) or self.request.is_eager:
            return super().replace(sig)  # type: ignore[misc]
        attempt.pending = Replaced(sig)
        if not attempt.node.adopted:
            raise attempt.pending
        sending.send_replacement(self.app, attempt, sig)
        raise Ignore("Replaced by new task")

    def on_success(self, retval: object, task_id: str, *args: object, **options: object) -> None:
        """The tracer calls this where it has sent the next task, before any context is undone."""
        if (attempt := self._attempt()) and task_id == attempt.claim.key and not attempt.pending:
            sending.send_next(self.app, attempt, retval)
        super().on_success(retval, task_id, *args, **options)  # type: ignore[misc]

    def update_state(
        self,
        task_id: str | None = None,
        state: str | None = None,
        meta: object = None,
        **options: object,
    ) -> None:
        """The caller has only the run's id, so the state is shown under that too."""
        super().update_state(task_id, state, meta, **options)  # type: ignore[misc]
        attempt = self._attempt()
        if attempt and task_id in (None, attempt.claim.key) and state not in _NOT_PROGRESS:
            with suppress(InvalidValue):  # the app's own serializer may take more than JSON
                text = kombu_json.dump([state, meta], "The state")
                attempt.context.client.store(attempt.claim, keys.TASK_STATE, text, "The state")


def request_fields(attempt: Attempt) -> dict[str, object]:
    """Return what `self.request` holds in a flow. A field that Celery does not know is a header."""
    claim, node, hard = attempt.claim, attempt.node, attempt.time_limit
    stores = node.adopted and Engine.current and Engine.current.stores_results
    delivery_info = {"exchange": "", "routing_key": node.queue, "priority": node.priority}
    return {
        **(_headers(attempt) or {"headers": {}}),  # which spares `Context` a search for them
        "id": claim.key,
        "correlation_id": claim.key,
        "task": node.step,
        "root_id": claim.run,
        "args": attempt.args,
        "kwargs": attempt.kwargs,
        "retries": claim.retries,
        "called_directly": False,
        "ignore_result": None if stores else True,  # None leaves it to the task
        "hostname": attempt.hostname,
        "timelimit": (None if hard == CENTURY else hard, attempt.soft_time_limit),
        "delivery_info": delivery_info | {"redelivered": claim.attempt > claim.retries + 1},
    }


def _complete(request: Context, attempt: Attempt) -> Context:
    request.update(positions.fields_of(attempt), headers=request.headers or None)
    attempt.request = request
    return request


def _headers(attempt: Attempt) -> dict[str, object]:
    own: dict[str, object] = kombu_json.copy(attempt.node.headers) if attempt.node.headers else {}
    if attempt.claim.message or not attempt.claim.headers:
        return own
    added, given = sending.run_headers(attempt)
    return given | added | own
