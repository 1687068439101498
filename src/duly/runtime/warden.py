"""The warden: a worker's one process that runs no user code and has no threads.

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
from duly.ledger.work import BEAT, Desk
from duly.runtime import memory, processes
from duly.runtime.attempt import Shift
from duly.runtime.board import RUNNING, SILENT, STOPPED, STOPPING, Board, Sitting
from duly.runtime.executor import Executor
from duly.runtime.loop import LoopExecutor
from duly.runtime.output import Output
from duly.runtime.program import Program
from duly.runtime.silence import Silence
from duly.runtime.verdicts import Burial, Death, after_crash, after_kill

logger = logging.getLogger("duly")

_TICK = 0.1
_SPARE_SECONDS = 60  # how long an executor beyond the least number may stay idle


@dataclass
class Crew:
    """The executors that a worker may have. There is a board for each, made before any fork."""

    worker: str
    least: int
    brisk: int  # as many as are worth having for a backlog of short steps
    boards: list[Board]
    loop_board: Board | None


@dataclass(eq=False)
class _Child:
    id: str
    pid: int
    board: Board
    tripwire: subprocess.Popen[bytes] | None
    busy_at: float = field(default_factory=time.monotonic)
    told_to_go: bool = False
    cancelled_at: float | None = None

    @property
    def is_loop(self) -> bool:
        return self.board.seats > 1


class Warden:
    def __init__(self, link: Link, program: Program, crew: Crew, worker_pid: int) -> None:
        self._link, self._program, self._crew, self._worker_pid = link, program, crew, worker_pid
        # It must never wait long for the server: time limits hold during an outage too.
        self._ledger = Ledger(link.twin(patience=0, timeout=1.5))
        self._has_published = False
        self._children: dict[int, _Child] = {}
        self._burials: deque[Burial] = deque()
        self._cancelling: Collection[str] = ()
        self._next_sweep = self._next_hire = self._swept_at = 0.0
        self._silence = Silence()
        self._stop: signal.Signals | None = None
        self._wake, self._waker = os.pipe()
        self._lifeline, self._lifeline_end = os.pipe()

    def serve(self) -> None:
        """Serve until told to stop: SIGTERM lets running steps finish, and SIGQUIT does not."""
        os.setsid()
        processes.set_title(f"duly warden of {self._crew.worker}")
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
                self._burials.append(Burial(child.id, [], cause, charged=killed))
            self._kill_strays()
            with suppress(Unavailable):  # then the leases run out instead
                self._report()

    def _watch(self) -> None:
        while self._stop != signal.SIGQUIT and os.getppid() == self._worker_pid:
            began = time.monotonic()
            self._collect()
            if self._stop and not self._children:
                return
            try:
                if (
                    not self._has_published
                ):  # once, so that a worker on old code never undoes a new one's
                    self._ledger.leases.publish_limits(self._program.limits())
                    self._has_published = True
                self._report()
                if time.monotonic() >= self._next_sweep:
                    self._sweep()
            except Unavailable:
                self._silence.refused(time.monotonic() - began)
            except RuntimeError:  # a damaged record must not cost every worker its steps
                logger.exception("The ledger refused this worker's report.")
            self._staff()
            for child in list(self._children.values()):
                self._enforce(child)
            pause = min(_TICK, max(0, self._next_sweep - time.monotonic()))
            if select.select([self._wake], [], [], pause)[0] and 0 in os.read(self._wake, 4096):
                self._next_sweep = min(self._next_sweep, time.monotonic() + 0.005)
            self._silence.passed(time.monotonic() - began)

    def _sweep(self) -> None:
        asked_at = time.monotonic()
        self._next_sweep = asked_at + BEAT
        children = list(self._children.values())
        sweep = self._ledger.leases.sweep([child.id for child in children])
        self._silence, self._cancelling, self._swept_at = Silence(), set(sweep.cancelling), asked_at
        if sweep.next is not None:
            self._next_sweep = min(self._next_sweep, time.monotonic() + sweep.next)
        for child in children:
            # One that is merely new has not enlisted yet, and has nothing on its board.
            running = (
                [s for s in child.board.sittings() if s.age > 2] if child.id in sweep.gone else []
            )
            if running:
                logger.warning("This worker was given up for dead. Stopping %s.", running[0].step)
                self._kill(child)
        for executor, about in sweep.silent.items():
            if about["host"] == processes.host_identity() and processes.group_is_dead(about["pid"]):
                self._burials.append(Burial(executor, [], "its worker was killed", charged=True))
        if sweep.repair:
            repairs.mend(self._ledger.link)

    def _ask_to_stop(self, child: _Child) -> None:
        """Give a sync step its chance to tidy up. An event loop cancels its steps by itself."""

        def is_due() -> bool:
            now = time.monotonic()
            return any(s.deadline <= now or self._is_cancelled(s) for s in child.board.sittings())

        if child.board.phase(0) == RUNNING and is_due():
            # Stopped, it cannot finish this step and start an innocent one before it is marked.
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(0.002)
            if is_due():
                child.board.set_phase(0, STOPPING)
            os.kill(child.pid, signal.SIGCONT)
        if child.board.phase(0) == STOPPING:
            os.kill(child.pid, signal.SIGUSR2)

    def _enforce(self, child: _Child) -> None:
        if not child.is_loop:
            self._ask_to_stop(child)
        if self._must_die(child):
            if child.is_loop:
                child.board.blocker = SILENT
                os.kill(child.pid, signal.SIGUSR2)  # asks which step blocks it
                time.sleep(0.1)
            # Stopped, it cannot finish this step and start an innocent one before the kill.
            os.kill(child.pid, signal.SIGSTOP)
            time.sleep(0.002)
            if not self._must_die(child):
                os.kill(child.pid, signal.SIGCONT)
                return
            self._kill(child)
            burial = after_kill(child.id, child.board, self._program, self._is_cancelled)
            self._burials.append(burial)
        elif child.board.earliest_deadline() is not None and (cause := memory.excess(child.pid)):
            self._kill(child)
            self._burials.append(after_crash(child.id, child.board, self._program, cause, "memory"))
        elif (
            self._silence.is_too_long
            and not self._ledger.link.is_local  # without a network, nobody else has the ledger
            and any(sitting.guarded for sitting in child.board.sittings())
        ):
            self._kill(child)
            self._burials.append(Burial(child.id, [], "its worker was cut off from the ledger"))

    def _must_die(self, child: _Child) -> bool:
        now, grace = time.monotonic(), limits.GRACE_SECONDS.value
        deadline = child.board.earliest_deadline()
        if deadline is not None:
            child.busy_at = now
        sittings = child.board.sittings() if self._cancelling else ()
        cancelled = any(map(self._is_cancelled, sittings))
        child.cancelled_at = (child.cancelled_at or now) if cancelled else None
        if deadline is not None and child.board.has_stopped_step():
            return True
        return any(at is not None and at + grace <= now for at in (deadline, child.cancelled_at))

    def _is_cancelled(self, sitting: Sitting) -> bool:
        # A step that began after the news may belong to a retry of the run.
        older = sitting.age > time.monotonic() - self._swept_at
        return older and sitting.claim.run in self._cancelling and not sitting.claim.cleanup

    def _kill(self, child: _Child) -> None:
        processes.kill_trees([child.pid])
        processes.signal_group(child.pid, signal.SIGKILL)
        del self._children[child.pid]
        child.board.pid = 0
        if child.tripwire:
            child.tripwire.wait()

    def _collect(self) -> None:
        for pid, code in processes.reap().items():
            if child := self._children.get(pid):
                cause = f"its process {processes.describe_exit(code)}"
                how: Death = "sigkill" if code == -signal.SIGKILL else "crash"
                cause += ", as when memory runs out" * (how == "sigkill")
                burial = after_crash(child.id, child.board, self._program, cause, how)
                if not child.is_loop and child.board.phase(0) in (STOPPING, STOPPED):
                    burial = after_kill(child.id, child.board, self._program, self._is_cancelled)
                if code == 0 and not burial.verdicts:
                    burial.cause = None
                else:
                    logger.warning("Executor %s %s.", child.id, processes.describe_exit(code))
                if burial.cause and not burial.verdicts:
                    self._next_hire = time.monotonic() + 1  # it may be failing as it starts
                self._burials.append(burial)
                self._kill(child)
                self._kill_strays()

    def _kill_strays(self) -> None:
        """Kill what dead executors have left behind, which Linux has made this process's children."""
        ours = {*self._children, *(c.tripwire.pid for c in self._children.values() if c.tripwire)}
        processes.kill_trees({child.pid for child in processes.children()} - ours)

    def _report(self) -> None:
        while self._burials:
            burial = self._burials.popleft()
            try:
                self._ledger.leases.bury(
                    burial.executor, burial.verdicts, burial.cause, charged=burial.charged
                )
            except Unavailable:
                self._burials.appendleft(burial)
                raise
            self._next_sweep = 0  # a retry may be due before the next beat

    def _staff(self) -> None:
        """Keep the least number of executors, and more, up to the most, while all are busy."""
        now, crew = time.monotonic(), self._crew
        staying = [child for child in self._children.values() if not child.told_to_go]
        plain = [child for child in staying if not child.is_loop]
        spare = [child for child in plain[crew.least :] if now - child.busy_at > _SPARE_SECONDS]
        for child in staying if self._stop else spare:
            child.told_to_go = True
            os.kill(child.pid, signal.SIGTERM)
        if self._stop or now < self._next_hire:
            return
        used = [child.board for child in self._children.values()]
        free = [board for board in crew.boards if board not in used]
        wanted = max(0, crew.least - len(plain))
        if free and all(any(s.age > _TICK for s in child.board.sittings()) for child in plain):
            wanted = max(wanted, len(plain))
        # Until then quick steps are better off in one executor, where their commits share an fsync.
        if all(now - child.board.behind_since > _TICK for child in plain) and plain:
            wanted = max(wanted, crew.brisk - len(plain))
        for board in [*free[:wanted], crew.loop_board]:
            if board and board not in used:
                self._hire(board)

    def _hire(self, board: Board) -> None:
        name = f"{self._crew.worker}#{uuid.uuid4().hex[:8]}"
        board.open()
        warden = os.getpid()
        pid = processes.fork(lambda: self._execute(name, board, warden))
        tripwire = None
        with suppress(OSError):  # it has died already, which _collect will see
            os.setpgid(pid, pid)
            tripwire = processes.start_tripwire(pid, self._lifeline)
        self._children[pid] = _Child(name, pid, board, tripwire)

    def _execute(self, name: str, board: Board, warden: int) -> None:
        """Be an executor. This runs in the new process."""
        processes.end_with_parent(signal.SIGKILL)  # which may die before it has set the tripwire
        if os.getppid() != warden:
            return
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in (self._wake, self._lifeline, self._lifeline_end):
            os.close(descriptor)
        processes.adopt_orphans()
        memory.volunteer()
        board.pid, program, shared = os.getpid(), self._program, board.seats > 1
        program.on_process_start(name)
        ledger = Ledger(self._link.twin(patience=math.inf))  # it must keep its results
        desk = Desk(ledger.link, ledger.values, name, program.lanes(shared=shared))
        desk.on_timer = self._nudge
        about = {"worker": self._crew.worker, "worker_pid": self._worker_pid, "pid": os.getpid()}
        about["home"] = program.home
        desk.enlist(about | {"host": processes.host_identity(), "queues": program.queues})
        output, kind = Output(program.packages()), LoopExecutor if shared else Executor
        try:
            kind(Shift(program, ledger, desk), board, output).serve()
        finally:
            output.close()
            program.on_process_end()

    def _nudge(self, seconds: float) -> None:
        """From an executor: have the warden sweep now if a timer is due before its next beat."""
        if seconds < BEAT:
            with suppress(OSError):
                os.write(self._waker, b"\0")

    def _on_stop(self, number: int, _: object) -> None:
        if self._stop != signal.SIGQUIT:
            self._stop = signal.Signals(number)
