"""The bootstep that makes any `celery worker` run steps.

Steps do not pass through the worker's pool. The pool's parent reads a message, records it as
unacknowledged and pipes it to a child, which costs more than a whole step here; and it stops
enforcing time limits while it reconnects. So steps get executors of their own, beside any pool.
"""

import logging
import mmap
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any, ClassVar

from celery import bootsteps, signals
from celery.concurrency.base import BasePool, apply_target
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.worker import state
from celery.worker.control import active as stock_active  # type: ignore[attr-defined]
from celery.worker.control import inspect_command

from duly.celery.engine import Engine
from duly.celery.program import CeleryProgram, plain_tasks
from duly.errors import DulyError, Unavailable, UsageError
from duly.ledger.work import lease
from duly.runtime import processes
from duly.runtime.loop import MOST_STEPS
from duly.runtime.status_table import StatusTable
from duly.runtime.supervisor import ExecutorPool, Supervisor

logger = logging.getLogger("duly")

# Without -c, a worker has one executor, one a core for a backlog, and more while slow steps keep
# all of them busy. Otherwise two slow commands would hold up every other job on a small host.
MOST_EXECUTORS = 16
_GREEN = (
    "Steps cannot run in a gevent or eventlet worker, whose patches break time limits. "
    "Start one without -P, and write `async def` steps for work that mostly waits."
)


class NoPool(BasePool):
    """The pool of a worker with no plain tasks, whose children would only take up memory."""

    on_apply = staticmethod(apply_target)

    def grow(self, n: int = 1) -> None: ...

    def shrink(self, n: int = 1) -> None: ...


class Executors(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)
    engine: ClassVar[Engine]

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._sized = bool(options.get("concurrency") or worker.app.conf.worker_concurrency)
        self._supervisor: int | None = None
        self._closing = threading.Event()
        self._events = mmap.mmap(-1, 1)
        self.tables: list[StatusTable] = []
        worker.duly = self

    def include_if(self, worker: Any) -> bool:
        if not self.engine.has_ledger:
            logger.warning("This worker runs no flows until DULY_REDIS_URL names a Redis for them.")
            return False
        try:
            lease()
            with suppress(Unavailable):  # refuses a newer ledger, before the broker is touched
                self.engine.ledger.link.send([("PING",)])
        except UsageError as error:
            sys.exit(f"Error: {error}")
        try:
            with suppress(Unavailable):
                self.engine.ledger.link.check_for_work()
        except UsageError as error:
            if self.engine.workspace:
                sys.exit(f"Error: {error}")
            logger.warning("Plain tasks work, but no flow can be started. %s", error)
        if worker.pool_cls.is_green:
            if self.engine.workspace:
                sys.exit(f"Error: {_GREEN}")
            logger.warning("This worker runs only plain tasks. %s", _GREEN)
            return False
        return True

    def start(self, worker: Any) -> None:
        for module, problem in self.engine.broken.items():
            logger.error("The steps of %s will wait for another worker. %s", module, problem)
        self._events[0] = bool(worker.task_events)
        queues = list(worker.app.amqp.queues.consume_from)
        limits = worker.time_limit, worker.soft_time_limit
        program = CeleryProgram(
            self.engine, worker.hostname, queues, lambda: self._events[0], limits
        )
        for_backlog = max(1, worker.min_concurrency)
        least = for_backlog if self._sized or worker.max_concurrency else 1
        most = worker.max_concurrency or (
            for_backlog if self._sized else max(for_backlog, MOST_EXECUTORS)
        )
        has_async = any(routine.is_async for routine in program.routines.values())
        loop = StatusTable(MOST_STEPS) if has_async else None
        pool = ExecutorPool(
            worker.hostname, least, for_backlog, [StatusTable(1) for _ in range(most)], loop
        )
        self.tables = [*pool.tables, *filter(None, [loop])]
        link, pid = self.engine.ledger.link, os.getpid()
        link.prepare()
        self._supervisor = processes.fork(lambda: Supervisor(link, program, pool, pid).serve())
        # The bootsteps close only once the event loop notices, which an outage can delay.
        signals.worker_shutting_down.connect(self._on_shutting_down, weak=False)
        threading.Thread(target=self._watch, args=(worker,), name="duly", daemon=True).start()

    def close(self, worker: Any) -> None:
        self._signal(signal.SIGTERM)

    def stop(self, worker: Any) -> None:
        self._signal(signal.SIGTERM)
        while self._supervisor:
            if state.should_terminate is not None:
                self._signal(signal.SIGQUIT)
            self._reap()
            time.sleep(0.02)

    def terminate(self, worker: Any) -> None:
        self._signal(signal.SIGQUIT)
        self.stop(worker)

    def _on_shutting_down(self, how: str, **_: object) -> None:
        self._signal(signal.SIGTERM if how == "Warm" else signal.SIGQUIT)

    def _signal(self, number: signal.Signals) -> None:
        self._closing.set()
        with suppress(ProcessLookupError):
            if supervisor := self._supervisor:
                os.kill(supervisor, number)

    def _reap(self) -> None:
        try:
            if (supervisor := self._supervisor) and os.waitpid(supervisor, os.WNOHANG)[0]:
                self._supervisor = None
        except ChildProcessError:
            self._supervisor = None

    def _watch(self, worker: Any) -> None:
        while self._supervisor:
            time.sleep(0.5)
            self._reap()
            dispatcher = worker.consumer.event_dispatcher  # Flower turns events on at run time
            self._events[0] = bool(dispatcher and "task" in (dispatcher.groups or ["task"]))
            # Not in the supervisor: a server that it started would be its child, and die with it.
            with suppress(DulyError):
                self.engine.ledger.link.prepare()
        if not self._closing.is_set():
            logger.critical(
                "The supervisor has died, so this worker can run no steps. Shutting down."
            )
            state.should_stop = 1  # type: ignore[assignment]


def install(engine: Engine) -> None:
    engine.app.steps["worker"].add(type("Executors", (Executors,), {"engine": engine}))

    def choose_pool(sender: Any, **_: object) -> None:
        stock = sender.pool_cls in ("prefork", PreforkPool)
        if sender.app is engine.app and engine.workspace and stock and not plain_tasks(engine):
            sender.pool_cls = NoPool

    signals.worker_init.connect(choose_pool, weak=False)
    if engine.workspace:  # Celery's warning for root is about pickle, which a workspace never reads
        warnings.filterwarnings("ignore", "You're running the worker with superuser")


@inspect_command(alias="dump_active")
def active(state: Any, safe: bool = False, **options: Any) -> list[dict[str, Any]]:
    """List of tasks and steps currently being executed."""
    executors: Executors | None = getattr(state.consumer.controller, "duly", None)
    return list(stock_active(state, safe=safe, **options)) + [
        {
            "id": running_step.claim.key,
            "root_id": running_step.claim.run,
            "name": running_step.step,
            "type": running_step.step,
            "args": [],  # they are in the ledger: `duly show RUN --json`
            "kwargs": {},
            "hostname": state.hostname,
            "time_start": time.time() - running_step.age,
            "acknowledged": True,
            "delivery_info": {},
            "worker_pid": table.pid,
        }
        for table in (executors.tables if executors else ())
        if table.pid
        for running_step in table.running_steps()
    ]
