"""The executor for sync steps. It runs one at a time, and commits and claims in one round trip."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from duly.errors import Unavailable
from duly.ledger import keys
from duly.ledger.records import Claim
from duly.ledger.work import ClaimLost, Commit
from duly.worker import execute, memory, processes
from duly.worker.attempt import Attempt
from duly.worker.failures import time_limit_error
from duly.worker.messages import WAIT_SECONDS, WAKE, Messages
from duly.worker.output import Output
from duly.worker.process_state import ProcessState, isolate_context
from duly.worker.registration import Registration
from duly.worker.status_table import STOPPED, STOPPING, StatusTable

# Quick steps are claimed in batches, so that their commits share a round trip and an fsync. A step
# gains a point for each run under QUICK_SECONDS, loses more for a slower run, and is quick for as
# long as it has QUICK_POINTS.
QUICK_SECONDS, QUICK_POINTS, _MAX_POINTS = 0.0005, 16, 32
# A function flow's turn may take so many times as long, since on a busy host its thread waits for a core.
_TURN_ALLOWANCE = 10
# After a crash, a batch's finished steps run again. So a batch is sized to take BATCH_SECONDS, and
# the rest of it is released if it takes four times as long.
MAX_BATCH, BATCH_SECONDS = 100, 0.005
# An executor goes on with the next steps of the runs that it has just committed, for a streak of
# this many round trips or seconds. Then the oldest ready step goes first.
MAX_STREAK, STREAK_SECONDS = 16, 1.0
_SLOW_SECONDS = 0.05
# Ending a wait on the ledger costs a new connection. So for this long after one of Celery's messages,
# an executor waits for the next, and polls the ledger.
_LINGER_SECONDS = 1.0

T = TypeVar("T")


class _Shutdown(BaseException):
    """Raised by SIGTERM in an executor that is blocked, waiting for work."""


class _Woken(BaseException):
    """Likewise raised when a message waits, or a control has changed the options."""


class Executor:
    def __init__(self, registration: Registration, table: StatusTable, output: Output) -> None:
        self._registration, self._table, self._output = registration, table, output
        self._context, self._config = registration.context, registration.config
        self._context.after_code = self._after_code
        self._messages: Messages | None = None
        self._next_poll, self._last_message = 0.0, -math.inf
        self._tasks_left = self._config.max_tasks or math.inf
        self._time_limits = _TimeLimits(table)
        self._claims: deque[Claim] = deque()  # not yet run
        self._commits: deque[Commit] = deque()  # not yet sent
        self._attempt: Attempt | None = None  # running now
        self._client_lock = threading.Lock()
        self._busy = threading.Event()
        self._points: dict[tuple[str, str], float] = {}  # by queue and step
        self._quick: dict[str, bool] = {}  # the ready queues to claim batches from
        self._draining = self._blocked = False
        self._since_memory_check = 0.0  # seconds spent in steps
        # As in Celery, what a durable app's task changes in its process stays for the next.
        self._tasks_context, self._keeps_changes = copy_context(), False

    def serve(self) -> None:
        """Work until SIGTERM, then finish the running step and return."""
        for number, handler in (self._handlers() | {WAKE: self._on_wake}).items():
            signal.signal(number, handler)
        if (worker := self._config.messages) and not self._table.priority:
            self._messages = Messages(worker, self._table, self._config.tables.index(self._table))
        self._state = ProcessState()
        threading.Thread(target=self._flush_while_slow, name="reporter", daemon=True).start()
        while True:
            try:
                return self._work()
            except _Woken:
                self._table.waiting = False
                self._context.client.abandon_exchange()
                self._next_poll = 0
            except (_Shutdown, ClaimLost):
                self._blocked = False
                return None

    def _handlers(self) -> dict[signal.Signals, Callable[..., None]]:
        return {
            signal.SIGTERM: self._on_term,
            signal.SIGUSR2: self._time_limits.on_stop,
            signal.SIGALRM: self._time_limits.on_alarm,
        }

    def _work(self) -> None:
        """Send the last batch's commits, get the next claims in the reply, run them, and repeat."""
        client, registration, table = self._context.client, self._registration, self._table
        controls = self._config.controls
        streak, streak_began, batch_size = 0, 0.0, MAX_BATCH
        idle = self._run_messages()
        while not self._draining:
            streak, now = streak + 1, time.monotonic()
            if streak > MAX_STREAK or now - streak_began > STREAK_SECONDS or idle:
                streak, streak_began = 0, now
            if idle:
                self._busy.clear()
            if controls.version != registration.version:
                registration.refresh()
            with self._client_lock:
                self._blocked = table.waiting = idle
                if self._draining:  # SIGTERM came before `_blocked` was set, and raised nothing
                    break
                claims = client.exchange(
                    list(_pop_all(self._commits)),
                    capacity=batch_size,
                    batchable=self._quick,
                    continues=streak > 0,
                    wait=idle,
                )
                self._blocked = table.waiting = False
            if idle and claims:
                streak_began = time.monotonic()
                self._settle_state()  # an earlier step's thread may have changed it meanwhile
            idle = not claims
            table.set_backlog(not (idle or client.caught_up))
            self._claims.extend(claims)
            if claims and not self._busy.is_set():
                self._busy.set()
            batch_size = self._run_batch() or batch_size
            if self._messages and controls.messages:
                idle = self._run_messages()
        self._blocked = table.waiting = False
        self._send_commits()

    def _send_commits(self) -> None:
        if self._commits:
            with self._client_lock:
                self._context.client.exchange(self._take_commits())

    def _run_messages(self) -> bool:
        """Run Celery's messages until a step is ready, or none comes. Return whether it is idle."""
        if not self._messages:
            return False
        self._send_commits()
        self._busy.clear()
        while not self._draining:
            began = time.monotonic()
            has_steps = began >= self._next_poll and self._poll()
            if self._messages.run_next(wait=not has_steps):
                self._last_message = time.monotonic()
                if self._state.is_changed():  # as in Celery, what a plain task changes stays
                    self._state.keep()
                self._count_task()
                self._check_wear(self._last_message - began)
            if has_steps:
                self._next_poll = 0
                return False
            if time.monotonic() - self._last_message > _LINGER_SECONDS:
                break
        return True

    def _poll(self) -> bool:
        """Return whether a step is ready. It tries once, so that messages outlast the ledger."""
        began = time.monotonic()
        self._registration.refresh()
        try:
            with self._client_lock:
                self._context.client.exchange([], woken=True, once=True)
        except Unavailable:
            self._next_poll = time.monotonic() + 1 + 4 * (time.monotonic() - began)
            return False
        self._next_poll = began + WAIT_SECONDS
        return not self._context.client.caught_up

    def _run_batch(self) -> int:
        """Run the claimed steps. Return how many such steps fit in a batch, or 0 if none ran."""
        began, count, took = time.perf_counter(), 0, 0.0
        for claim in _pop_all(self._claims):
            commit = self._run(claim)
            # A quick step's commit may wait, so its function can go on without a round trip.
            is_quick = claim.called_by and time.perf_counter() - began - took < BATCH_SECONDS
            turn = is_quick and self._context.functions.next_turn(claim, commit, self._quick)
            self._commits.append(commit)
            if turn:
                self._commits.append(self._run(turn))
            if self._context.functions.is_full:
                self._retire()
            count, took = count + 1, time.perf_counter() - began
            if took > 4 * BATCH_SECONDS or self._draining:
                self._commits.extend(self._release_claims())
        processes.reap()
        self._check_wear(took)
        return count and max(1, min(MAX_BATCH, int(count * BATCH_SECONDS / took)))

    def _retire(self) -> None:
        """Have the supervisor start a new process in place of this one."""
        self._draining = True

    def _check_wear(self, seconds: float) -> None:
        """Drain if the process is to be replaced. The supervisor starts the new one."""
        most = self._config.max_memory
        self._since_memory_check += seconds
        if self._since_memory_check > (0 if most and seconds else BATCH_SECONDS):
            self._since_memory_check = 0.0
            if memory.needs_recycling(most):  # `|=` would undo a SIGTERM that came during this call
                self._draining = True

    def _count_task(self) -> None:
        self._tasks_left -= 1
        if self._tasks_left <= 0:
            self._draining = True

    def _take_commits(self) -> list[Commit]:
        return list(_pop_all(self._commits))

    def _release_claims(self) -> list[Commit]:
        """Return commits that give the steps that have not started back to their ready queues."""
        claims = _pop_all(self._claims)
        return [Commit(c, outcome="unstarted") for c in claims]

    def _run(self, claim: Claim) -> Commit:
        began = time.perf_counter()
        if not isinstance(attempt := Attempt.of(self._context, claim), Attempt):
            return attempt
        self._attempt = attempt
        if not attempt.has_code:
            commit = execute.run(attempt)
        else:
            attempt.on_exclusive, self._time_limits.attempt = self._mark_exclusive, attempt
            self._output.running.add(attempt)
            self._table.add(0, attempt.node.step, claim, attempt.time_limit)
            self._keeps_changes = attempt.node.durable
            if attempt.node.durable:
                commit = self._tasks_context.run(execute.run, attempt, self._time_limits)
            else:
                commit = copy_context().run(self._run_isolated, attempt)
            if self._time_limits.stopped:
                self._wait_to_be_killed(attempt, commit)
            self._table.remove(0)
            if self._config.max_tasks:
                self._count_task()
        self._attempt = None
        took = time.perf_counter() - began
        self._record_duration(attempt, took / _TURN_ALLOWANCE if claim.function_state else took)
        return commit

    def _run_isolated(self, attempt: Attempt) -> Commit:
        if (scope := isolate_context()) is None:
            return execute.run(attempt, self._time_limits)
        with scope:
            return execute.run(attempt, self._time_limits)

    def _after_code(self, attempt: Attempt) -> None:
        # If a step has changed the process, undoing that is not enough. A cached set-up function
        # would not make its change again, so the next step needs a new process.
        if self._settle_state():
            self._draining = True
        self._output.finish(attempt)

    def _settle_state(self) -> bool:
        """Keep or undo what the last step has changed in the process. Return whether it was undone."""
        if not self._state.is_changed():
            return False
        # Without its own handlers, the executor could neither drain nor stop a task.
        if self._keeps_changes and all(
            signal.getsignal(number) == own for number, own in self._handlers().items()
        ):
            self._state.keep()
            return False
        return self._state.restore()

    def _wait_to_be_killed(self, attempt: Attempt, commit: Commit) -> None:
        """Send all but the outcome of a step that was stopped. The supervisor reports that.

        The step may have left threads running, so this process must die before its locks are freed.
        """
        report = commit.report
        last_lines = attempt.commit(lines=report.get("lines", []), offset=report.get("offset", 0))
        self._client_lock.acquire()
        commits = [last_lines, *_pop_all(self._commits), *self._release_claims()]
        self._context.client.exchange(commits)
        self._table.set_phase(0, STOPPED)
        threading.Event().wait()

    def _mark_exclusive(self) -> None:
        self._table.update(0, exclusive=True)

    def _record_duration(self, attempt: Attempt, seconds: float) -> None:
        step = attempt.node.queue, attempt.node.step
        points = self._points.get(step, 0)
        if seconds <= QUICK_SECONDS and points == _MAX_POINTS:
            return
        points += 1 if seconds <= QUICK_SECONDS else -2 * seconds / QUICK_SECONDS
        points = max(0, min(_MAX_POINTS, points))
        if points >= QUICK_POINTS and not attempt.claim.exclusive:
            self._quick[keys.ready_queue(*step)] = True
        else:
            self._quick.pop(keys.ready_queue(*step), None)
            points = min(points, _MAX_POINTS - 1)  # so that its next run is looked at again
        self._points[step] = points

    def _flush_while_slow(self) -> None:
        """In a thread: while a step is slow, send its log, and the commits and claims behind it."""
        while self._busy.wait():
            before = self._attempt
            time.sleep(_SLOW_SECONDS)
            attempt = self._attempt
            if attempt is None or attempt is not before:
                continue
            with self._client_lock:
                if attempt is not self._attempt:
                    continue
                updates = attempt.take_updates()
                unstarted = self._release_claims()
                if commits := [*filter(None, [updates]), *_pop_all(self._commits), *unstarted]:
                    try:
                        self._context.client.exchange(commits)
                    except ClaimLost:
                        return  # the ledger tells the supervisor too, which kills this process

    def _on_term(self, *_: object) -> None:
        self._draining = True
        if self._blocked:
            self._blocked = False
            raise _Shutdown
        if self._messages and self._messages.is_running and self._table.terminating:
            raise SystemExit(-signal.SIGTERM % 256)  # as in Celery's own children

    def _on_wake(self, *_: object) -> None:
        if self._blocked:
            self._blocked = False
            raise _Woken


class _TimeLimits:
    """Surrounds a step's code. Raises in it at its soft limit, or when the supervisor stops it."""

    attempt: Attempt

    def __init__(self, table: StatusTable) -> None:
        self._table = table
        self._inside = self.stopped = False
        self._began = 0.0

    def __enter__(self) -> None:
        self._inside, self._began = True, time.time()
        if soft := self.attempt.soft_time_limit:
            signal.setitimer(signal.ITIMER_REAL, soft)

    def __exit__(self, *_: object) -> None:
        self._inside = False
        signal.setitimer(signal.ITIMER_REAL, 0)  # also cancels an alarm that the step has set
        if self.attempt.passed_soft_limit:  # it has had its chance to stop its own subprocesses
            processes.stop_trees(child.pid for child in processes.children(since=self._began))

    def on_alarm(self, *_: object) -> None:
        if self._inside and not self.stopped:
            self.attempt.passed_soft_limit = True
            limit = self.attempt.soft_time_limit or 0
            raise time_limit_error(self.attempt.node.step, limit, soft=True)

    def on_stop(self, *_: object) -> None:
        """Send SIGTERM to its subprocesses first: on an exception, `subprocess.run` sends SIGKILL."""
        if self._inside and not self.stopped and self._table.phase(0) == STOPPING:
            self.stopped = self.attempt.is_stopping = True
            processes.stop_trees(child.pid for child in processes.children())
            raise ClaimLost
        if self._inside and not self.stopped and self._table.soft_stop:
            self._table.soft_stop = False
            raise SoftTimeLimitExceeded


def _pop_all(queue: deque[T]) -> Iterator[T]:
    """Pop items until there are none. Two threads may do so at once."""
    while queue:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item
