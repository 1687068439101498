"""Runs a message's task, and tells Celery of the ends that a task cannot report by itself.

For anything but a success, Celery's own `Request` does what the worker's main process would.
It does so in the task's own process: `on_accepted` is not called, and `on_timeout` hears of a soft
limit only once the task's code has ended.
"""

import logging
import time
from functools import lru_cache
from typing import Any, NoReturn

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, TaskRevokedError, TimeLimitExceeded
from celery.utils.saferepr import saferepr
from celery.worker.request import Request
from kombu import serialization
from kombu.utils.imports import symbol_by_name
from pydantic_core import to_json

from duly import limits
from duly.celery import tracer
from duly.celery.durable import batches
from duly.celery.durable.batches import Pending
from duly.celery.durable.messages import Message
from duly.celery.durable.results import ResultsMixin
from duly.celery.durable.revoking import stamps_of
from duly.celery.exceptions import rebuild
from duly.celery.lifecycle import LifecycleHooks
from duly.celery.registry import AnyTask
from duly.ledger.records import Outcome, RunRecord
from duly.ledger.tasks import run_id
from duly.ledger.work import Commit
from duly.worker.attempt import Attempt, EndAttempt
from duly.worker.failures import failure

logger = logging.getLogger("duly")

HANDED_BACK = "handed back to the broker"
_OF_ONE_DELIVERY = ("delivery_tag", "delivery_info", "body_encoding", "expiration")
_MOST_RETRIES = (
    100  # in one run, which keeps them all. A task that polls for ever goes on in another
)
_STOCK_REQUEST = "celery.worker.request:Request"


class Delivery:
    """One attempt of one message."""

    def __init__(self, task: AnyTask, attempt: Attempt, events: LifecycleHooks) -> None:
        self._task, self._attempt, self._events = task, attempt, events
        self._message = Message.read(attempt.input)
        self._ledger = attempt.context.ledger
        self._pending = Pending(self._ledger, self._message)

    def run(self) -> NoReturn:
        attempt = self._attempt
        try:
            with batches.using(self._pending):
                commit = self._report() if attempt.claim.cleanup else self._run()
        finally:
            self._pending.is_closed = True
        if attempt.state is not None and commit.report["outcome"] == "done":
            commit.update(attempt.state.changes())
        commit.report["batch"] = self._pending.batch
        outcome: Outcome = commit.report
        raise EndAttempt(commit.fields, **outcome)

    def _run(self) -> Commit:
        task, message, attempt = self._task, self._message, self._attempt
        fields = self._fields()
        if trace.logger.isEnabledFor(logging.INFO):
            self._log_receipt()
        expired = self._has_expired()
        if expired or self._ledger.tasks.has_revoked_stamp(stamps_of(message.headers)):
            return self._revoke("expired" if expired else "revoked")
        watched = self._events.enabled or signals.task_received.receivers
        request = self._request() if watched or task.Request != _STOCK_REQUEST else None
        if request:
            self._announce(request)
        traced = tracer.trace_task(task, fields)
        self._pending.is_collecting = True
        if attempt.passed_soft_limit:
            self._tell_of_soft_limit(request or self._request())
        if traced.info:
            return self._unsuccessful(request or self._request(), traced.retval, traced.info.retval)
        if request:
            request.send_event("task-succeeded", result=traced.retstr, runtime=traced.runtime)
        commit, ignored = attempt.commit(outcome="done"), message.headers.get("ignore_result")
        ignored = task.ignore_result if ignored is None else ignored
        commit.report["value"] = commit.pack(_shown(None if ignored else traced.retval))
        return commit

    def _fields(self) -> dict[str, object]:
        """Return the fields of `self.request`, as `Request` and `fast_trace_task` make them."""
        message, claim, conf = self._message, self._attempt.claim, self._task.app.conf
        args, kwargs, embed = message.decode(_accepted(self._task))
        # The tracer would take a stored result to mean that what follows the task was sent too.
        if claim.crashes and not conf.worker_deduplicate_successful_tasks:
            message.delivery_info["redelivered"] = True
        properties = message.properties
        delivery_info = {"priority": properties["priority"], "redelivered": False}
        return {
            **message.headers,
            "properties": properties,
            "reply_to": properties.get("reply_to"),
            "correlation_id": properties.get("correlation_id"),
            "hostname": self._attempt.hostname,
            "delivery_info": delivery_info | message.delivery_info,
            "args": args,
            "kwargs": kwargs,
            "is_eager": False,
            **(embed or {}),
        }

    def _request(self) -> Any:
        task = self._task
        kind: type[Request] = symbol_by_name(task.Request)
        return kind(
            self._message,
            on_reject=self._on_reject,
            hostname=self._attempt.hostname,
            eventer=self._events,
            app=task.app,
            task=task,
        )

    def _log_receipt(self) -> None:
        headers = self._message.headers
        context = {"id": headers["id"], "name": headers.get("shadow") or self._task.name}
        context |= {"args": headers.get("argsrepr"), "kwargs": headers.get("kwargsrepr")}
        context["eta"] = headers.get("eta")
        strategy = logging.getLogger("celery.worker.strategy")
        strategy.info(trace.LOG_RECEIVED, context, extra={"data": context})

    def _announce(self, request: Any) -> None:
        signals.task_received.send(sender=self._attempt.hostname, request=request)
        headers = self._message.headers
        fields = {name: headers.get(name) for name in ("root_id", "parent_id", "eta", "expires")}
        fields |= {"args": request.argsrepr, "kwargs": request.kwargsrepr}
        request.send_event(
            "task-received", name=request.name, retries=headers.get("retries", 0), **fields
        )
        request.time_start, request.worker_pid = time.time(), self._attempt.pid
        request.send_event("task-started")

    def _tell_of_soft_limit(self, request: Any) -> None:
        try:
            request.on_timeout(True, self._attempt.soft_time_limit)
        except Exception:  # in Celery it runs in another process, and cannot spoil the result
            logger.exception("on_timeout has failed for task %s.", request.id)

    def _has_expired(self) -> bool:
        if not self._message.headers.get("expires"):
            return False
        return (self._message.time("expires", self._task.app) or 0) < self._ledger.history.now()

    def _unsuccessful(self, request: Any, info: ExceptionInfo, error: Exception) -> Commit:
        attempt, pending = self._attempt, self._pending
        if not self._task.acks_late:  # so that it cannot be requeued
            request.acknowledge()
        if not isinstance(error, MemoryError):  # which it would raise, to end its worker
            request.on_failure(info, return_ok=True)
        if isinstance(error, Retry | Reject) and (delay := self._take_retry()) is not None:
            return failure(attempt.claim, getattr(error, "exc", None) or error, delay)
        if not isinstance(error, Retry | Ignore):
            if not pending.is_marked_failed and isinstance(self._task.backend, ResultsMixin):
                pending.batch["unreported"] = True  # as when the backend is down
            return failure(attempt.claim, error, None)
        if pending.is_replaced:
            return attempt.commit(outcome="skipped", reason="another message has taken its place")
        self._leave_chord(request._context, states.IGNORED, None)
        return attempt.commit(outcome="skipped", reason=f"it raised {type(error).__name__}")

    def _take_retry(self) -> float | None:
        """Make the task's own message the next attempt of this run, and return the delay.

        One for another queue, or with other limits, needs another graph and so is another run.
        """
        batch, claim = self._pending.batch, self._attempt.claim
        own = run_id(self._message.headers["id"]), claim.graph
        for spec in batch.get("tasks", ()) if claim.retries < _MOST_RETRIES else ():
            if (spec["run"]["id"], spec["run"]["graph"]) == own:
                batch["tasks"].remove(spec)
                batch["retry"] = spec
                return max(0, spec["run"].get("due", 0) / 1000 - self._ledger.history.now())
        return None

    def _on_reject(self, _logger: object, _errors: object, requeue: bool) -> None:
        if requeue:
            message = Message.read(self._attempt.input)  # the task may have changed its arguments
            message.delivery_info["redelivered"] = True
            self._pending.add(self._task, message)

    def _leave_chord(self, context: Context, state: str, value: Exception | None) -> None:
        """Count the chord part that this task is, or leads to. Celery would wait for it for ever."""
        backend: Any = self._task.backend
        if context.chord and state == states.IGNORED:
            backend.on_chord_part_return(context, state, value)
        backend._fail_chain(context.chain, value, store_result=False, state=state)

    def _revoke(self, reason: str) -> Commit:
        self._pending.is_collecting = True
        request, terminated = self._request(), reason == "terminated"
        logger.info("Task %s[%s] was stopped: %s", request.name, request.id, reason)
        request._announce_revoked(
            reason, terminated, 15 if terminated else None, reason == "expired"
        )
        self._leave_chord(request._context, states.REVOKED, TaskRevokedError(reason))
        return self._attempt.commit(outcome="revoked", reason=reason)

    def _report(self) -> Commit:
        """The run is ending without the tracer's knowledge. Store its state, and call its errbacks."""
        claim, self._pending.is_collecting = self._attempt.claim, True
        try:
            self._tell_celery(self._ledger.runs.get(claim.run))
        except Exception as error:
            logger.exception("Reporting the end of task %s has failed.", claim.run)
            if not self._pending.is_marked_failed:  # or else it was only one of the task's hooks
                self._pending.batch = {}
                again = claim.retries < _MOST_RETRIES
                return failure(claim, error, min(2**claim.retries, 600) if again else None)
        return self._attempt.commit(outcome="done", value="null")

    def _tell_celery(self, record: RunRecord) -> None:
        try:
            self._fields()
        except Exception:  # that is why it has failed, so report it by its headers alone
            self._message.payload = (), {}, {}
        if record.get("reason") == HANDED_BACK:
            _hand_back(self._task, self._message)
        elif record["ending"] == "cancelled":
            self._revoke(record["reason"])
        else:
            stored = self._ledger.values.read(record["id"], record["error"])
            self._fail(self._request(), rebuild(stored), stored.get("traceback"))

    def _fail(self, request: Any, error: Exception, traceback: str | None) -> None:
        task, context = self._task, request._context
        if isinstance(error, TimeLimitExceeded):
            request.on_timeout(False, request.time_limits[0] or self._attempt.time_limit)
            return
        # Not `Request.on_failure`: it may send the task again, and the ledger has given up on it.
        try:
            raise error
        except Exception:
            info = ExceptionInfo()
        logger.error("Task %s[%s] failed: %r", request.name, request.id, error)
        task.backend.mark_as_failure(
            request.id, error, traceback, request=context, store_result=request.store_errors
        )
        call = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
        task.request_stack.push(context)
        try:
            signals.task_failure.send(task, exception=error, traceback=info.tb, einfo=info, **call)
        finally:
            task.request_stack.pop()
        request.send_event("task-failed", exception=repr(error), traceback=traceback)


@lru_cache(maxsize=1024)
def _accepted(task: AnyTask) -> set[str]:
    return serialization.prepare_accept_content(task.app.conf.accept_content) or set()


def _shown(value: object) -> bytes:
    """Return a result for `duly show`. The one that callers get is in the app's backend."""
    try:
        text = to_json(value, fallback=saferepr, bytes_mode="base64")
    except ValueError:
        text = to_json(ascii(saferepr(value, 1024)))
    return text if len(text) <= limits.VALUE_BYTES.value else b'"(too large to keep)"'


def _hand_back(task: AnyTask, message: Message) -> None:
    properties = {k: x for k, x in message.properties.items() if k not in _OF_ONE_DELIVERY}
    with task.app.producer_or_acquire() as producer:
        producer.publish(
            message.encoded(),
            exchange="",
            routing_key=message.queue,
            declare=[task.app.amqp.queues[message.queue]],
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            headers=message.headers,
            retry=True,
            **properties,
        )
