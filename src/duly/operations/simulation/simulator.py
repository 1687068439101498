"""Plays the scheduler and the workers, moving the ledger's clock from one event to the next."""

import heapq
import math
from itertools import count
from types import SimpleNamespace

from duly.celery.engine import Engine
from duly.celery.program import CeleryProgram
from duly.delivery import alerts
from duly.jobs.catalogue import Catalogue
from duly.jobs.clock import Clock
from duly.ledger.work import Commit, ExecutorClient
from duly.operations.simulation.parts import Parts
from duly.operations.simulation.stand_in import StandIn
from duly.runtime.attempt import ExecutorContext

_EXECUTOR, _AT_ONCE = "simulation#0", 1000
_REDBEAT = SimpleNamespace(key_prefix="redbeat:", schedule_key="redbeat::schedule")


class Simulator:
    """There is a worker for every step that is ready, and `peak` says how many that took."""

    stand_in: StandIn

    def __init__(self, engine: Engine, start: float, failure_rate: float) -> None:
        self._engine, self._ledger, self._failure_rate = engine, engine.ledger, failure_rate
        self._clock = Clock(engine, _REDBEAT)
        self._now = start
        self._slot_at = self._timer_at = math.inf
        self._running: list[tuple[float, int, Commit]] = []  # by when each will have ended
        self._order = count()
        self.peak = 0
        self._ledger.link.clock = lambda: self._now

    def play(
        self, catalogue: Catalogue, parts: Parts, end: float, outage: tuple[float, float] | None
    ) -> None:
        self._clock.publish(catalogue)
        self._program = CeleryProgram(self._engine, "simulation", [])
        self._lanes: set[str] = set()
        self._register()
        context = ExecutorContext(self._program, self._ledger, self._client)
        self.stand_in = StandIn(self._engine, context, catalogue, parts, self._failure_rate)
        self._slot_at = self._now
        if outage:
            self._until(outage[0])
            self._ledger.leases.report_death(
                _EXECUTOR, [], "the outage stopped its worker", charged=False
            )
            self._running.clear()
            self._register()
            self._now = self._timer_at = outage[1]
        self._until(end)

    def _until(self, end: float) -> None:
        while True:
            ends_at = self._running[0][0] if self._running else math.inf
            self._now = min(end, max(self._now, min(self._slot_at, self._timer_at, ends_at)))
            if self._now == end:
                return
            if self._slot_at <= self._now:
                self._fire()
            if self._timer_at <= self._now:
                due = self._ledger.leases.sweep([_EXECUTOR]).next
                self._timer_at = math.inf if due is None else self._later(due)
            self._work()
            if alerts.dispatch(self._engine):
                self._work()

    def _fire(self) -> None:
        while (seen := self._clock.timetable.look(_AT_ONCE))[2]:
            self._clock.fire(seen[2], self._now)
        self._slot_at = seen[3] or math.inf

    def _work(self) -> None:
        """Commit the steps that end now, and start all that are ready."""
        ended: list[Commit] = []
        while self._running and self._running[0][0] <= self._now and len(ended) < 100:
            ended.append(heapq.heappop(self._running)[2])
        while True:
            for claim in self._client.exchange(ended, room=_AT_ONCE, quick="all"):
                seconds, commit = self.stand_in.perform(claim)
                heapq.heappush(self._running, (self._later(seconds), next(self._order), commit))
            ended, lanes = [], set(self._ledger.history.lanes())
            if not lanes:
                break
            if not lanes <= self._lanes:
                self._lanes |= lanes
                self._register()
        self.peak = max(self.peak, len(self._running))
        timers = self._ledger.history.timers(1)
        self._timer_at = timers[0][1] if timers else math.inf

    def _register(self) -> None:
        ledger = self._ledger
        self._client = ExecutorClient(ledger.link, ledger.values, _EXECUTOR, sorted(self._lanes))
        self._client.register(
            {"worker": "simulation", "worker_pid": 0, "pid": 0, "host": "", "queues": []}
        )

    def _later(self, seconds: float) -> float:
        return round(self._now + seconds, 3)  # the ledger counts milliseconds
