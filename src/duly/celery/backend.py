"""The ledger as Celery's result backend. Ids that are not runs go to the app's own backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import Celery, current_app, exceptions, states
from celery.app.backends import by_url
from celery.backends.base import DisabledBackend
from celery.result import GroupResult
from pydantic_core import from_json

from duly.celery import dialect, registry
from duly.celery.exceptions import rebuild
from duly.celery.tasks import plainly_on_the_command_line
from duly.ledger import Record
from duly.runtime.attempt import current

if TYPE_CHECKING:
    from duly.celery.engine import Engine

_STATES = {
    "queued": states.PENDING,
    "running": states.STARTED,
    "waiting": states.STARTED,
    "succeeded": states.SUCCESS,
    "skipped": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}


def runs_only(app: Celery, engine: Engine) -> Any:
    """Return the backend for results that are known to be runs, which spares them a look-up."""
    return _with_runs(DisabledBackend)(app=app, engine=lambda: engine, all_runs=lambda: True)


def factory(inner: Any, all_runs: Callable[[], bool]) -> Callable[..., Any]:
    """Return what Celery calls to make an app's backend. `inner` is its `backend_cls` so far."""

    def make(app: Celery, url: str | None = None) -> Any:
        found: Any = by_url(inner or app.conf.result_backend, app.loader)
        base, url = found
        # The engine is looked up each time, because the test kit puts its own in place.
        return _with_runs(base)(app=app, url=url, engine=registry.current_engine, all_runs=all_runs)

    return make


@cache
def _with_runs(base: type) -> Any:
    return type(base.__name__, (_Runs, base), {})


if TYPE_CHECKING:
    _Backend = Any
else:
    _Backend = object


class _Runs(_Backend):  # type: ignore[misc]
    """Reads runs. Celery's own writes go to the base class, and so can never change one."""

    def __init__(
        self, *, engine: Callable[[], Engine], all_runs: Callable[[], bool], **options: Any
    ) -> None:
        self._engine = engine
        self._all_runs = all_runs  # whether an id can only be a run's
        super().__init__(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _current_backend, ()

    def _find(self, run: str) -> Record | None:
        engine = self._engine()
        return engine.ledger.runs.find(run) if engine.has_ledger else None

    def _is_run(self, run: str) -> bool:
        return self._all_runs() or self._find(run) is not None

    def get_task_meta(self, task_id: str, *args: Any, **options: Any) -> Any:
        with plainly_on_the_command_line():
            if record := self._find(task_id):
                return self._meta(task_id, record)
            if self._engine().has_ledger:
                self._engine().ledger.runs.refuse_if_elsewhere(task_id)
        return super().get_task_meta(task_id, *args, **options)

    def forget(self, task_id: str) -> None:
        """A run stays: it is history, and its id is an idempotency key."""
        if not self._is_run(task_id):
            super().forget(task_id)

    def task_result_exists(self, task_id: str) -> bool:
        return self._find(task_id) is not None or super().task_result_exists(task_id)

    def add_pending_result(self, result: Any, *args: Any, **options: Any) -> Any:
        with plainly_on_the_command_line():
            is_run = self._is_run(result.id)
        return result if is_run else super().add_pending_result(result, *args, **options)

    def wait_for_pending(self, result: Any, **options: Any) -> Any:
        if self._is_run(result.id):
            result._maybe_set_cache(self._wait(result.id, options))
            return result.maybe_throw(options.get("propagate", True), options.get("callback"))

        def look_again() -> None:
            """The id of a message that is still in its queue may yet become a run's."""
            if record := self._find(result.id):
                result._maybe_set_cache(self._meta(result.id, record))
            if theirs := options.get("on_interval"):
                theirs()

        return super().wait_for_pending(result, **options | {"on_interval": look_again})

    def iter_native(self, result: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        # Celery makes no group of runs, and so a large one of plain tasks needs no look-ups.
        if isinstance(result, GroupResult) or not any(self._is_run(x.id) for x in result.results):
            yield from super().iter_native(result, **options)
            return
        for each in result.results:
            each.get(options.get("timeout"), propagate=False, disable_sync_subtasks=False)
            yield each.id, each.backend.get_task_meta(each.id)

    def _wait(self, run: str, options: dict[str, Any]) -> dict[str, Any]:
        with plainly_on_the_command_line():
            runs = self._engine().ledger.runs
            record = (
                runs.get(run) if _is_own_ending(run) else runs.wait(run, options.get("timeout"))
            )
        meta = self._meta(run, record)
        if meta["status"] not in states.READY_STATES:
            raise exceptions.TimeoutError(f"Run {run} is still {record['state']}.")
        return meta

    def _meta(self, run: str, record: Record) -> dict[str, Any]:
        ledger = self._engine().ledger
        state = record["ending"] if _is_own_ending(run) else record["state"]
        meta = {"task_id": run, "name": record["name"], "status": _STATES[state], "result": None}
        meta |= {"traceback": None, "children": [], "date_done": None}
        if "ended" in record:
            meta["date_done"] = datetime.fromtimestamp(record["ended"] / 1000, UTC)
        if state == "succeeded":
            text = ledger.values.load(run, record["output"])
            adopts = dialect.MARK in text and ledger.graphs.load(record["graph"]).adopts
            meta["result"] = dialect.load(text) if adopts else from_json(text)
        elif state == "failed":
            error = ledger.values.read(run, record["error"])
            meta |= {"result": rebuild(error), "traceback": error.get("traceback")}
        elif state == "cancelled":
            meta["result"] = exceptions.TaskRevokedError(record.get("reason"))
        return meta


def _is_own_ending(run: str) -> bool:
    """An error handler looks its run up while that is still waiting for the handler to finish."""
    attempt = current.get()
    return bool(attempt and attempt.claim.cleanup and attempt.claim.run == run)


def _current_backend() -> Any:
    return (registry.engine.app if registry.engine else current_app).backend
