"""The executor for async steps: hundreds share one event loop, each with its own time limits.

The loop only runs steps. A courier thread talks to the ledger, and a third waits for the bells.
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

from duly.ledger.work import Claim, Commit, Dismissed
from duly.runtime import memory, processes
from duly.runtime.attempt import Attempt, Pause, Shift, current
from duly.runtime.board import NOBODY, STOPPED, Board
from duly.runtime.failures import overrun
from duly.runtime.output import Output
from duly.runtime.process_state import ProcessState, own_scopes

SEATS = 1000
_BATCH, _THREADS, _NEWS_SECONDS = 250, 64, 0.2
_LONG_TURN = 0.05  # seconds for which a step has the loop, from which on the others are owed them
_LONG_STALL = 0.5  # owed to a step, from which on a timeout inside it may not be its own fault


@dataclass(eq=False)
class _Guest:
    """An attempt on the loop, and what it has started outside it."""

    attempt: Attempt
    seat: int = -1
    host: asyncio.Task[None] | None = None  # the loop itself holds tasks only weakly
    task: asyncio.Task[None] | None = None  # the same, while it may be interrupted
    warning: BaseException | None = None  # to raise inside it, in place of the next cancellation
    verdict: BaseException | None = None  # how it has ended, whatever it does from now on
    interrupted: bool = False
    stalls: float = 0  # the loop's long turns that were before its time, or its own
    began: float = field(default_factory=time.time)
    subprocesses: list[asyncio.SubprocessTransport] = field(default_factory=list)
    threads: set[object] = field(default_factory=set)

    def interrupt(self, error: BaseException, final: bool) -> None:
        if self.task and not self.verdict:
            self.interrupted = True
            self.verdict, self.warning = (error, None) if final else (None, error)
            self.task.cancel()

    def pids(self) -> list[int]:
        return [each.get_pid() for each in self.subprocesses if each.get_returncode() is None]


_guest: ContextVar[_Guest | None] = ContextVar("duly_guest", default=None)


class _Loop(asyncio.SelectorEventLoop):
    """Notes which step starts each subprocess and thread, since cancelling it stops neither."""

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        return _note(await super().subprocess_exec(*args, **kwargs))

    async def subprocess_shell(self, *args: Any, **kwargs: Any) -> Any:
        return _note(await super().subprocess_shell(*args, **kwargs))

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        if executor is not None or (guest := _guest.get()) is None:
            return super().run_in_executor(executor, func, *args)

        def watched() -> Any:
            guest.threads.add(watched)
            try:
                return func(*args)
            finally:
                guest.threads.discard(watched)

        return super().run_in_executor(None, watched)


def _note(started: tuple[asyncio.SubprocessTransport, Any]) -> Any:
    if guest := _guest.get():
        guest.subprocesses.append(started[0])
    return started


class _Watched:
    """Awaits a step's coroutine, and shows each of its turns on the board in case it crashes.

    The cancellation at its soft limit becomes the soft limit's error.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], guest: _Guest, host: "LoopExecutor"):
        self._coroutine, self._guest, self._host = coroutine, guest, host

    def __await__(self) -> Generator[Any, None, Any]:
        coroutine, guest, host, thrown = self._coroutine, self._guest, self._host, None
        while True:
            began, last = host.begin_turn(guest), True
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
                last = False
            except StopIteration as end:
                return end.value
            finally:
                host.end_turn(guest, began, last=last)
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error
                if guest.task and guest.warning and isinstance(error, asyncio.CancelledError):
                    guest.task.uncancel()
                    thrown, guest.warning = guest.warning, None


class LoopExecutor:
    def __init__(self, shift: Shift, board: Board, output: Output) -> None:
        self._shift, self._board, self._output = shift, board, output
        self._pid = os.getpid()
        self._stalls = 0.0  # seconds that all long turns have taken
        self._loners: set[tuple[str, str]] = set()  # flows' steps that have changed the process
        self._loop = _Loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self._free = list(reversed(range(board.seats)))
        self._guests: set[_Guest] = set()  # the courier's: all that it has not reported
        self._mail: queue.SimpleQueue[tuple[_Guest, Commit] | None] = queue.SimpleQueue()
        self._hungry, self._seated = threading.Event(), threading.Event()
        self._draining = False
        self._failure: BaseException | None = None

    def serve(self) -> None:
        """Work until SIGTERM, then finish the steps in hand."""
        signal.signal(signal.SIGTERM, self._on_term)
        signal.signal(signal.SIGUSR2, self._name_the_blocker)
        gc.set_threshold(50_000)  # by default a fifth of a model call goes on looking for cycles
        asyncio.set_event_loop(self._loop)
        self._state = ProcessState(self._shift.program.packages(), self._on_change)
        self._shift.after_code = self._output.finish
        self._seated.set()
        for thread in (self._courier, self._listen):
            threading.Thread(target=self._or_stop, args=(thread,), daemon=True).start()
        self._loop.run_forever()
        if self._failure:
            raise self._failure

    def _or_stop(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Dismissed:
            pass
        except BaseException as error:
            self._failure = error
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _listen(self) -> None:
        while self._hungry.wait():
            self._shift.desk.await_bell()
            self._hungry.clear()
            self._mail.put(None)

    def _courier(self) -> None:
        desk, more = self._shift.desk, True
        while self._guests or not self._draining:
            letters = self._letters(0 if more else _NEWS_SECONDS if self._guests else None)
            ended = [letter for letter in letters if letter]
            for guest, _ in ended:
                self._guests.remove(guest)
            news = [news for guest in self._guests if (news := guest.attempt.news())]
            # A blocked loop seats nobody, and must not go on collecting claims.
            wanted = self._seated.is_set() and not self._draining
            room = min(_BATCH, self._board.seats - len(self._guests)) if wanted else 0
            if not (ended or news or self._guests or room):
                more = not self._draining and self._seated.wait(_NEWS_SECONDS)
                continue
            claims = desk.exchange(
                [*news, *(commit for _, commit in ended)],
                room=room,
                quick="all",
                woken=None in letters,
                holding=lambda: [guest.attempt.claim.entry for guest in self._guests],
            )
            arrivals = self._guests_for(claims)
            if ended and not self._guests and memory.is_worn():
                self._draining = True  # a new process takes its place
            self._guests.update(arrivals)
            if arrivals:
                self._seated.clear()
                self._loop.call_soon_threadsafe(self._seat, arrivals)
                self._seated.wait(_NEWS_SECONDS)
            self._stop_cancelled(set(desk.cancelling))
            more = bool(claims) and len(claims) == room
            if room and not more:
                self._hungry.set()

    def _guests_for(self, claims: list[Claim]) -> list[_Guest]:
        """Return those that can run here, and report on the others."""
        attempts = [
            Commit(x.run, x.address, x.attempt, outcome="unstarted", alone=True)
            if self._loners and self._is_loner(x)
            else Attempt.of(self._shift, x)
            for x in claims
        ]
        if commits := [x for x in attempts if not isinstance(x, Attempt)]:
            held = [*claims, *(guest.attempt.claim for guest in self._guests)]
            self._shift.desk.exchange(commits, holding=lambda: [claim.entry for claim in held])
        return [_Guest(x) for x in attempts if isinstance(x, Attempt)]

    def _is_loner(self, claim: Claim) -> bool:
        node = self._shift.ledger.graphs.load(claim.graph).positions[claim.number].node
        return (claim.name, node.step) in self._loners

    def _letters(self, timeout: float | None) -> list[tuple[_Guest, Commit] | None]:
        letters = []
        try:
            letters.append(self._mail.get(timeout=timeout))
            while len(letters) < _BATCH:
                letters.append(self._mail.get_nowait())
        except queue.Empty:
            pass
        return letters

    def _stop_cancelled(self, runs: set[str]) -> None:
        for guest in self._guests if runs else ():
            if guest.attempt.claim.run in runs and not guest.attempt.claim.cleanup:
                self._loop.call_soon_threadsafe(guest.interrupt, Dismissed(), True)

    def _seat(self, arrivals: list[_Guest]) -> None:
        for guest in arrivals:
            guest.host = self._loop.create_task(self._host(guest))
        self._seated.set()

    async def _host(self, guest: _Guest) -> None:
        attempt = guest.attempt
        if not attempt.has_code:
            self._mail.put((guest, await asyncio.to_thread(attempt.run, asyncio.run)))
            return
        current.set(attempt)
        _guest.set(guest)
        guest.seat, guest.task = self._free.pop(), guest.host
        attempt.on_guarded = lambda: self._board.amend(guest.seat, guarded=True)
        self._board.sit(guest.seat, attempt.node.step, attempt.claim, attempt.time_limit)
        self._output.running.add(attempt)
        guest.stalls = self._stalls
        with own_scopes() or nullcontext():
            try:
                commit = attempt.succeed(await self._limited(guest))
            except BaseException as error:
                commit = attempt.fail(self._excused(guest, error))
        self._board.leave(guest.seat)
        self._free.append(guest.seat)
        self._mail.put((guest, commit))

    async def _limited(self, guest: _Guest) -> Any:
        attempt = guest.attempt
        limits = {True: attempt.time_limit, False: attempt.soft_time_limit}

        def on_time(final: bool, credited: float = 0) -> None:
            # The time for which other steps have blocked the loop is not this one's.
            if owed := max(0, round(self._stalls - guest.stalls - credited, 3)):
                timers.append(self._loop.call_later(owed, on_time, final, credited + owed))
                self._board.amend(guest.seat, later=owed * final)
                return
            error = overrun(attempt.node.step, limits[final] or 0, soft=not final)
            guest.interrupt(error, final=final)

        timers = [self._loop.call_later(at, on_time, final) for final, at in limits.items() if at]
        try:
            return await _Watched(attempt.begin(), guest, self)
        finally:
            guest.task = None
            for timer in timers:
                timer.cancel()
            if guest.interrupted:
                await self._clear_up(guest)
            if guest.verdict:
                raise guest.verdict from None

    def begin_turn(self, guest: _Guest) -> float:
        self._state.restore()  # what a thread or another task has changed is not this step's doing
        self._board.running = guest.seat
        return time.perf_counter()

    def end_turn(self, guest: _Guest, began: float, *, last: bool) -> None:
        if os.getpid() != self._pid:  # a fork, which is about to end
            return
        self._board.running = NOBODY
        if (took := time.perf_counter() - began) > _LONG_TURN:
            self._stalls, guest.stalls = self._stalls + took, guest.stalls + took
        if (changed := self._state.restore()) and not last:
            self._send_away(guest, changed)

    def _on_change(self, what: str) -> None:
        """Stop a step that is about to change the process for all the others."""
        attempt = current.get()
        guest = next((x for x in list(self._guests) if x.attempt is attempt and x.task), None)
        if guest and os.getpid() == self._pid:
            raise self._send_away(guest, what)

    def _send_away(self, guest: _Guest, what: str) -> Pause:
        attempt = guest.attempt
        self._loners.add((attempt.claim.name, attempt.node.step))
        reason = f"it changes {what}, so it starts again in a process of its own"
        pause = Pause(outcome="interrupted", reason=reason, alone=True)
        if not guest.verdict:
            attempt.log.add("info", f"{attempt.node.step}: {reason}")
            guest.verdict, guest.interrupted = pause, True
            self._loop.call_soon_threadsafe(lambda: guest.task and guest.task.cancel())
        return pause

    def _excused(self, guest: _Guest, error: BaseException) -> BaseException:
        """A timeout of a step's own costs it no retry if another step had blocked the loop."""
        timed_out = "Timeout" in type(error).__name__ or isinstance(error, TimeLimitExceeded)
        if not timed_out or guest.interrupted or self._stalls - guest.stalls < _LONG_STALL:
            return error
        reason = "it timed out while another step blocked the event loop"
        return Pause(outcome="interrupted", reason=reason, suspect=2)

    async def _clear_up(self, guest: _Guest) -> None:
        """End what an interrupted step has left running. If that cannot be done, nor can it end."""
        if pids := guest.pids():
            await asyncio.to_thread(processes.stop_trees, pids)
        for _ in range(10):
            others = {pid for other in list(self._guests) for pid in other.pids()}
            strays = {child.pid for child in processes.children(since=guest.began)} - others
            if not strays and not guest.threads:
                return
            await asyncio.sleep(0.1)
        self._board.set_phase(guest.seat, STOPPED)
        await asyncio.sleep(3600)  # the warden kills this process long before

    def _name_the_blocker(self, *_: object) -> None:
        """A signal handler runs in the context of the code that it interrupts."""
        guest = _guest.get()
        self._board.blocker = guest.seat if guest else NOBODY
        # A step that was merely taking its turn is cleared when the loop comes round.
        self._loop.call_soon_threadsafe(setattr, self._board, "blocker", NOBODY)

    def _on_term(self, *_: object) -> None:
        self._draining = True
        self._mail.put(None)
