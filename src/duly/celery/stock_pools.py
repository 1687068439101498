"""Runs steps in the pool that `-P` names: Celery's prefork, threads, solo or a green one.

The setting `worker_pool` counts as `-P`, unless it is "prefork". In a pool that cannot kill, a step
that is past its limit fails when its code ends, whatever it returns. eventlet is not tested, and
interrupts nothing. Beside a custom pool, or a prefork that spawns, steps get executors of their own.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import billiard
from celery import signals
from celery.concurrency import prefork, solo, thread

from duly.celery.main_loop import MainLoop
from duly.config.durations import CENTURY
from duly.ledger.work import ClaimLost
from duly.worker import logs, output
from duly.worker.attempt import current
from duly.worker.config import WorkerConfig
from duly.worker.prefork_executor import PreforkExecutor
from duly.worker.registration import Registration
from duly.worker.thread_executor import ThreadExecutor

logger = logging.getLogger("duly")

_LOST_SECONDS = 30  # a job that no child has taken by then may have been dropped


def is_in_process(worker: Any) -> bool:
    kind = worker.pool_cls
    return bool(kind.is_green or issubclass(kind, thread.TaskPool | solo.TaskPool))


def is_prefork(worker: Any) -> bool:
    """A child that is spawned, and not forked, would not share the supervisor's memory."""
    start_method = getattr(worker, "pool_start_method", "fork")
    return issubclass(worker.pool_cls, prefork.TaskPool) and start_method == "fork"


class InProcess:
    """Gives each claimed step to a pool that runs in the worker's own process."""

    def __init__(self, worker: Any, config: WorkerConfig, main_loop: MainLoop) -> None:
        self._worker, self._config, self._main_loop = worker, config, main_loop
        self.is_green: bool = worker.pool_cls.is_green
        self._submitted = threading.Event()

    def start(self) -> None:
        config, table = self._config, self._config.tables[0]
        # Greenlets share a thread, and a thread can run only one event loop.
        serves = "no async" if self.is_green else "all"
        used = (x for x in config.app.definitions.values() if config.folder or not x.is_built_in)
        if self.is_green and any(definition.is_async for definition in used):
            logger.warning("Async steps cannot run in a green pool, and wait for another worker.")
        registration = Registration(config, executor := config.new_executor_id(), serves)  # type: ignore[arg-type]
        self._executor = ThreadExecutor(registration, table, self)
        table.occupy(executor)
        self.release_output = logs.capture(_running_log, config.app.packages())
        output.patch_threads()

    def serve(self) -> None:
        self._executor.serve()

    @property
    def demand(self) -> int:
        return self._executor.demand

    @property
    def size(self) -> int:
        scaler = self._worker.autoscaler
        can_scale = scaler and hasattr(self._worker.pool, "grow")
        return max(1, int(scaler.max_concurrency if can_scale else self._worker.pool.limit))

    def submit(self, function: Callable[[], object]) -> None:
        worker = self._worker

        def apply() -> None:
            worker.pool.apply_async(function, callback=lambda _: None, timeout=0)

        if not isinstance(worker.pool, solo.TaskPool):
            if worker.autoscaler and hasattr(worker.pool, "grow"):
                worker.autoscaler.maybe_scale()
            apply()
            return
        self._main_loop.call_soon(apply)
        if not worker.hub:
            self._submitted.set()
            worker.consumer.call_soon(self._run_for_a_while)

    def _run_for_a_while(self) -> None:
        """Without an event loop the consumer comes here only every 2 s, so wait for further steps."""
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline and self._submitted.wait(0.05):
            self._submitted.clear()
            self._main_loop.run_pending()

    def stop(self, *, warm: bool) -> None:
        self._executor.drain()
        if not warm:
            self._executor.abort()

    def on_reconnect(self) -> None: ...


def _running_log() -> logs.Log | None:
    attempt = current.get()
    return attempt.log if attempt and not attempt.has_ended else None


class Prefork:
    """While a step is ready, keeps one job in the pool's queue, which has a child claim steps."""

    config: ClassVar[WorkerConfig]  # the children inherit it
    executor: ClassVar[PreforkExecutor | None] = None  # in a child

    def __init__(self, worker: Any, config: WorkerConfig, main_loop: MainLoop) -> None:
        self._worker, self._main_loop, Prefork.config = worker, main_loop, config
        self._taken = threading.Event()
        self._taken.set()

    def start(self) -> None:
        # It claims nothing. It shows the ledger which steps this worker serves.
        self._registration = Registration(self.config, name := self.config.new_executor_id(), "all")
        self.config.tables[-1].occupy(name)

    @property
    def demand(self) -> int:
        return sum(table.busy for table in self.config.tables) + (not self._taken.is_set())

    def serve(self) -> None:
        client = self._registration.context.client
        while not self.config.controls.draining:
            self._registration.refresh()
            try:
                client.exchange([], woken=True)
            except ClaimLost:
                self._registration.renew()
                continue
            if client.caught_up:
                client.await_wakeup()
                continue
            self._taken.clear()
            self._main_loop.call_soon(self._submit) if self._worker.hub else self._submit()
            self._taken.wait(_LOST_SECONDS)
            time.sleep(0.002)  # for the child to claim what has been seen here

    def _submit(self) -> None:
        if self.config.controls.draining:
            return
        if self._worker.autoscaler and self._worker.hub:
            self._worker.autoscaler.maybe_scale()
        self._worker.process_task(_Request(self._taken))

    def stop(self, *, warm: bool) -> None: ...

    def on_reconnect(self) -> None:
        self._taken.set()  # Celery has dropped the jobs that were waiting


@dataclass
class _Request:
    """Waits its turn among Celery's own requests."""

    taken: threading.Event

    def execute_using_pool(self, pool: Any) -> None:
        # The worker's time limits are for each step, and the supervisor enforces them.
        inner, limits = pool._pool, {}
        if pool.options["threads"]:
            limits = {x: CENTURY for x in ("timeout", "soft_timeout") if getattr(inner, x)}
        else:  # the event loop would keep a timer for the job until it was due
            inner.timeout = inner.soft_timeout = None
        try:
            taken, on_error = lambda *_: self.taken.set(), self._on_error
            pool.apply_async(run_steps, accept_callback=taken, error_callback=on_error, **limits)
        finally:
            inner.timeout, inner.soft_timeout = (
                pool.options["timeout"],
                pool.options["soft_timeout"],
            )

    def _on_error(self, failure: Any) -> None:
        self.taken.set()
        if "WorkerLostError" not in failure.type.__name__:  # which the supervisor has dealt with
            logger.error("A child of the pool could not run steps.\n%s", failure.traceback)


def run_steps() -> None:
    """The job, in a child."""
    if not (executor := Prefork.executor):
        table = Prefork.config.tables[:-1][billiard.current_process().index]  # type: ignore[attr-defined]
        new = executor = Prefork.executor = PreforkExecutor(Prefork.config, table)
        signals.worker_process_shutdown.connect(lambda **_: new.output.close(), weak=False)
    executor.run_job()
