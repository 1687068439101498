"""The supervisor: a worker's one process that runs no user code and has no threads.

It renews the executors' leases, kills those that pass a limit, and reports their deaths. It is a
process of its own so that it outlives `kill -9` of the worker, and can clean up after it.
"""

import gc
import logging
import os
import select
import signal
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from duly import limits
from duly.errors import Unavailable
from duly.ledger import Ledger, repairs
from duly.ledger.work import HEARTBEAT
from duly.worker import memory, processes
from duly.worker.async_executor import AsyncExecutor
from duly.worker.config import WorkerConfig
from duly.worker.crashes import CrashKind, DeathReport, after_crash, after_kill
from duly.worker.executor import Executor
from duly.worker.lease_watch import LeaseWatch
from duly.worker.output import Output
from duly.worker.pool import CeleryProcesses, ExecutorPool, ExecutorProcess
from duly.worker.registration import Registration, Serves
from duly.worker.status_table import NO_ANSWER, RUNNING, STOPPED, STOPPING, RunningStep, StatusTable

logger = logging.getLogger("duly")

_TICK = 0.1  # seconds between checks of the executors


class Supervisor:
    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._app, self._worker_pid = config, config.app, config.pid
        kind = CeleryProcesses if config.in_celery_pool else ExecutorPool
        self._pool = kind(config, self._run_executor)
        # It must never wait long for the server: time limits hold during an outage too.
        self._ledger = Ledger(config.connection.clone(retry_for=0, timeout=1.5))
        self._has_published_limits = False
        self._deaths: deque[DeathReport] = deque()  # not yet reported to the ledger
        self._cancelling: Collection[str] = ()  # ids of runs
        self._others: dict[str, dict[str, Any]] = {}  # other workers' executors
        self._next_sweep = self._swept_at = 0.0
        self._lease_watch = LeaseWatch()
        self._stop: signal.Signals | None = None
        self._wakeup_read, self._wakeup_write = config.wakeup

    def serve(self) -> None:
        """Serve until told to stop: SIGTERM lets running steps finish, and SIGQUIT does not."""
        os.setsid()
        processes.set_title(f"duly supervisor of {self._config.name}")
        processes.adopt_orphans()
        signal.set_wakeup_fd(self._wakeup_write, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._on_stop)
        try:
            self._watch()
        finally:
            killed = os.getppid() != self._worker_pid
            self._config.controls.draining = True
            # Idle ones go first. A neighbour reports each death as soon as it sees it, so an idle one
            # that was still alive could claim another's step, which would then count two crashes.
            children = self._pool.children
            for child in sorted(children, key=lambda x: x.table.earliest_deadline() is not None):
                self._pool.kill(child)
                cause = "its worker was killed" if killed else "its worker was shut down"
                self._deaths.append(DeathReport(child.id, [], cause, charged=killed))
            self._pool.kill_orphans()
            with suppress(Unavailable):  # then the leases expire instead
                self._report_deaths()

    def _watch(self) -> None:
        while self._stop != signal.SIGQUIT and os.getppid() == self._worker_pid:
            began = time.monotonic()
            for child, code in self._pool.exited():
                self._on_exit(child, code)
            if self._stop and not self._pool.children:
                return
            try:
                # Only once, so that a worker on old code never undoes a new one's limits.
                if not self._has_published_limits:
                    self._ledger.leases.publish_limits(self._app.limits())
                    self._has_published_limits = True
                self._watch_neighbours()
                self._report_deaths()
                if time.monotonic() >= self._next_sweep:
                    self._sweep()
            except Unavailable:
                self._lease_watch.refused(time.monotonic() - began)
            except RuntimeError:  # a damaged record must not cost every worker its steps
                logger.exception("The ledger refused this worker's report.")
            if not self._stop:
                self._pool.scale()
            for child in self._pool.children:
                if self._stop:
                    self._pool.drain(child)
                with suppress(ProcessLookupError):  # Celery has just collected a child of its own
                    self._enforce_limits(child)
            self._sleep()
            self._lease_watch.passed(time.monotonic() - began)

    def _sleep(self) -> None:
        """A signal ends the sleep early. So does a zero byte, from `request_sweep`."""
        seconds = min(_TICK, max(0, self._next_sweep - time.monotonic()))
        pipe = self._wakeup_read
        if select.select([pipe], [], [], seconds)[0] and 0 in os.read(pipe, 4096):
            self._next_sweep = min(self._next_sweep, time.monotonic() + 0.005)

    def _sweep(self) -> None:
        """Renew this worker's leases. The same call fires due timers and expires others' leases."""
        asked_at = time.monotonic()
        self._next_sweep = asked_at + HEARTBEAT
        children = self._pool.children
        sweep = self._ledger.leases.sweep([child.id for child in children], self._pool.busy_with())
        self._lease_watch, self._swept_at = LeaseWatch(), asked_at
        self._cancelling = set(sweep.cancelling)
        if sweep.next is not None:
            self._next_sweep = min(self._next_sweep, time.monotonic() + sweep.next)
        for child in children:
            # The ledger also counts a new executor as gone, until it registers. That has no steps.
            steps = child.table.running_steps() if child.id in sweep.gone else ()
            if child.pid != self._worker_pid and (running := [s for s in steps if s.age > 2]):
                logger.warning("This worker was given up for dead. Stopping %s.", running[0].step)
                self._pool.kill(child)
        self._others = sweep.others
        for executor, about in sweep.silent.items():
            self._check_neighbour(executor, about)
        if sweep.urgent and not self._stop:
            self._pool.spawn_spare(sweep.urgent)
        if sweep.repair:
            repairs.repair(self._ledger.connection)

    def _watch_neighbours(self) -> None:
        for executor, about in list(self._others.items()):
            if about["host"] != processes.host_identity():
                del self._others[executor]
            elif not processes.is_alive(about["worker_pid"]):
                self._check_neighbour(executor, about)

    def _check_neighbour(self, executor: str, about: dict[str, Any]) -> None:
        """Another worker's executor on this host can be seen to be dead before its lease expires."""
        if about["host"] == processes.host_identity() and processes.group_is_dead(about["pid"]):
            self._others.pop(executor, None)
            self._deaths.append(DeathReport(executor, [], "its worker was killed", charged=True))

    def _enforce_limits(self, child: ExecutorProcess) -> None:
        table = child.table
        if child.pid == self._worker_pid:  # it must not be killed, and stops its steps by itself
            table.cut_off = self._is_cut_off()
            return
        if not table.is_async:  # an event loop cancels its steps by itself
            self._ask_to_stop(child)
        if self._must_be_killed(child):
            if table.is_async:
                table.blocker = NO_ANSWER
                os.kill(child.pid, signal.SIGUSR2)  # asks which step blocks the loop
                time.sleep(0.1)
            _suspend(child)
            if not self._must_be_killed(child):
                os.kill(child.pid, signal.SIGCONT)
                return
            self._pool.kill(child)
            self._deaths.append(after_kill(child.id, table, self._app, self._is_cancelled))
        elif table.earliest_deadline() is not None and (cause := memory.over_limit(child.pid)):
            self._pool.kill(child)
            self._deaths.append(after_crash(child.id, table, self._app, cause, "memory"))
        elif self._is_cut_off() and any(step.exclusive for step in table.running_steps()):
            self._pool.kill(child)
            self._deaths.append(DeathReport(child.id, [], "its worker was cut off from the ledger"))

    def _is_cut_off(self) -> bool:
        # If the server is on this host, no other worker can reach it either.
        return self._lease_watch.is_too_long and not self._ledger.connection.is_local

    def _ask_to_stop(self, child: ExecutorProcess) -> None:
        """Raise in an overdue or cancelled sync step, so that it can clean up before it is killed."""

        def is_due() -> bool:
            now = time.monotonic()
            return any(
                s.deadline <= now or self._is_cancelled(s) for s in child.table.running_steps()
            )

        if child.table.phase(0) == RUNNING and is_due():
            _suspend(child)
            if is_due():
                child.table.set_phase(0, STOPPING)
            os.kill(child.pid, signal.SIGCONT)
        if child.table.phase(0) == STOPPING:
            os.kill(child.pid, signal.SIGUSR2)

    def _must_be_killed(self, child: ExecutorProcess) -> bool:
        """Whether a step that was asked to stop has done so, or has used up its grace period."""
        now, grace = time.monotonic(), limits.GRACE_SECONDS.value
        deadline = child.table.earliest_deadline()
        if deadline is not None:
            child.busy_at = now
        steps = child.table.running_steps() if self._cancelling else ()
        cancelled = any(map(self._is_cancelled, steps))
        child.cancelled_at = (child.cancelled_at or now) if cancelled else None
        if deadline is not None and child.table.has_stopped_step():
            return True
        return any(at is not None and at + grace <= now for at in (deadline, child.cancelled_at))

    def _is_cancelled(self, step: RunningStep) -> bool:
        # A step that began after the last sweep may belong to a retry of the cancelled run.
        older = step.age > time.monotonic() - self._swept_at
        return older and step.claim.is_stopped_by(self._cancelling)

    def _on_exit(self, child: ExecutorProcess, code: int | None) -> None:
        ending = "died" if code is None else processes.describe_exit(code)
        cause = f"its process {ending}"
        child.table.exit_code, child.table.exited = code or 0, child.pid
        how: CrashKind = "sigkill" if code == -signal.SIGKILL else "crash"
        cause += ", as when memory runs out" * (how == "sigkill")
        if not child.table.is_async and child.table.phase(0) in (STOPPING, STOPPED):
            death = after_kill(child.id, child.table, self._app, self._is_cancelled)
        else:
            death = after_crash(child.id, child.table, self._app, cause, how)
        if code == 0 and not death.outcomes:
            death.cause = None
        else:
            steps = [f"{x.step}[{x.claim.run}]" for x in child.table.running_steps()]
            during = f" It was running {', '.join(steps[:10])}." if steps else ""
            logger.warning("Executor %s %s.%s", child.id, ending, during)
        if death.cause and not death.outcomes and not child.table.message_since:
            self._pool.delay_spawning(1)  # it may be failing as it starts
        self._deaths.append(death)
        self._pool.kill(child)
        self._pool.kill_orphans()

    def _report_deaths(self) -> None:
        while self._deaths:
            death = self._deaths.popleft()
            try:
                self._ledger.leases.report_death(
                    death.executor, death.outcomes, death.cause, charged=death.charged
                )
            except Unavailable:
                self._deaths.appendleft(death)
                raise
            self._next_sweep = 0  # a retry may be due before the next sweep

    def _on_stop(self, number: int, _: object) -> None:
        self._config.controls.draining = True
        if self._stop != signal.SIGQUIT:
            self._stop = signal.Signals(number)

    def _run_executor(self, name: str, table: StatusTable) -> None:
        """The main function of each executor process."""
        os.close(self._wakeup_read)
        # By default, collection takes a fifth of the CPU time of a model call, or of a large canvas.
        gc.set_threshold(50_000)
        app = self._app
        tables = self._config.tables
        is_extra = table.is_async or table.priority
        app.on_process_start(len(tables) if is_extra else tables.index(table))
        serves: Serves = "async" if table.is_async else "sync"
        if table.priority or not self._config.async_table:
            serves = "all"
        registration = Registration(self._config, name, serves, table.priority)
        output, kind = Output(app.packages()), AsyncExecutor if table.is_async else Executor
        try:
            kind(registration, table, output).serve()
        finally:
            output.close()
            app.on_process_end()


def _suspend(child: ExecutorProcess) -> None:
    """Otherwise it could finish its step, and start another, between a check and a signal."""
    os.kill(child.pid, signal.SIGSTOP)
    time.sleep(0.002)
