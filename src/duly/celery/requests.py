"""Inside a step, `self.request`, `self.retry` and `self.replace` work through the ledger."""

from typing import Any, NoReturn

from celery.app.task import Context
from celery.canvas import Signature
from celery.exceptions import Retry

from duly.policies.durations import CENTURY
from duly.runtime.attempt import Attempt, current


class Replaced(BaseException):
    """Raised by `self.replace(canvas)`. To the ledger the step has returned that canvas."""

    def __init__(self, canvas: Signature[Any]) -> None:
        self.canvas = canvas


class _Unsent(Signature):
    """The signature that `Task.retry` sends. The ledger holds the retry instead."""

    def apply_async(self, *args: Any, **options: Any) -> Any:
        if attempt := current.get():
            request_of(attempt).update(pending_retry=self)


def raise_pending_retry(attempt: Attempt) -> None:
    """In Celery a retry is on its way even if the task catches `Retry`, or says `throw=False`."""
    if again := attempt.request and attempt.request.get("pending_retry"):
        raise Retry(when=again.options["eta"] or again.options["countdown"], sig=again)


class InLedger:
    """Mixed into a task's class. It changes nothing unless the task is running as a step."""

    name: str

    def _attempt(self) -> Attempt | None:
        attempt = current.get()
        return attempt if attempt and attempt.node.step == self.name else None

    @property
    def request(self) -> Any:
        # From a context variable, where Celery's is per thread: async steps share their thread.
        attempt = self._attempt()
        return request_of(attempt) if attempt else super().request  # type: ignore[misc]

    def signature_from_request(
        self, request: Any = None, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        made = super().signature_from_request(request, args, kwargs, *more, **options)  # type: ignore[misc]
        return _Unsent(made) if self._attempt() else made

    def replace(self, sig: Signature[Any]) -> NoReturn:
        if self._attempt():
            raise Replaced(sig)
        return super().replace(sig)  # type: ignore[misc]


def request_of(attempt: Attempt) -> Context:
    if attempt.request is None:
        claim, node, hard = attempt.claim, attempt.node, attempt.time_limit
        attempt.request = Context(
            id=claim.key,
            task=node.step,
            root_id=claim.run,
            args=attempt.args,
            kwargs=attempt.kwargs,
            retries=claim.retries,
            called_directly=False,
            hostname=attempt.context.client.executor.rpartition("#")[0],
            timelimit=(None if hard == CENTURY else hard, attempt.soft_time_limit),
            delivery_info={"exchange": "", "routing_key": node.queue, "priority": node.priority},
        )
    request: Context = attempt.request
    return request
