"""The bootstep that makes any `celery worker` run steps, in the pool that its flags name.

With no `-P` that is duly's (pool.py), and otherwise Celery's own (stock_pools.py). Either way a
supervisor process renews the leases.
"""

import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from celery import bootsteps, concurrency, signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.worker import state
from kombu.utils.imports import symbol_by_name

from duly.celery import patches, registry, stock_pools
from duly.celery.engine import Engine
from duly.celery.main_loop import MainLoop
from duly.celery.pool import TaskPool
from duly.celery.worker_app import CeleryWorkerApp, plain_tasks
from duly.errors import DulyError, Unavailable, UsageError
from duly.ledger import Ledger
from duly.ledger.work import lease
from duly.worker import processes
from duly.worker.async_executor import MAX_STEPS
from duly.worker.config import WorkerConfig
from duly.worker.controls import Controls, Options
from duly.worker.messages import WAKE
from duly.worker.pool import SPARES
from duly.worker.status_table import StatusTable
from duly.worker.supervisor import Supervisor

logger = logging.getLogger("duly")

# Without -c, a worker grows to one executor per core under a backlog, and up to this many while slow
# steps keep all busy. Otherwise two slow commands could hold up a small host.
MAX_EXECUTORS = 16
_ROOM_TO_GROW = (
    256  # shared memory must be there before the first fork, whatever pool_grow asks later
)


class Executors(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)
    engine: ClassVar[Engine]

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._worker = worker
        self._has_concurrency = bool(
            options.get("concurrency") or worker.app.conf.worker_concurrency
        )
        self._supervisor: int | None = None
        self._closing = threading.Event()
        self._stock: stock_pools.InProcess | stock_pools.Prefork | None = None
        if options.get("autoscale"):
            worker.autoscaler_cls = _counting_steps_too(
                symbol_by_name(worker.autoscaler_cls),
                lambda: self._stock.demand if self._stock else 0,
            )

    def include_if(self, worker: Any) -> bool:
        if not self.engine.has_ledger:
            logger.warning("This worker runs no flows until DULY_REDIS_URL names a Redis for them.")
            return False
        try:
            lease()  # raises if its setting is too short
            with suppress(Unavailable):  # refuses a newer ledger, before the broker is touched
                self.engine.ledger.connection.send([("PING",)])
        except UsageError as error:
            sys.exit(f"Error: {error}")
        try:
            with suppress(Unavailable):
                self.engine.ledger.connection.check_for_work()
        except UsageError as error:
            if self.engine.workspace:
                sys.exit(f"Error: {error}")
            logger.warning("Plain tasks work, but no flow can be started. %s", error)
        return True

    def create(self, worker: Any) -> None:
        """Make what the processes share, before a prefork pool starts its children."""
        worker.duly, self._main_loop = self, MainLoop()
        controls, limits = Controls.allocate(), (worker.time_limit, worker.soft_time_limit)
        app = CeleryWorkerApp(self.engine, worker.hostname, [], lambda: controls.events, limits)
        self.config = config = WorkerConfig(
            *(worker.hostname, app, self.engine.ledger.connection, controls, []),
            folder=self.engine.workspace.root if self.engine.workspace else None,
            max_tasks=worker.max_tasks_per_child,
            max_memory=worker.max_memory_per_child,
        )
        # For controls, which must not hold up the worker during an outage.
        self.ledger = Ledger(config.connection.clone(retry_for=0))
        self.options = Options(queues=[], rate_limits={}, time_limits={})
        self._read_queues()
        most = (worker.max_concurrency or worker.concurrency) + _ROOM_TO_GROW
        self._numbers = {name: number for number, name in enumerate(app.definitions)}
        allocate = partial(StatusTable.allocate, numbers=self._numbers)
        if stock_pools.is_in_process(worker):
            config.tables = [allocate(most)]
            self._stock = stock_pools.InProcess(worker, config, self._main_loop)
        else:
            config.tables = [allocate(1) for _ in range(most)]
            if stock_pools.is_prefork(worker):
                self._stock = stock_pools.Prefork(worker, config, self._main_loop)
        if self._stock:
            config.in_celery_pool = True
            app.prepare()
            return
        # An app of plain tasks alone would pay for one more process, and its `worker_process_init`.
        has_steps = registry.flows() or not all(x.is_built_in for x in registry.steps())
        has_async = any(definition.is_async for definition in app.definitions.values())
        if has_async and (self.engine.workspace or has_steps):
            config.async_table = allocate(MAX_STEPS)
        if not isinstance(worker.pool, TaskPool):
            logger.warning("Steps cannot run in this pool, so they get processes beside it.")
        elif plain_tasks(self.engine):
            config.messages = worker.pool.address

    def start(self, worker: Any) -> None:
        for module, problem in self.engine.broken.items():
            logger.error("The steps of %s will wait for another worker. %s", module, problem)
        config, is_green = self.config, worker.pool_cls.is_green
        config.controls.events = bool(worker.task_events)
        self._read_queues()  # again, since celeryd_after_setup may have added some
        if self.engine.durable:
            self._hold_tasks_until_ready(worker.consumer)
        patches.add_to_heartbeats(self._count_running, lambda: config.totals().total())
        self._size_pool()
        if not config.in_celery_pool:
            config.spares = [
                StatusTable.allocate(1, self._numbers, priority) for priority in SPARES
            ]
        config.connection.prepare()
        self._supervisor = processes.fork(lambda: _supervise(config, is_green))
        if isinstance(worker.pool, TaskPool):
            worker.pool.on_resize = self._size_pool
            worker.pool.serve(config, self._main_loop.call_soon if worker.hub else self._call_now)
        if stock := self._stock:
            stock.start()
            threading.Thread(target=self._serve, args=(stock,), name="duly", daemon=True).start()
        # The bootsteps close only once the event loop notices, which an outage can delay.
        signals.worker_shutting_down.connect(self._on_shutting_down, weak=False)
        threading.Thread(target=self._watch_supervisor, name="duly", daemon=True).start()

    def register_with_event_loop(self, worker: Any, hub: Any) -> None:
        self._main_loop.register(hub)
        if self._stock:
            self._stock.on_reconnect()

    def close(self, worker: Any) -> None:
        self._shut_down(warm=True)

    def stop(self, worker: Any) -> None:
        self._shut_down(warm=True)
        while self._supervisor:
            self._reap()
            time.sleep(0.02)
            self._main_loop.run_pending()
        if isinstance(self._stock, stock_pools.InProcess):
            self._stock.release_output()

    def terminate(self, worker: Any) -> None:
        self._shut_down(warm=False)
        self.stop(worker)

    def publish_options(self) -> None:
        """Have every executor go by `options`."""
        self.config.app.configure(self.options)
        self.config.controls.write(self.options)
        for table in self.config.tables:
            if table.waiting and (pid := table.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, WAKE)

    def _read_queues(self) -> None:
        self.options["queues"] = list(self._worker.app.amqp.queues.consume_from)
        self.publish_options()

    def _hold_tasks_until_ready(self, consumer: Any) -> None:
        """Celery starts no task before the handlers of `worker_ready` have run."""
        announce = consumer.init_callback

        def on_ready(consumer: object) -> None:
            announce(consumer)
            self._read_queues()

        consumer.init_callback, self.options["queues"] = on_ready, []
        self.publish_options()

    def _count_running(self) -> int:
        return sum(len(list(x.running_steps())) for x in self.config.all_tables() if x.pid)

    def _size_pool(self, change: int = 0) -> None:
        worker, controls = self._worker, self.config.controls
        size = max(
            1, worker.pool.limit if isinstance(worker.pool, TaskPool) else worker.concurrency
        )
        self._has_concurrency |= change < 0
        if scaler := worker.autoscaler:
            # Celery's autoscaler sees only messages. The supervisor adds executors for steps.
            most = max(1, min(scaler.max_concurrency, len(self.config.tables)))
            sizes = min(size, most), most, most
        elif self._has_concurrency or self.engine.durable:
            sizes = size, size, size
        else:  # Celery's tasks expect a process for each core to be ready
            minimum = size if change or self.config.messages else 1
            sizes = minimum, size, max(size, MAX_EXECUTORS, controls.maximum + change)
        controls.minimum, controls.for_backlog, controls.maximum = sizes
        self.config.is_sized = bool(scaler or self._has_concurrency or self.engine.durable)

    def _call_now(self, function: Callable[[], object]) -> None:
        self._main_loop.call_soon(function)
        self._main_loop.run_pending()

    def _serve(self, stock: stock_pools.InProcess | stock_pools.Prefork) -> None:
        try:
            stock.serve()
        except Exception:
            logger.critical("This worker can claim no more steps. Shutting down.", exc_info=True)
            state.should_stop = 1  # type: ignore[assignment]

    def _on_shutting_down(self, how: str, **_: object) -> None:
        self._shut_down(warm=how == "Warm")

    def _shut_down(self, *, warm: bool) -> None:
        self._closing.set()
        self.config.controls.draining = True
        if self._stock:
            self._stock.stop(warm=warm)
        # A step in this process cannot be killed, so it keeps its lease until it has stopped.
        kills = not warm and not isinstance(self._stock, stock_pools.InProcess)
        with suppress(ProcessLookupError):
            if supervisor := self._supervisor:
                os.kill(supervisor, signal.SIGQUIT if kills else signal.SIGTERM)

    def _reap(self) -> None:
        try:
            if (supervisor := self._supervisor) and os.waitpid(supervisor, os.WNOHANG)[0]:
                self._supervisor = None
        except ChildProcessError:
            self._supervisor = None

    def _watch_supervisor(self) -> None:
        worker = self._worker
        while self._supervisor:
            time.sleep(0.5)
            self._reap()
            # In a cold shutdown, Celery waits for its pool before it sends any signal.
            if state.should_terminate is not None and state.should_terminate is not False:
                self._shut_down(warm=False)
            if worker.autoscaler:  # `celery control autoscale` may have moved its range
                self._size_pool()
            dispatcher = worker.consumer.event_dispatcher  # Flower turns events on at run time
            self.config.controls.events = bool(
                dispatcher and "task" in (dispatcher.groups or ["task"])
            )
            # Not in the supervisor: a server that it started would be its child, and die with it.
            with suppress(DulyError):
                self.engine.ledger.connection.prepare()
        if not self._closing.is_set():
            logger.critical(
                "The supervisor has died, so this worker can run no steps. Shutting down."
            )
            self._shut_down(warm=False)
            state.should_stop = 1  # type: ignore[assignment]


def _supervise(config: WorkerConfig, is_green: bool) -> None:
    if is_green and (gevent := sys.modules.get("gevent")):
        gevent.get_hub().destroy(destroy_loop=True)  # unlike threads, greenlets survive a fork
    Supervisor(config).serve()


def _counting_steps_too(autoscaler: type, demand: Callable[[], int]) -> type:
    class CountsSteps:
        @property
        def qty(self) -> int:
            return int(super().qty) + demand()  # type: ignore[misc]

    return type(autoscaler.__name__, (CountsSteps, autoscaler), {})


def _names_a_pool(worker: Any) -> bool:
    if concurrency.get_implementation(worker.pool_cls) is not PreforkPool:
        return True
    return patches.was_given_a_pool(worker.options)


def install(engine: Engine) -> None:
    engine.app.steps["worker"].add(type("Executors", (Executors,), {"engine": engine}))

    def choose_pool(sender: Any, **_: object) -> None:
        forks = getattr(sender, "pool_start_method", "fork") == "fork"
        if sender.app is engine.app and engine.has_ledger and forks and not _names_a_pool(sender):
            sender.pool_cls = TaskPool

    signals.worker_init.connect(choose_pool, weak=False)
    if engine.workspace:  # Celery's warning for root is about pickle, which a workspace never reads
        warnings.filterwarnings("ignore", "You're running the worker with superuser")
