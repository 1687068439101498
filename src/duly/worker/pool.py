"""A worker's executor processes: how many there are, and how they start and end."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from duly.ledger.records import ALERT_PRIORITY, STARVED_PRIORITY, URGENT_PRIORITY
from duly.worker import memory, processes
from duly.worker.config import WorkerConfig
from duly.worker.status_table import StatusTable

_BUSY_SECONDS = 0.1  # how long all executors must have been busy before the pool grows
_SLOW_SECONDS = 1  # likewise, before a full pool gets a spare executor for another flow or job
_IDLE_SECONDS = 60  # how long an executor beyond the minimum may stay idle
# What each spare executor may run. Each kind has its own, which slow steps of the next cannot take.
SPARES = (ALERT_PRIORITY, *[URGENT_PRIORITY] * 4, *[STARVED_PRIORITY] * 4)


@dataclass(eq=False)
class ExecutorProcess:
    id: str
    pid: int
    table: StatusTable
    group_killer: subprocess.Popen[bytes] | None = None
    restarts: int = 0  # how many the pool had had when it was started
    busy_at: float = field(default_factory=time.monotonic)
    draining: bool = False
    cancelled_at: float | None = None  # when one of its steps was first seen to be cancelled


class ExecutorPool:
    """Lives in the supervisor. Each new process calls `main` with its id and its status table."""

    def __init__(self, config: WorkerConfig, main: Callable[[str, StatusTable], None]) -> None:
        self._config, self._main = config, main
        self._children: dict[int, ExecutorProcess] = {}
        self._next_spawn = 0.0
        self._waited = 0  # at how many checks in a row most executors were waiting inside a step
        # Only the supervisor keeps the write end, so the pipe closes if the supervisor dies.
        self._alive_read, self._alive_write = os.pipe()

    @property
    def children(self) -> list[ExecutorProcess]:
        return list(self._children.values())

    def exited(self) -> list[tuple[ExecutorProcess, int | None]]:
        """Return the executors that have exited, with their exit codes if those are known."""
        codes = processes.reap()
        return [(child, codes[child.pid]) for child in self.children if child.pid in codes]

    def scale(self) -> None:
        """Keep the minimum number of executors, and add more while all of them are busy."""
        now, config = time.monotonic(), self._config
        controls = config.controls
        self._drain_surplus(now)
        if now < self._next_spawn:
            return
        sync = self._serving()
        wanted = controls.minimum - len(sync)
        if all(_is_slow(child.table, now) for child in sync):
            wanted = max(wanted, len(sync))
        # Without a lasting backlog, quick steps do better in one executor: they share an fsync.
        if sync and all(now - child.table.backlog_since > _BUSY_SECONDS for child in sync):
            wanted = max(wanted, controls.for_backlog - len(sync))
        # Steps that wait, as for a query, leave the cores idle however short they are.
        if len(sync) < controls.maximum and any(x.table.backlog_since < now for x in sync):
            waiting = sum(_waits_in_a_step(child) for child in sync)
            self._waited = self._waited + 1 if 2 * waiting >= len(sync) else 0
            if self._waited > 1:
                wanted = max(wanted, 3 * len(sync))
        else:
            self._waited = 0
        # One that is draining may still be running a step, so it counts.
        room = controls.maximum - sum(_counts(child.table) for child in self.children)
        used = {id(child.table) for child in self.children}
        free = (table for table in config.tables if id(table) not in used)
        for table in [*islice(free, max(0, min(wanted, room))), config.async_table]:
            if table and id(table) not in used:
                self._spawn(table)

    def _serving(self) -> list[ExecutorProcess]:
        return [x for x in self.children if not x.draining and _counts(x.table)]

    def _drain_surplus(self, now: float) -> None:
        controls = self._config.controls
        for child in self.children:
            if child.restarts != controls.restarts:
                self.drain(child)
            if child.table.message_since:
                child.busy_at = now
        busy_first = sorted(self._serving(), key=lambda child: -child.busy_at)
        for place, child in enumerate(busy_first):
            is_idle = place >= controls.minimum and now - child.busy_at > _IDLE_SECONDS
            if is_idle or place >= controls.maximum:
                self.drain(child)

    def busy_with(self) -> set[str]:
        """Return the flows and jobs that are running, if slow steps have filled a default pool."""
        steps = (step for child in self._serving() for step in child.table.running_steps())
        is_full = sum(step.age > _SLOW_SECONDS for step in steps) >= self._config.controls.maximum
        if self._config.is_sized or not self._config.spares or not is_full:
            return set()
        return {x.claim.name for child in self.children for x in child.table.running_steps()}

    def spawn_spare(self, priority: int) -> None:
        """Start an executor beyond the pool's size. It exits when no step so urgent is left."""
        used = [child.table for child in self.children]
        free = [x for x in self._config.spares if x not in used and (x.priority or 0) >= priority]
        is_starting = any(x.priority == priority and x.earliest_deadline() is None for x in used)
        if free and not is_starting and time.monotonic() >= self._next_spawn:
            self._spawn(free[0])

    def delay_spawning(self, seconds: float) -> None:
        self._next_spawn = time.monotonic() + seconds

    def drain(self, child: ExecutorProcess) -> None:
        """Have an executor exit once its running steps have finished."""
        if not child.draining:
            child.draining = True
            os.kill(child.pid, signal.SIGTERM)

    def kill(self, child: ExecutorProcess) -> None:
        """Kill an executor and everything that it has started."""
        processes.kill_trees([child.pid])
        processes.signal_group(child.pid, signal.SIGKILL)
        del self._children[child.pid]
        child.table.pid = 0
        if child.group_killer:
            child.group_killer.wait()

    def kill_orphans(self) -> None:
        """Kill what dead executors have left behind, which Linux has made this process's children."""
        ours = {*self._children, *(x.group_killer.pid for x in self.children if x.group_killer)}
        processes.kill_trees({child.pid for child in processes.children()} - ours)

    def _spawn(self, table: StatusTable) -> None:
        name = self._config.new_executor_id()
        table.reset()
        supervisor, restarts = os.getpid(), self._config.controls.restarts
        pid = processes.fork(lambda: self._in_child(name, table, supervisor))
        group_killer = None
        with suppress(OSError):  # it has died already, which `exited` will show
            os.setpgid(pid, pid)
            group_killer = processes.start_group_killer(pid, self._alive_read)
        self._children[pid] = ExecutorProcess(name, pid, table, group_killer, restarts)

    def _in_child(self, name: str, table: StatusTable, supervisor: int) -> None:
        # The supervisor may die before it has started this process's group killer.
        processes.end_with_parent(signal.SIGKILL)
        if os.getppid() != supervisor:
            return
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.close(self._alive_read)
        os.close(self._alive_write)
        processes.adopt_orphans()
        memory.raise_oom_score()
        table.pid = os.getpid()
        self._main(name, table)


def _counts(table: StatusTable) -> bool:
    """Whether its executor counts towards the pool's size."""
    return not table.is_async and not table.priority


def _waits_in_a_step(child: ExecutorProcess) -> bool:
    """The same step must be running before and after, or it may have been waiting for the ledger.

    In a function flow's turn the main thread sleeps only because another thread is at work.
    """
    deadline = None if child.table.in_function else child.table.earliest_deadline()
    is_asleep = deadline is not None and processes.is_asleep(child.pid)
    return is_asleep and child.table.earliest_deadline() == deadline


def _is_slow(table: StatusTable, now: float) -> bool:
    in_message = 0 < table.message_since < now - _BUSY_SECONDS
    return in_message or any(step.age > _BUSY_SECONDS for step in table.running_steps())


class CeleryProcesses(ExecutorPool):
    """The executors in one of Celery's pools. Celery starts and replaces their processes."""

    @property
    def children(self) -> list[ExecutorProcess]:
        # Each time, since one may have started, and claimed a step, just before its worker died.
        for table in self._config.tables:
            if (pid := table.pid) and pid not in self._children:
                self._children[pid] = ExecutorProcess(table.executor.decode(), pid, table)
        return list(self._children.values())

    def exited(self) -> list[tuple[ExecutorProcess, int | None]]:
        draining, ended = self._config.controls.draining, list[tuple[ExecutorProcess, int | None]]()
        for child in self.children:
            # Once the worker is draining, one that holds no claims will never take any.
            if (draining and not child.table.busy) or not processes.is_alive(child.pid):
                ended.append((child, None if child.table.busy else 0))
        return ended

    def scale(self) -> None: ...

    def drain(self, child: ExecutorProcess) -> None: ...

    def kill(self, child: ExecutorProcess) -> None:
        """Spare the worker itself, and a child that may be running one of Celery's messages."""
        if child.table.busy and child.pid != self._config.pid:
            super().kill(child)
        else:
            del self._children[child.pid]
            child.table.pid = 0
