"""The executor for async steps: hundreds share one event loop, each with its own time limits.

The loop only runs steps: threads of multi_executor.py commit and claim.
A step's "turn" is the time from when its coroutine is resumed until it next awaits.
"""

import asyncio
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from celery.exceptions import TimeLimitExceeded

from duly.ledger.work import ClaimLost
from duly.worker import execute, memory, processes
from duly.worker.attempt import Attempt, EndAttempt, current
from duly.worker.failures import time_limit_error
from duly.worker.multi_executor import MultiExecutor
from duly.worker.output import Output
from duly.worker.process_state import ProcessState, isolate_context
from duly.worker.registration import Registration
from duly.worker.status_table import NOBODY, STOPPED, StatusTable

MAX_STEPS = 1000
# A turn of over _LONG_TURN seconds stalls the other steps, whose time limits are extended by it.
# Once a step has been stalled for _LONG_STALL seconds, a timeout inside it may not be its own fault.
_LONG_TURN, _LONG_STALL = 0.05, 0.5


@dataclass(eq=False)
class _AsyncStep:
    """An attempt on the loop, and what it has started outside it."""

    attempt: Attempt
    row: int = -1
    keep_alive: asyncio.Task[None] | None = None  # its task, which the loop holds only weakly
    task: asyncio.Task[None] | None = None  # the same, while it may be interrupted
    soft_error: BaseException | None = None  # to raise inside it, in place of the next cancellation
    outcome: BaseException | None = None  # once set, it ends with this whatever its code does
    interrupted: bool = False
    stalls: float = 0  # the part of the executor's `_stalls` that did not hold this step up
    began: float = field(default_factory=time.time)
    subprocesses: list[asyncio.SubprocessTransport] = field(default_factory=list)
    threads: set[object] = field(default_factory=set)

    def interrupt(self, error: BaseException, final: bool) -> None:
        if self.task and not self.outcome:
            self.interrupted, self.attempt.is_stopping = True, final
            self.outcome, self.soft_error = (error, None) if final else (None, error)
            self.task.cancel()

    def pids(self) -> list[int]:
        return [each.get_pid() for each in self.subprocesses if each.get_returncode() is None]


_Subprocess = tuple[asyncio.SubprocessTransport, asyncio.BaseProtocol]
_step: ContextVar[_AsyncStep | None] = ContextVar("duly_async_step", default=None)


class _TrackingLoop(asyncio.SelectorEventLoop):
    """Notes which step starts each subprocess and thread, since cancelling it stops neither."""

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        return _track_subprocess(await super().subprocess_exec(*args, **kwargs))

    async def subprocess_shell(self, *args: Any, **kwargs: Any) -> Any:
        return _track_subprocess(await super().subprocess_shell(*args, **kwargs))

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        if executor is not None or (step := _step.get()) is None:
            return super().run_in_executor(executor, func, *args)

        def watched() -> object:
            step.threads.add(watched)
            try:
                return func(*args)
            finally:
                step.threads.discard(watched)

        return super().run_in_executor(None, watched)


def _track_subprocess(started: _Subprocess) -> _Subprocess:
    if step := _step.get():
        step.subprocesses.append(started[0])
    return started


class _TurnTracker:
    """Awaits a step's coroutine, and tells the executor as each of its turns begins and ends.

    It also replaces the cancellation at the step's soft limit with SoftTimeLimitExceeded.
    """

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], step: _AsyncStep, executor: "AsyncExecutor"
    ):
        self._coroutine, self._step, self._executor = coroutine, step, executor

    def __await__(self) -> Generator[Any, None, Any]:
        coroutine, step, executor, thrown = self._coroutine, self._step, self._executor, None
        while True:
            began, last = executor.begin_turn(step), True
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
                last = False
            except StopIteration as end:
                return end.value
            finally:
                executor.end_turn(step, began, last=last)
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error
                if step.task and step.soft_error and isinstance(error, asyncio.CancelledError):
                    step.task.uncancel()
                    thrown, step.soft_error = step.soft_error, None


class AsyncExecutor(MultiExecutor[_AsyncStep]):
    def __init__(self, registration: Registration, table: StatusTable, output: Output) -> None:
        super().__init__(registration)
        self._table, self._output = table, output
        self._tasks_left = registration.config.max_tasks or math.inf
        self._pid = os.getpid()
        self._stalls = 0.0  # seconds that all long turns have taken
        # The (flow, step) pairs that have changed the process's state, and so must run alone.
        self._isolated: set[tuple[str, str]] = set()
        self._owner: _AsyncStep | None = None  # one of those, while it has the process to itself
        self._loop = _TrackingLoop()
        self._loop.set_default_executor(ThreadPoolExecutor(2 * MAX_STEPS))  # made as needed
        self._free = list(reversed(range(table.rows)))
        self._failure: BaseException | None = None

    def serve(self) -> None:
        """Work until SIGTERM, then finish the running steps and return."""
        signal.signal(signal.SIGTERM, lambda *_: self.drain())
        signal.signal(signal.SIGUSR2, self._report_blocker)
        asyncio.set_event_loop(self._loop)
        self._state = ProcessState(self._on_change)
        self._context.after_code = self._output.finish
        for thread in (self._commit_and_claim, self._wait_for_wakeups):
            threading.Thread(target=self._run_then_stop_loop, args=(thread,), daemon=True).start()
        self._loop.run_forever()
        if self._failure:
            raise self._failure

    def _run_then_stop_loop(self, work: Callable[[], None]) -> None:
        try:
            work()
        except ClaimLost:
            pass
        except BaseException as error:
            self._failure = error
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _room(self) -> int:
        return self._table.rows - len(self._steps)

    def _is_worn_out(self) -> bool:
        return self._tasks_left <= 0 or memory.needs_recycling(self._registration.config.max_memory)

    def _begin(self, attempts: list[Attempt]) -> None:
        self._tasks_left -= len(attempts)
        self._steps.update(claimed := list(map(_AsyncStep, attempts)))
        self._loop.call_soon_threadsafe(self._start, claimed)

    def _cancel(self, step: _AsyncStep) -> None:
        self._loop.call_soon_threadsafe(step.interrupt, ClaimLost(), True)

    def _start(self, claimed: list[_AsyncStep]) -> None:
        for step in claimed:
            step.keep_alive = self._loop.create_task(self._run(step))
        self._started.set()

    async def _run(self, step: _AsyncStep) -> None:
        attempt = step.attempt
        if not attempt.has_code:
            self._ended.put((step, await asyncio.to_thread(execute.run, attempt)))
            return
        if self._owner or (attempt.claim.name, attempt.node.step) in self._isolated:
            self._ended.put((step, attempt.commit(outcome="unstarted", alone=True)))
            return
        current.set(attempt)
        _step.set(step)
        step.row, step.task = self._free.pop(), step.keep_alive
        attempt.on_exclusive = lambda: self._table.update(step.row, exclusive=True)
        self._table.add(step.row, attempt.node.step, attempt.claim, attempt.time_limit)
        self._output.running.add(attempt)
        step.stalls = self._stalls
        with isolate_context() or nullcontext():
            try:
                commit = execute.succeed(attempt, await self._call_with_time_limits(step))
            except BaseException as error:
                commit = execute.fail(attempt, self._excuse_timeout(step, error))
        self._table.remove(step.row)
        self._free.append(step.row)
        if self._owner is step:
            self._draining = True  # the supervisor starts a new process
        self._ended.put((step, commit))

    async def _call_with_time_limits(self, step: _AsyncStep) -> object:
        attempt = step.attempt
        limits = {True: attempt.time_limit, False: attempt.soft_time_limit}

        def on_time(final: bool, credited: float = 0) -> None:
            # The time for which other steps have blocked the loop is not this one's.
            if owed := max(0, round(self._stalls - step.stalls - credited, 3)):
                timers.append(self._loop.call_later(owed, on_time, final, credited + owed))
                self._table.update(step.row, extra_seconds=owed * final)
                return
            error = time_limit_error(attempt.node.step, limits[final] or 0, soft=not final)
            step.interrupt(error, final=final)

        timers = [self._loop.call_later(at, on_time, final) for final, at in limits.items() if at]
        try:
            return await _TurnTracker(execute.call(attempt), step, self)
        finally:
            step.task = None
            for timer in timers:
                timer.cancel()
            if step.interrupted:
                await self._stop_leftovers(step)
            if step.outcome:
                raise step.outcome from None

    def begin_turn(self, step: _AsyncStep) -> float:
        if not self._owner:
            self._state.restore()  # so that it is not blamed for what a thread has changed
        self._table.running = step.row
        return time.perf_counter()

    def end_turn(self, step: _AsyncStep, began: float, *, last: bool) -> None:
        """Count a long turn as a stall, and move a step that has changed the process."""
        if os.getpid() != self._pid:  # a fork, which is about to end
            return
        self._table.running = NOBODY
        if (took := time.perf_counter() - began) > _LONG_TURN:
            self._stalls, step.stalls = self._stalls + took, step.stalls + took
        if self._owner or not self._state.is_changed() or self._take_process(step):
            return
        self._state.restore()
        if not last:
            self._move_to_own_process(step, "the process")

    def _on_change(self, what: str) -> None:
        """Stop a step that is about to change the process under the others."""
        attempt = current.get()
        step = next((x for x in list(self._steps) if x.attempt is attempt and x.task), None)
        if not step or os.getpid() != self._pid or self._take_process(step):
            return
        # A variable that it sets in its own turn is left to `end_turn`: the turn may be its last.
        if what == "its folder" or threading.current_thread() is not threading.main_thread():
            raise self._move_to_own_process(step, what)

    def _take_process(self, step: _AsyncStep) -> bool:
        """Give the process to a step if it is alone in it. Later, it will always run alone."""
        self._isolated.add((step.attempt.claim.name, step.attempt.node.step))
        if self._output.running == {step.attempt}:
            self._owner = step
        return self._owner is step

    def _move_to_own_process(self, step: _AsyncStep, what: str) -> EndAttempt:
        attempt = step.attempt
        reason = f"it changes {what}, so it starts again in a process of its own"
        ending = EndAttempt(outcome="interrupted", reason=reason, alone=True)
        if not step.outcome:
            attempt.log.add("info", f"{attempt.node.step}: {reason}")
            step.outcome, step.interrupted = ending, True
            self._loop.call_soon_threadsafe(lambda: step.task and step.task.cancel())
        return ending

    def _excuse_timeout(self, step: _AsyncStep, error: BaseException) -> BaseException:
        """A timeout of a step's own costs it no retry if another step had blocked the loop."""
        timed_out = "Timeout" in type(error).__name__ or isinstance(error, TimeLimitExceeded)
        if not timed_out or step.interrupted or self._stalls - step.stalls < _LONG_STALL:
            return error
        reason = "it timed out while another step blocked the event loop"
        return EndAttempt(outcome="interrupted", reason=reason, suspect=2)

    async def _stop_leftovers(self, step: _AsyncStep) -> None:
        """Stop an interrupted step's subprocesses. If they or its threads stay, wait to be killed."""
        if pids := step.pids():
            await asyncio.to_thread(processes.stop_trees, pids)
        for _ in range(10):
            others = {pid for other in list(self._steps) for pid in other.pids()}
            orphans = {child.pid for child in processes.children(since=step.began)} - others
            if not orphans and not step.threads:
                return
            await asyncio.sleep(0.1)
        self._table.set_phase(step.row, STOPPED)
        await asyncio.sleep(3600)  # the supervisor kills this process long before

    def _report_blocker(self, *_: object) -> None:
        """A signal handler runs in the context of the code that it interrupts, so that is the step."""
        step = _step.get()
        self._table.blocker = step.row if step else NOBODY
        # If the loop is not blocked after all, it will run this and clear the answer.
        self._loop.call_soon_threadsafe(setattr, self._table, "blocker", NOBODY)
