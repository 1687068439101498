"""Acts as the scheduler and the workers, moving the ledger's clock from one event to the next."""

import heapq
import math
from itertools import count
from types import SimpleNamespace

from duly.celery.engine import Engine
from duly.celery.worker_app import CeleryWorkerApp
from duly.delivery import alerts
from duly.jobs.publisher import Publisher
from duly.ledger.work import Commit, ExecutorClient
from duly.schedule.entries import Entries
from duly.simulate.executor import SimulatedExecutor
from duly.simulate.profiles import Profiles
from duly.worker.attempt import ExecutorContext

_EXECUTOR, _BATCH = "simulation#0", 1000
_REDBEAT = SimpleNamespace(key_prefix="redbeat:", schedule_key="redbeat::schedule")


class Simulator:
    """No step waits for a worker. `peak` is the most steps that ran at once."""

    executor: SimulatedExecutor

    def __init__(self, engine: Engine, start: float, failure_rate: float) -> None:
        self._engine, self._ledger, self._failure_rate = engine, engine.ledger, failure_rate
        self._entries = Entries(engine.ledger, _REDBEAT)
        self._now = start
        self._next_slot = self._next_timer = math.inf
        self._running: list[tuple[float, int, Commit]] = []  # a heap, by when each will end
        self._order = count()
        self._ready_queues: set[str] = set()
        self.peak = 0
        self._ledger.connection.clock = lambda: self._now

    def run(self, profiles: Profiles, end: float, outage: tuple[float, float] | None) -> None:
        Publisher(self._engine, self._entries).publish(profiles.registry)
        self._register()
        app = CeleryWorkerApp(self._engine, "simulation", [])
        context = ExecutorContext(app, self._ledger, self._client)
        self.executor = SimulatedExecutor(context, profiles, self._failure_rate)
        self._next_slot = self._now
        if outage:
            self._run_until(outage[0])
            self._ledger.leases.report_death(
                _EXECUTOR, [], "the outage stopped its worker", charged=False
            )
            self._running.clear()
            self._register()
            self._now = self._next_timer = outage[1]
        self._run_until(end)

    def _run_until(self, end: float) -> None:
        while True:
            ends_at = self._running[0][0] if self._running else math.inf
            self._now = min(end, max(self._now, min(self._next_slot, self._next_timer, ends_at)))
            if self._now == end:
                return
            if self._next_slot <= self._now:
                self._fire()
            if self._next_timer <= self._now:
                due = self._ledger.leases.sweep([_EXECUTOR]).next
                self._next_timer = math.inf if due is None else self._later(due)
            self._work()
            if alerts.dispatch(self._engine):
                self._work()

    def _fire(self) -> None:
        while True:
            _, _, due, next_slot = self._entries.timetable.look(_BATCH)
            if not due:
                break
            self._entries.fire(due, self._now)
        self._next_slot = next_slot or math.inf

    def _work(self) -> None:
        """Commit the steps that end now, and start all that are ready."""
        ended: list[Commit] = []
        while self._running and self._running[0][0] <= self._now and len(ended) < 100:
            ended.append(heapq.heappop(self._running)[2])
        while True:
            for claim in self._client.exchange(ended, capacity=_BATCH, batchable="all"):
                seconds, commit = self.executor.perform(claim)
                heapq.heappush(self._running, (self._later(seconds), next(self._order), commit))
            ended, ready_queues = [], set(self._ledger.history.ready_queues())
            if not ready_queues:
                break
            if not ready_queues <= self._ready_queues:
                self._ready_queues |= ready_queues
                self._register()
        self.peak = max(self.peak, len(self._running))
        timers = self._ledger.history.timers(1)
        self._next_timer = timers[0][1] if timers else math.inf

    def _register(self) -> None:
        ledger = self._ledger
        self._client = ExecutorClient(
            ledger.connection, ledger.values, _EXECUTOR, sorted(self._ready_queues)
        )
        self._client.register(
            {"worker": "simulation", "worker_pid": 0, "pid": 0, "host": "", "queues": []}
        )

    def _later(self, seconds: float) -> float:
        return round(self._now + seconds, 3)  # the ledger counts milliseconds
