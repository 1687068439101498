"""The executor for Celery's threads, solo and green pools, which run steps in the worker's process.

Nothing can kill such a step. It is stopped by an exception, and keeps its claim until it has ended.
"""

import ctypes
import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import Protocol

from celery.exceptions import SoftTimeLimitExceeded

from duly import limits
from duly.ledger.work import ClaimLost, Commit
from duly.worker import execute, processes
from duly.worker.attempt import Attempt
from duly.worker.failures import timeout
from duly.worker.multi_executor import MultiExecutor
from duly.worker.process_state import isolate_context
from duly.worker.registration import Registration
from duly.worker.status_table import StatusTable

logger = logging.getLogger("duly")

_TICK = 0.05  # seconds between checks of the time limits
_STALE_SECONDS = 0.1  # a step that has waited so long for the pool may have been revoked meanwhile


class Pool(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def is_green(self) -> bool: ...

    def submit(self, function: Callable[[], object]) -> None: ...


class _ThreadStep:
    """An attempt in the pool. It is a context manager around the step's code, which it can stop."""

    def __init__(self, attempt: Attempt, is_green: bool) -> None:
        self.attempt, self._is_green = attempt, is_green
        self.claimed_at, self.began = time.monotonic(), 0.0
        self.outcome: Commit | None = None  # once set, it ends with this whatever its code does
        self._throw: Callable[[], object] | None = None  # while its code is running
        self._error: type[BaseException] | None = None
        self._thread: int | None = None  # as the system knows it, unless greenlets share it
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._since = time.time()
        if self._is_green:
            if gevent := sys.modules.get("gevent"):
                callback = gevent.get_hub().loop.run_callback
                self._throw = partial(callback, self._raise, gevent.getcurrent().throw)
        elif (ident := threading.get_ident()) == threading.main_thread().ident:
            signal.signal(signal.SIGURG, lambda *_: self._raise(_raise))
            self._throw = partial(signal.pthread_kill, ident, signal.SIGURG)
        else:
            self._throw = partial(self._raise, partial(_raise_in_thread, ident))
        self._thread = None if self._is_green else threading.get_native_id()
        self.began = time.monotonic()
        if self.outcome:
            raise ClaimLost

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._throw, self.began = None, 0

    def _raise(self, how: Callable[[type[BaseException]], object]) -> None:
        error, self._error = self._error, None
        if error and self._throw:
            how(error)

    def interrupt(self, error: type[BaseException]) -> None:
        with self._lock:
            self._error = error
            if self._throw:
                self._throw()

    def stop(self, outcome: Commit) -> None:
        if self.outcome:
            return
        self.outcome, self.attempt.is_stopping = outcome, True

        def stop_subprocesses_first() -> None:  # on an exception, `subprocess.run` sends SIGKILL
            if self._thread and self._throw:
                processes.stop_trees(processes.children_of_thread(self._thread, self._since))
            self.interrupt(ClaimLost)

        Context().run(threading.Thread(target=stop_subprocesses_first, daemon=True).start)


def _raise(error: type[BaseException]) -> None:
    raise error


def _raise_in_thread(ident: int, error: type[BaseException]) -> None:
    """The thread raises it when it next runs Python code, so a blocking call ends first."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(error))


class ThreadExecutor(MultiExecutor[_ThreadStep]):
    def __init__(self, registration: Registration, table: StatusTable, pool: Pool) -> None:
        super().__init__(registration)
        self._table, self._pool = table, pool
        self._free = list(reversed(range(table.rows)))
        self._rows = threading.Lock()
        self._give_up_at = math.inf
        self._local = threading.local()

    @property
    def demand(self) -> int:
        """How many of the pool's places it could use."""
        return len(self._steps)

    def serve(self) -> None:
        """Work until `drain`, then finish the running steps and return."""
        self._table.busy = True
        for thread in (self._wait_for_wakeups, self._enforce_limits):
            threading.Thread(target=thread, name="duly", daemon=True).start()
        try:
            while self._steps or not self._draining:
                try:
                    self._commit_and_claim()
                except ClaimLost:
                    logger.warning("This worker was given up for dead. Stopping its steps.")
                    self._interrupt_all("its worker stopped answering")
                    self._registration.renew()
        finally:
            self._table.busy = False

    def abort(self) -> None:
        """For a cold shutdown: stop the running steps, so that they run again elsewhere."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + limits.GRACE_SECONDS.value)
        self._interrupt_all("its worker was shut down")

    def _interrupt_all(self, cause: str, *, only_exclusive: bool = False) -> None:
        exclusive = {x.claim.entry for x in self._table.running_steps() if x.exclusive}
        for step in list(self._steps):
            if not only_exclusive or step.attempt.claim.entry in exclusive:
                step.stop(step.attempt.commit(outcome="interrupted", reason=cause))

    def _room(self) -> int:
        return min(self._pool.size, self._table.rows) - len(self._steps)

    def _is_worn_out(self) -> bool:
        return False

    def _begin(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self._steps.add(step := _ThreadStep(attempt, self._pool.is_green))
            self._pool.submit(partial(self._run, step))
        self._started.set()

    def _cancel(self, step: _ThreadStep) -> None:
        step.stop(step.attempt.commit(outcome="stopped"))

    def _run(self, step: _ThreadStep) -> None:
        """Called in the pool."""
        attempt = step.attempt
        commit = attempt.commit(outcome="unstarted")
        try:
            if self._may_start(step):
                commit = self._context_for(attempt).run(self._run_listed, step)
        except BaseException as error:  # an exception that was meant for its code has come late
            commit = execute.fail(attempt, error)
        if step.outcome and attempt.was_called:
            report = commit.report
            step.outcome.update(
                {"lines": report.get("lines", []), "offset": report.get("offset", 0)}
            )
            commit = step.outcome
        self._ended.put((step, commit))

    def _context_for(self, attempt: Attempt) -> Context:
        """As in Celery, a durable app's tasks share the context variables of their thread."""
        if not attempt.node.durable:
            return copy_context()
        context: Context = vars(self._local).setdefault("context", copy_context())
        return context

    def _may_start(self, step: _ThreadStep) -> bool:
        claim = step.attempt.claim
        if self._draining or step.outcome:
            return False
        if claim.cleanup or time.monotonic() - step.claimed_at < _STALE_SECONDS:
            return True
        return "ending" not in (self._context.ledger.runs.find(claim.run) or {})

    def _run_listed(self, step: _ThreadStep) -> Commit:
        attempt = step.attempt
        if not attempt.has_code:
            return execute.run(attempt)
        with self._rows:
            row = self._free.pop()
            self._table.add(row, attempt.node.step, attempt.claim, attempt.time_limit)
        attempt.on_exclusive = lambda: self._table.update(row, exclusive=True)
        try:
            scope = None if attempt.node.durable else isolate_context()
            with scope or nullcontext():
                return execute.run(attempt, step)
        finally:
            step.__exit__()  # again, since an exception may have cut the first short
            self._table.remove(row)
            self._free.append(row)

    def _enforce_limits(self) -> None:
        """In a thread of its own, so that limits hold while the ledger does not answer."""
        while self._table.busy:
            time.sleep(_TICK if self._steps else 4 * _TICK)
            # An outage must not keep the worker from ending, unless that would lose a result.
            if self._draining and not any(self._table.running_steps()):
                is_late = time.monotonic() > self._give_up_at
                self._table.busy &= not is_late and bool(self._steps or self._has_unsent)
            if self._table.cut_off:
                self._interrupt_all("its worker was cut off from the ledger", only_exclusive=True)
            for step in list(self._steps):
                if not (began := step.began) or step.outcome:
                    continue
                attempt, age = step.attempt, time.monotonic() - began
                if age >= (limit := attempt.time_limit):
                    policy = attempt.definition.policy
                    step.stop(timeout(attempt.claim, attempt.node.step, policy, limit))
                elif not attempt.passed_soft_limit and age >= (attempt.soft_time_limit or limit):
                    attempt.passed_soft_limit = True
                    step.interrupt(SoftTimeLimitExceeded)
