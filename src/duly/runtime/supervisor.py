"""The supervisor: a worker's one process that runs no user code and has no threads.

It forks the executors, renews their leases, kills those that overrun, and reports their deaths. It
is a process of its own so that it outlives `kill -9` of the worker, and cleans up after it.
"""

import logging
import math
import os
import select
import signal
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from duly import limits
from duly.errors import Unavailable
from duly.ledger import Ledger, Link, repairs
from duly.ledger.work import BEAT, ExecutorClient
from duly.runtime import memory, processes
from duly.runtime.attempt import ExecutorContext
from duly.runtime.deaths import DeathReport, KindOfDeath, after_crash, after_kill
from duly.runtime.executor import Executor
from duly.runtime.lease_watch import LeaseWatch
from duly.runtime.loop import LoopExecutor
from duly.runtime.output import Output
from duly.runtime.program import Program
from duly.runtime.status_table import RUNNING, SILENT, STOPPED, STOPPING, RunningStep, StatusTable

logger = logging.getLogger("duly")

_TICK = 0.1
_SPARE_SECONDS = 60  # how long an executor beyond the least number may stay idle


@dataclass
class ExecutorPool:
    """The executors that a worker may have. There is a status table for each, made before any fork."""

    worker: str
    least: int
    for_backlog: int  # as many as are worth having for a backlog of short steps
    tables: list[StatusTable]
    loop_table: StatusTable | None


@dataclass(eq=False)
class _Child:
    id: str
    pid: int
    table: StatusTable
    tripwire: subprocess.Popen[bytes] | None
    busy_at: float = field(default_factory=time.monotonic)
    told_to_go: bool = False
    cancelled_at: float | None = None

    @property
    def is_loop(self) -> bool:
        return self.table.rows > 1


class Supervisor:
    def __init__(self, link: Link, program: Program, pool: ExecutorPool, worker_pid: int) -> None:
        self._link, self._program, self._pool, self._worker_pid = link, program, pool, worker_pid
        # It must never wait long for the server: time limits hold during an outage too.
        self._ledger = Ledger(link.twin(patience=0, timeout=1.5))
        self._has_published = False
        self._children: dict[int, _Child] = {}
        self._deaths: deque[DeathReport] = deque()
        self._cancelling: Collection[str] = ()
        self._next_sweep = self._next_spawn = self._swept_at = 0.0
        self._lease_watch = LeaseWatch()
        self._stop: signal.Signals | None = None
        self._wake, self._waker = os.pipe()
        self._lifeline, self._lifeline_end = os.pipe()

    def serve(self) -> None:
        """Serve until told to stop: SIGTERM lets running steps finish, and SIGQUIT does not."""
        os.setsid()
        processes.set_title(f"duly supervisor of {self._pool.worker}")
        processes.adopt_orphans()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._on_stop)
        try:
            self._watch()
        finally:
            killed = os.getppid() != self._worker_pid
            for child in list(self._children.values()):
                self._kill(child)
                cause = "its worker was killed" if killed else "its worker was shut down"
                self._deaths.append(DeathReport(child.id, [], cause, charged=killed))
            self._kill_orphans()
            with suppress(Unavailable):  # then the leases run out instead
                self._report()

    def _watch(self) -> None:
        while self._stop != signal.SIGQUIT and os.getppid() == self._worker_pid:
            began = time.monotonic()
            self._collect()
            if self._stop and not self._children:
                return
            try:
                # Only once, so that a worker on old code never undoes a new one's limits.
                if not self._has_published:
                    self._ledger.leases.publish_limits(self._program.limits())
                    self._has_published = True
                self._report()
                if time.monotonic() >= self._next_sweep:
                    self._sweep()
            except Unavailable:
                self._lease_watch.refused(time.monotonic() - began)
            except RuntimeError:  # a damaged record must not cost every worker its steps
                logger.exception("The ledger refused this worker's report.")
            self._scale()
            for child in list(self._children.values()):
                self._enforce(child)
            pause = min(_TICK, max(0, self._next_sweep - time.monotonic()))
            if select.select([self._wake], [], [], pause)[0] and 0 in os.read(self._wake, 4096):
                self._next_sweep = min(self._next_sweep, time.monotonic() + 0.005)
            self._lease_watch.passed(time.monotonic() - began)

    def _sweep(self) -> None:
        asked_at = time.monotonic()
        self._next_sweep = asked_at + BEAT
        children = list(self._children.values())
        sweep = self._ledger.leases.sweep([child.id for child in children])
        self._lease_watch, self._swept_at = LeaseWatch(), asked_at
        self._cancelling = set(sweep.cancelling)
        if sweep.next is not None:
            self._next_sweep = min(self._next_sweep, time.monotonic() + sweep.next)
        for child in children:
            # One that is merely new has not registered yet, and has nothing on its status table.
            steps = child.table.running_steps() if child.id in sweep.gone else ()
            if running := [s for s in steps if s.age > 2]:
                logger.warning("This worker was given up for dead. Stopping %s.", running[0].step)
                self._kill(child)
        for executor, about in sweep.silent.items():
            if about["host"] == processes.host_identity() and processes.group_is_dead(about["pid"]):
                self._deaths.append(
                    DeathReport(executor, [], "its worker was killed", charged=True)
                )
        if sweep.repair:
            repairs.mend(self._ledger.link)

    def _ask_to_stop(self, child: _Child) -> None:
        """Give a sync step its chance to tidy up. An event loop cancels its steps by itself."""

        def is_due() -> bool:
            now = time.monotonic()
            return any(
                s.deadline <= now or self._is_cancelled(s) for s in child.table.running_steps()
            )

        if child.table.phase(0) == RUNNING and is_due():
            # Stopped, it cannot finish this step and start an innocent one before it is marked.
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(0.002)
            if is_due():
                child.table.set_phase(0, STOPPING)
            os.kill(child.pid, signal.SIGCONT)
        if child.table.phase(0) == STOPPING:
            os.kill(child.pid, signal.SIGUSR2)

    def _enforce(self, child: _Child) -> None:
        if not child.is_loop:
            self._ask_to_stop(child)
        if self._must_die(child):
            if child.is_loop:
                child.table.blocker = SILENT
                os.kill(child.pid, signal.SIGUSR2)  # asks which step blocks it
                time.sleep(0.1)
            # Stopped, it cannot finish this step and start an innocent one before the kill.
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(0.002)
            if not self._must_die(child):
                os.kill(child.pid, signal.SIGCONT)
                return
            self._kill(child)
            death = after_kill(child.id, child.table, self._program, self._is_cancelled)
            self._deaths.append(death)
        elif child.table.earliest_deadline() is not None and (cause := memory.excess(child.pid)):
            self._kill(child)
            self._deaths.append(after_crash(child.id, child.table, self._program, cause, "memory"))
        elif (
            self._lease_watch.is_too_long
            and not self._ledger.link.is_local  # without a network, nobody else has the ledger
            and any(active.guarded for active in child.table.running_steps())
        ):
            self._kill(child)
            self._deaths.append(DeathReport(child.id, [], "its worker was cut off from the ledger"))

    def _must_die(self, child: _Child) -> bool:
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

    def _is_cancelled(self, active: RunningStep) -> bool:
        # A step that began after the news may belong to a retry of the run.
        older = active.age > time.monotonic() - self._swept_at
        return older and active.claim.run in self._cancelling and not active.claim.cleanup

    def _kill(self, child: _Child) -> None:
        processes.kill_trees([child.pid])
        processes.signal_group(child.pid, signal.SIGKILL)
        del self._children[child.pid]
        child.table.pid = 0
        if child.tripwire:
            child.tripwire.wait()

    def _collect(self) -> None:
        for pid, code in processes.reap().items():
            if child := self._children.get(pid):
                cause = f"its process {processes.describe_exit(code)}"
                how: KindOfDeath = "sigkill" if code == -signal.SIGKILL else "crash"
                cause += ", as when memory runs out" * (how == "sigkill")
                death = after_crash(child.id, child.table, self._program, cause, how)
                if not child.is_loop and child.table.phase(0) in (STOPPING, STOPPED):
                    death = after_kill(child.id, child.table, self._program, self._is_cancelled)
                if code == 0 and not death.outcomes:
                    death.cause = None
                else:
                    logger.warning("Executor %s %s.", child.id, processes.describe_exit(code))
                if death.cause and not death.outcomes:
                    self._next_spawn = time.monotonic() + 1  # it may be failing as it starts
                self._deaths.append(death)
                self._kill(child)
                self._kill_orphans()

    def _kill_orphans(self) -> None:
        """Kill what dead executors have left behind, which Linux has made this process's children."""
        ours = {*self._children, *(c.tripwire.pid for c in self._children.values() if c.tripwire)}
        processes.kill_trees({child.pid for child in processes.children()} - ours)

    def _report(self) -> None:
        while self._deaths:
            death = self._deaths.popleft()
            try:
                self._ledger.leases.report_death(
                    death.executor, death.outcomes, death.cause, charged=death.charged
                )
            except Unavailable:
                self._deaths.appendleft(death)
                raise
            self._next_sweep = 0  # a retry may be due before the next beat

    def _scale(self) -> None:
        """Keep the least number of executors, and more, up to the most, while all are busy."""
        now, pool = time.monotonic(), self._pool
        staying = [child for child in self._children.values() if not child.told_to_go]
        plain = [child for child in staying if not child.is_loop]
        spare = [child for child in plain[pool.least :] if now - child.busy_at > _SPARE_SECONDS]
        for child in staying if self._stop else spare:
            child.told_to_go = True
            os.kill(child.pid, signal.SIGTERM)
        if self._stop or now < self._next_spawn:
            return
        used = [child.table for child in self._children.values()]
        free = [table for table in pool.tables if table not in used]
        wanted = max(0, pool.least - len(plain))
        if free and all(any(s.age > _TICK for s in child.table.running_steps()) for child in plain):
            wanted = max(wanted, len(plain))
        # Until then quick steps are better off in one executor, where their commits share an fsync.
        if all(now - child.table.behind_since > _TICK for child in plain) and plain:
            wanted = max(wanted, pool.for_backlog - len(plain))
        for table in [*free[:wanted], pool.loop_table]:
            if table and table not in used:
                self._spawn(table)

    def _spawn(self, table: StatusTable) -> None:
        name = f"{self._pool.worker}#{uuid.uuid4().hex[:8]}"
        table.open()
        supervisor = os.getpid()
        pid = processes.fork(lambda: self._execute(name, table, supervisor))
        tripwire = None
        with suppress(OSError):  # it has died already, which _collect will see
            os.setpgid(pid, pid)
            tripwire = processes.start_tripwire(pid, self._lifeline)
        self._children[pid] = _Child(name, pid, table, tripwire)

    def _execute(self, name: str, table: StatusTable, supervisor: int) -> None:
        """Be an executor. This runs in the new process."""
        processes.end_with_parent(signal.SIGKILL)  # which may die before it has set the tripwire
        if os.getppid() != supervisor:
            return
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in (self._wake, self._lifeline, self._lifeline_end):
            os.close(descriptor)
        processes.adopt_orphans()
        memory.volunteer()
        table.pid, program, shared = os.getpid(), self._program, table.rows > 1
        program.on_process_start(name)
        ledger = Ledger(self._link.twin(patience=math.inf))  # it must keep its results
        client = ExecutorClient(ledger.link, ledger.values, name, program.lanes(shared=shared))
        client.on_timer = self._nudge
        about = {"worker": self._pool.worker, "worker_pid": self._worker_pid, "pid": os.getpid()}
        about["home"] = program.home
        client.register(about | {"host": processes.host_identity(), "queues": program.queues})
        output, kind = Output(program.packages()), LoopExecutor if shared else Executor
        try:
            kind(ExecutorContext(program, ledger, client), table, output).serve()
        finally:
            output.close()
            program.on_process_end()

    def _nudge(self, seconds: float) -> None:
        """From an executor: have the supervisor sweep now if a timer is due before its next beat."""
        if seconds < BEAT:
            with suppress(OSError):
                os.write(self._waker, b"\0")

    def _on_stop(self, number: int, _: object) -> None:
        if self._stop != signal.SIGQUIT:
            self._stop = signal.Signals(number)
