"""The ledger as Celery's result backend: `AsyncResult.get()` on a run ends up in `_wait` below.

Ids that are not runs go to the app's own backend.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from celery import Celery, current_app, exceptions, states
from celery.app.backends import by_url
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult, GroupResult
from pydantic_core import from_json

from duly.celery import kombu_json
from duly.celery.durable.chords import ChordsMixin
from duly.celery.durable.waiting import WaitingMixin
from duly.celery.engine import Engine
from duly.celery.exceptions import rebuild
from duly.celery.results import RunResult
from duly.errors import DulyError, NotFound
from duly.ledger import RunRecord
from duly.worker.attempt import current

_CHECK_SECONDS = 0.4
_STATES = {
    "queued": states.PENDING,
    "running": states.STARTED,
    "waiting": states.STARTED,
    "succeeded": states.SUCCESS,
    "skipped": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}


def result_of(engine: Engine, run: str) -> RunResult:
    return RunResult(run, backend=_runs_only(engine), app=engine.app)


def result_by_id(engine: Engine, run: str, **options: Any) -> RunResult:
    """The id may be that of a message which no worker has made a run of yet."""
    own = engine.app.backend  # which does not read runs if the test kit has had to make the app
    backend = own if isinstance(own, _LedgerBackend) else _runs_only(engine)
    return RunResult(run, backend=backend, app=engine.app, **options)


@lru_cache(maxsize=1)
def _runs_only(engine: Engine) -> Any:
    """Return a backend for ids that are known to be runs, which saves each result a look-up."""
    return _backend_class(DisabledBackend)(
        app=engine.app, engine=lambda: engine, all_runs=lambda: True
    )


def factory(engine: Engine, all_runs: Callable[[], bool]) -> Callable[..., object]:
    """Return a `backend_cls` for an app: its own backend, extended to read runs."""
    own = engine.app.backend_cls

    def make(app: Celery, url: str | None = None) -> object:
        found: Any = by_url(own or app.conf.result_backend, app.loader)
        base, url = found
        # The engine is looked up each time, because the test kit puts its own in place.
        return _backend_class(base)(
            app=app, url=url, engine=lambda: Engine.current or engine, all_runs=all_runs
        )

    return make


@cache
def _backend_class(base: type) -> Any:
    bases = _LedgerBackend, ChordsMixin, WaitingMixin, base
    return type(base.__name__, bases, {"own_class": base})


if TYPE_CHECKING:  # the real base is known only at run time
    _Backend = Any
else:
    _Backend = object


class _LedgerBackend(_Backend):  # type: ignore[misc]
    """Mixed into the app's own backend. It only reads: Celery's writes never change a run."""

    def __init__(
        self, *, engine: Callable[[], Engine], all_runs: Callable[[], bool], **options: object
    ) -> None:
        self.current_engine = engine
        self._all_runs = all_runs  # whether the app has no plain tasks, so that every id is a run
        super().__init__(**options)

    def __reduce__(self) -> tuple[object, ...]:
        return _current_backend, ()

    def _find(self, run: str, *, thorough: bool = False) -> RunRecord | None:
        """Return a flow's run. The state of a durable app's task is in the app's own backend.

        Plain tasks must not depend on history. So for an id that looks like a task's, it is asked
        only if this is `thorough`, and then only if it can be reached.
        """
        if not (engine := self.current_engine()).has_ledger:
            return None
        runs, record = engine.ledger.runs, None
        if runs.is_likely(run) or isinstance(self, DisabledBackend):
            record = runs.find(run)
        elif thorough or self._all_runs():
            with engine.ledger.store.if_reachable():
                record = runs.find(run)
        return None if record and "delivery_tag" in record else record

    @property
    def _expects_tasks(self) -> bool:
        """Whether to ask the app's own backend first, which saves most tasks a look-up."""
        return self.current_engine().durable and not isinstance(self, DisabledBackend)

    def _is_run(self, run: str) -> bool:
        return self._all_runs() or self._find(run) is not None

    def get_task_meta(self, task_id: str, *args: object, **options: object) -> Any:
        if not self._expects_tasks and (record := self._find(task_id)):
            # Its last step stores the result in the app's backend, and a caller may have it already.
            is_replying = "sender" in record and "ending" in record and "ended" not in record
            if is_replying and not isinstance(self, DisabledBackend):
                meta = super().get_task_meta(task_id, *args, **options)
                if meta["status"] == _STATES[record["ending"]]:
                    return meta
            return self._meta(task_id, record)
        meta = super().get_task_meta(task_id, *args, **options)
        is_unknown = meta["status"] == states.PENDING or (
            self._expects_tasks and meta["status"] not in states.READY_STATES
        )
        record = self._find(task_id, thorough=True) if is_unknown else None
        return self._meta(task_id, record) if record else meta

    def forget(self, task_id: str) -> None:
        """Celery calls this as a matter of course, so only `duly forget` erases a run."""
        if not self._is_run(task_id):
            super().forget(task_id)

    def task_result_exists(self, task_id: str) -> bool:
        return self._find(task_id) is not None or super().task_result_exists(task_id)

    def add_pending_result(self, result: AsyncResult[Any], *args: object, **options: object) -> Any:
        record = None if self._expects_tasks or self._all_runs() else self._find(result.id)
        # A run in a plain canvas stores its result in the app's backend too, where a group looks.
        if self._all_runs() or (record and "sender" not in record):
            return result
        return super().add_pending_result(result, *args, **options)

    def wait_for_pending(self, result: Any, **options: Any) -> Any:
        if not options.get("on_message") and self.read_if_ready(result):
            if result.state != states.SUCCESS and (follow_parents := options.get("on_interval")):
                follow_parents()  # one may have failed since `get` looked, and its error goes first
            return result.maybe_throw(options.get("propagate", True), options.get("callback"))
        if self._is_run(result.id):
            result._maybe_set_cache(self._wait(result.id, options))
            return result.maybe_throw(options.get("propagate", True), options.get("callback"))

        next_check = time.monotonic() + _CHECK_SECONDS

        def check_for_run() -> None:
            """A message that names a flow becomes a run of the same id, once a worker takes it."""
            nonlocal next_check
            if time.monotonic() >= next_check:  # this is called for every result that comes in
                next_check = time.monotonic() + _CHECK_SECONDS
                # A result may also have come just ahead of its subscription.
                if not self.read_if_ready(result) and (
                    record := self._find(result.id, thorough=True)
                ):
                    result._maybe_set_cache(self._meta(result.id, record))
            if on_interval := options.get("on_interval"):
                on_interval()

        return super().wait_for_pending(result, **options | {"on_interval": check_for_run})

    def iter_native(self, result: Any, **options: object) -> Iterator[tuple[str, Any]]:
        # The backend hears of any run in a GroupResult, so a large group needs no look-ups.
        if isinstance(result, GroupResult) or not any(self._is_run(x.id) for x in result.results):
            yield from super().iter_native(result, **options)
            return
        for each in result.results:
            each.get(options.get("timeout"), propagate=False, disable_sync_subtasks=False)
            yield each.id, each.backend.get_task_meta(each.id)

    def _wait(self, run: str, options: dict[str, Any]) -> dict[str, Any]:
        runs = self.current_engine().ledger.runs
        record = runs.get(run) if _is_in_cleanup_of(run) else runs.wait(run, options.get("timeout"))
        return self.ready_meta(record)

    def ready_meta(self, record: RunRecord) -> dict[str, Any]:
        """Describe a run that has been waited for, or raise that the wait was too short."""
        meta = self._meta(run := record["id"], record)
        if meta["status"] not in states.READY_STATES:
            raise exceptions.TimeoutError(f"Run {run} is still {record['state']}.")
        return meta

    def _meta(self, run: str, record: RunRecord) -> dict[str, Any]:
        """Describe a run in the form that Celery has for a task's result."""
        ledger = self.current_engine().ledger
        if "forgotten" in record:
            raise NotFound(f"Run {run} has been forgotten, and its result with it.")
        state = record["ending"] if _is_in_cleanup_of(run) else record["state"]
        meta: dict[str, object] = {
            "task_id": run,
            "name": record["name"],
            "status": _STATES[state],
            "result": None,
        }
        meta |= {"traceback": None, "children": [], "date_done": None}
        if "ended" in record:
            meta["date_done"] = datetime.fromtimestamp(record["ended"] / 1000, UTC)
        if state == "succeeded":
            text = ledger.values.load(run, record["output"])
            adopts = kombu_json.MARK in text and ledger.graphs.load(record["graph"]).adopts
            meta["result"] = kombu_json.load(text) if adopts else from_json(text)
        elif state == "failed":
            # An errback that has only the run's id is to find the error of its own task.
            handled = record.get("handling") if _is_in_cleanup_of(run) else None
            failed = ledger.history.step(run, handled) if handled else record
            error = ledger.values.read(run, failed["error"])
            if isinstance(exception := rebuild(error), DulyError):
                exception.exit_code = 1  # for `celery result`: the run failed, not the command
            meta |= {"result": exception, "traceback": error.get("traceback")}
        elif state == "cancelled":
            meta["result"] = exceptions.TaskRevokedError(record.get("reason"))
        elif state in ("running", "waiting") and (own := ledger.runs.task_state(run)):
            meta["status"], meta["result"] = kombu_json.load(own)
        return meta


def _is_in_cleanup_of(run: str) -> bool:
    """Whether the caller is an error handler or an undo step of this run.

    The run ends only after they do, so they must not wait for it. They see the state it will have.
    """
    attempt = current.get()
    return bool(attempt and attempt.claim.cleanup and attempt.claim.run == run)


def _current_backend() -> object:
    return (Engine.current.app if Engine.current else current_app).backend
