"""The executor for async steps: hundreds share one event loop, each with its own time limits.

The loop only runs steps. A reporter thread talks to the ledger, and a third waits for the wake-ups.
"""

import asyncio
import gc
import os
import queue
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

from duly.ledger.work import ClaimLost, Commit
from duly.runtime import memory, processes
from duly.runtime.attempt import Attempt, ExecutorContext, Pause, current
from duly.runtime.failures import overrun
from duly.runtime.output import Output
from duly.runtime.process_state import ProcessState, own_scopes
from duly.runtime.status_table import NOBODY, STOPPED, StatusTable

MOST_STEPS = 1000
_BATCH, _THREADS, _NEWS_SECONDS = 250, 64, 0.2
_LONG_TURN = 0.05  # seconds for which a step has the loop, from which on the others are owed them
_LONG_STALL = 0.5  # owed to a step, from which on a timeout inside it may not be its own fault


@dataclass(eq=False)
class _AsyncStep:
    """An attempt on the loop, and what it has started outside it."""

    attempt: Attempt
    row: int = -1
    host: asyncio.Task[None] | None = None  # the loop itself holds tasks only weakly
    task: asyncio.Task[None] | None = None  # the same, while it may be interrupted
    warning: BaseException | None = None  # to raise inside it, in place of the next cancellation
    outcome: BaseException | None = None  # how it has ended, whatever it does from now on
    interrupted: bool = False
    stalls: float = 0  # the loop's long turns that were before its time, or its own
    began: float = field(default_factory=time.time)
    subprocesses: list[asyncio.SubprocessTransport] = field(default_factory=list)
    threads: set[object] = field(default_factory=set)

    def interrupt(self, error: BaseException, final: bool) -> None:
        if self.task and not self.outcome:
            self.interrupted, self.attempt.is_stopping = True, final
            self.outcome, self.warning = (error, None) if final else (None, error)
            self.task.cancel()

    def pids(self) -> list[int]:
        return [each.get_pid() for each in self.subprocesses if each.get_returncode() is None]


_step: ContextVar[_AsyncStep | None] = ContextVar("duly_async_step", default=None)


class _Loop(asyncio.SelectorEventLoop):
    """Notes which step starts each subprocess and thread, since cancelling it stops neither."""

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        return _note(await super().subprocess_exec(*args, **kwargs))

    async def subprocess_shell(self, *args: Any, **kwargs: Any) -> Any:
        return _note(await super().subprocess_shell(*args, **kwargs))

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        if executor is not None or (step := _step.get()) is None:
            return super().run_in_executor(executor, func, *args)

        def watched() -> Any:
            step.threads.add(watched)
            try:
                return func(*args)
            finally:
                step.threads.discard(watched)

        return super().run_in_executor(None, watched)


def _note(started: tuple[asyncio.SubprocessTransport, Any]) -> Any:
    if step := _step.get():
        step.subprocesses.append(started[0])
    return started


class _Watched:
    """Awaits a step's coroutine, and shows each of its turns on the status table in case it crashes.

    The cancellation at its soft limit becomes the soft limit's error.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], step: _AsyncStep, host: "LoopExecutor"):
        self._coroutine, self._step, self._host = coroutine, step, host

    def __await__(self) -> Generator[Any, None, Any]:
        coroutine, step, host, thrown = self._coroutine, self._step, self._host, None
        while True:
            began, last = host.begin_turn(step), True
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
                last = False
            except StopIteration as end:
                return end.value
            finally:
                host.end_turn(step, began, last=last)
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error
                if step.task and step.warning and isinstance(error, asyncio.CancelledError):
                    step.task.uncancel()
                    thrown, step.warning = step.warning, None


class LoopExecutor:
    def __init__(self, context: ExecutorContext, table: StatusTable, output: Output) -> None:
        self._context, self._table, self._output = context, table, output
        self._pid = os.getpid()
        self._stalls = 0.0  # seconds that all long turns have taken
        self._isolated: set[tuple[str, str]] = set()  # flows' steps that have changed the process
        self._owner: _AsyncStep | None = None  # one of those, while it has the process to itself
        self._loop = _Loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self._free = list(reversed(range(table.rows)))
        self._steps: set[_AsyncStep] = set()  # the reporter's: all that it has not reported
        self._ended: queue.SimpleQueue[tuple[_AsyncStep, Commit] | None] = queue.SimpleQueue()
        self._wants_work, self._started = threading.Event(), threading.Event()
        self._draining = False
        self._failure: BaseException | None = None

    def serve(self) -> None:
        """Work until SIGTERM, then finish the steps in hand."""
        signal.signal(signal.SIGTERM, self._on_term)
        signal.signal(signal.SIGUSR2, self._name_the_blocker)
        gc.set_threshold(50_000)  # by default a fifth of a model call goes on looking for cycles
        asyncio.set_event_loop(self._loop)
        self._state = ProcessState(self._on_change)
        self._context.after_code = self._output.finish
        self._started.set()
        for thread in (self._reporter, self._listen):
            threading.Thread(target=self._or_stop, args=(thread,), daemon=True).start()
        self._loop.run_forever()
        if self._failure:
            raise self._failure

    def _or_stop(self, work: Callable[[], None]) -> None:
        try:
            work()
        except ClaimLost:
            pass
        except BaseException as error:
            self._failure = error
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _listen(self) -> None:
        while self._wants_work.wait():
            self._context.client.await_wakeup()
            self._wants_work.clear()
            self._ended.put(None)

    def _reporter(self) -> None:
        client, more, unreadable = self._context.client, True, list[Commit]()
        while self._steps or unreadable or not self._draining:
            messages = self._take_ended(0 if more else _NEWS_SECONDS if self._steps else None)
            ended = [message for message in messages if message]
            for step, _ in ended:
                self._steps.remove(step)
            news = [*unreadable, *filter(None, (step.attempt.news() for step in self._steps))]
            # A blocked loop starts nothing, and must not go on collecting claims.
            wanted = self._started.is_set() and not self._draining
            room = min(_BATCH, self._table.rows - len(self._steps)) if wanted else 0
            if not (ended or news or self._steps or room):
                more = not self._draining and self._started.wait(_NEWS_SECONDS)
                continue
            claims = client.exchange(
                [*news, *(commit for _, commit in ended)],
                room=room,
                quick="all",
                woken=None in messages,
                holding=lambda: [step.attempt.claim.entry for step in self._steps],
            )
            attempts = [Attempt.of(self._context, claim) for claim in claims]
            unreadable = [x for x in attempts if not isinstance(x, Attempt)]
            arrivals = [_AsyncStep(x) for x in attempts if isinstance(x, Attempt)]
            if ended and not self._steps and memory.is_worn():
                self._draining = True  # a new process takes its place
            self._steps.update(arrivals)
            if arrivals:
                self._started.clear()
                self._loop.call_soon_threadsafe(self._start, arrivals)
                self._started.wait(_NEWS_SECONDS)
            self._stop_cancelled(set(client.cancelling))
            more = bool(unreadable) or (bool(claims) and len(claims) == room)
            if room and not more:
                self._wants_work.set()

    def _take_ended(self, timeout: float | None) -> list[tuple[_AsyncStep, Commit] | None]:
        messages = []
        try:
            messages.append(self._ended.get(timeout=timeout))
            while len(messages) < _BATCH:
                messages.append(self._ended.get_nowait())
        except queue.Empty:
            pass
        return messages

    def _stop_cancelled(self, runs: set[str]) -> None:
        for step in self._steps if runs else ():
            if step.attempt.claim.run in runs and not step.attempt.claim.cleanup:
                self._loop.call_soon_threadsafe(step.interrupt, ClaimLost(), True)

    def _start(self, arrivals: list[_AsyncStep]) -> None:
        for step in arrivals:
            step.host = self._loop.create_task(self._host(step))
        self._started.set()

    async def _host(self, step: _AsyncStep) -> None:
        attempt = step.attempt
        if not attempt.has_code:
            self._ended.put((step, await asyncio.to_thread(attempt.run, asyncio.run)))
            return
        if self._owner or (attempt.claim.name, attempt.node.step) in self._isolated:
            self._ended.put((step, attempt.commit(outcome="unstarted", alone=True)))
            return
        current.set(attempt)
        _step.set(step)
        step.row, step.task = self._free.pop(), step.host
        attempt.on_guarded = lambda: self._table.amend(step.row, guarded=True)
        self._table.add(step.row, attempt.node.step, attempt.claim, attempt.time_limit)
        self._output.running.add(attempt)
        step.stalls = self._stalls
        with own_scopes() or nullcontext():
            try:
                commit = attempt.succeed(await self._limited(step))
            except BaseException as error:
                commit = attempt.fail(self._excused(step, error))
        self._table.leave(step.row)
        self._free.append(step.row)
        self._draining |= self._owner is step  # a new process takes its place
        self._ended.put((step, commit))

    async def _limited(self, step: _AsyncStep) -> Any:
        attempt = step.attempt
        limits = {True: attempt.time_limit, False: attempt.soft_time_limit}

        def on_time(final: bool, credited: float = 0) -> None:
            # The time for which other steps have blocked the loop is not this one's.
            if owed := max(0, round(self._stalls - step.stalls - credited, 3)):
                timers.append(self._loop.call_later(owed, on_time, final, credited + owed))
                self._table.amend(step.row, later=owed * final)
                return
            error = overrun(attempt.node.step, limits[final] or 0, soft=not final)
            step.interrupt(error, final=final)

        timers = [self._loop.call_later(at, on_time, final) for final, at in limits.items() if at]
        try:
            return await _Watched(attempt.begin(), step, self)
        finally:
            step.task = None
            for timer in timers:
                timer.cancel()
            if step.interrupted:
                await self._clear_up(step)
            if step.outcome:
                raise step.outcome from None

    def begin_turn(self, step: _AsyncStep) -> float:
        if not self._owner:
            self._state.restore()  # what a thread or another task has changed is not its doing
        self._table.running = step.row
        return time.perf_counter()

    def end_turn(self, step: _AsyncStep, began: float, *, last: bool) -> None:
        if os.getpid() != self._pid:  # a fork, which is about to end
            return
        self._table.running = NOBODY
        if (took := time.perf_counter() - began) > _LONG_TURN:
            self._stalls, step.stalls = self._stalls + took, step.stalls + took
        if self._owner or not self._state.is_changed() or self._gets_the_process(step):
            return
        self._state.restore()
        if not last:
            self._send_away(step, "the process")

    def _on_change(self, what: str) -> None:
        """Stop a step that is about to change the process under the others."""
        attempt = current.get()
        step = next((x for x in list(self._steps) if x.attempt is attempt and x.task), None)
        if not step or os.getpid() != self._pid or self._gets_the_process(step):
            return
        # In its own turn, a variable can wait: the step may end before any other goes on.
        if what == "its folder" or threading.current_thread() is not threading.main_thread():
            raise self._send_away(step, what)

    def _gets_the_process(self, step: _AsyncStep) -> bool:
        """Leave the process to a step that is alone in it. Its later runs will have their own."""
        self._isolated.add((step.attempt.claim.name, step.attempt.node.step))
        if self._output.running == {step.attempt}:
            self._owner = step
        return self._owner is step

    def _send_away(self, step: _AsyncStep, what: str) -> Pause:
        attempt = step.attempt
        reason = f"it changes {what}, so it starts again in a process of its own"
        pause = Pause(outcome="interrupted", reason=reason, alone=True)
        if not step.outcome:
            attempt.log.add("info", f"{attempt.node.step}: {reason}")
            step.outcome, step.interrupted = pause, True
            self._loop.call_soon_threadsafe(lambda: step.task and step.task.cancel())
        return pause

    def _excused(self, step: _AsyncStep, error: BaseException) -> BaseException:
        """A timeout of a step's own costs it no retry if another step had blocked the loop."""
        timed_out = "Timeout" in type(error).__name__ or isinstance(error, TimeLimitExceeded)
        if not timed_out or step.interrupted or self._stalls - step.stalls < _LONG_STALL:
            return error
        reason = "it timed out while another step blocked the event loop"
        return Pause(outcome="interrupted", reason=reason, suspect=2)

    async def _clear_up(self, step: _AsyncStep) -> None:
        """End what an interrupted step has left running. If that cannot be done, nor can it end."""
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

    def _name_the_blocker(self, *_: object) -> None:
        """A signal handler runs in the context of the code that it interrupts."""
        step = _step.get()
        self._table.blocker = step.row if step else NOBODY
        # A step that was merely taking its turn is cleared when the loop comes round.
        self._loop.call_soon_threadsafe(setattr, self._table, "blocker", NOBODY)

    def _on_term(self, *_: object) -> None:
        self._draining = True
        self._ended.put(None)
