"""The executor for sync steps: it runs one at a time, and commits and claims in one round trip."""

import asyncio
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextvars import copy_context
from functools import cache
from typing import TypeVar

from duly.ledger import keys
from duly.ledger.work import Claim, ClaimLost, Commit
from duly.runtime import memory, processes
from duly.runtime.attempt import Attempt, ExecutorContext
from duly.runtime.failures import overrun
from duly.runtime.output import Output
from duly.runtime.process_state import ProcessState, own_scopes
from duly.runtime.status_table import STOPPED, STOPPING, StatusTable

# A step earns a point for each run under QUICK seconds, and loses more for a slower one. With PROOF
# points it is claimed many at a time, so that their commits share a round trip and an fsync.
QUICK, PROOF = 0.0005, 16
# A crash repeats a batch's finished steps, so a batch is sized for this long, and cut at four times it.
BATCH, BATCH_SECONDS = 100, 0.005
# A run keeps its executor for this many round trips or seconds. Then older work goes first.
STREAK, STREAK_SECONDS = 16, 1.0
REPORTER_SECONDS = 0.05

T = TypeVar("T")
_lane = cache(keys.lane)


class _Leave(BaseException):
    """Raised by SIGTERM in an executor that is waiting for work."""


class Executor:
    def __init__(self, context: ExecutorContext, table: StatusTable, output: Output) -> None:
        self._context, self._table, self._output = context, table, output
        self._limits = _Limits(table)
        self._claims: deque[Claim] = deque()
        self._commits: deque[Commit] = deque()
        self._attempt: Attempt | None = None
        self._talking = threading.Lock()
        self._busy = threading.Event()
        self._points: dict[str, float] = {}
        self._quick: dict[str, bool] = {}
        self._draining = self._idle = False
        self._unchecked = 0.0  # seconds of steps since the last look at what they have used up

    def serve(self) -> None:
        """Work until SIGTERM, then finish the step in hand."""
        signal.signal(signal.SIGTERM, self._on_term)
        signal.signal(signal.SIGUSR2, self._limits.on_stop)
        signal.signal(signal.SIGALRM, self._limits.on_alarm)
        self._state = ProcessState()
        self._context.after_code = self._after_code
        threading.Thread(target=self._reporter, name="reporter", daemon=True).start()
        try:
            self._work()
        except (_Leave, ClaimLost):
            self._idle = False

    def _work(self) -> None:
        streak, streak_began, dry, room = 0, 0.0, False, BATCH
        while not self._draining:
            streak, now = streak + 1, time.monotonic()
            if streak > STREAK or now - streak_began > STREAK_SECONDS or dry:
                streak, streak_began = 0, now
            if dry:
                self._busy.clear()
            with self._talking:
                self._idle = dry
                if self._draining:
                    break
                claims = self._context.client.exchange(
                    list(_empty(self._commits)),
                    room=room,
                    quick=self._quick,
                    streak=streak > 0,
                    wait=dry,
                )
                self._idle = False
            if dry and claims:
                streak_began = time.monotonic()
            waited, dry = dry, not claims
            self._table.keep_up(dry or self._context.client.caught_up)
            if waited and claims:
                self._state.restore()  # a thread that a step has left may have changed it meanwhile
            self._claims.extend(claims)
            if claims and not self._busy.is_set():
                self._busy.set()
            room = self._run_batch() or room
        self._idle = False
        if self._commits:
            with self._talking:
                self._context.client.exchange(list(_empty(self._commits)))

    def _run_batch(self) -> int:
        """Run the claims in hand. Return how many such steps the next batch has time for."""
        began, count, took = time.perf_counter(), 0, 0.0
        for claim in _empty(self._claims):
            self._commits.append(self._run(claim))
            count, took = count + 1, time.perf_counter() - began
            if took > 4 * BATCH_SECONDS or self._draining:
                self._commits.extend(self._hand_back())
        processes.reap()
        self._unchecked += took
        if self._unchecked > BATCH_SECONDS:
            self._unchecked = 0.0
            if memory.is_worn():
                self._draining = True  # a new process takes its place
        return count and max(1, min(BATCH, int(count * BATCH_SECONDS / took)))

    def _hand_back(self) -> list[Commit]:
        claims = _empty(self._claims)
        return [Commit(c.run, c.address, c.attempt, outcome="unstarted") for c in claims]

    def _run(self, claim: Claim) -> Commit:
        began = time.perf_counter()
        if not isinstance(attempt := Attempt.of(self._context, claim), Attempt):
            return attempt
        self._attempt = attempt
        if not attempt.has_code:
            commit = attempt.run(asyncio.run)
        else:
            attempt.on_guarded, self._limits.attempt = self._guard, attempt
            self._output.running.add(attempt)
            self._table.add(0, attempt.node.step, claim, attempt.time_limit)
            commit = copy_context().run(self._in_own_scopes, attempt)
            if self._limits.stopped:
                self._await_kill(attempt, commit)
            self._table.leave(0)
        self._attempt = None
        self._learn(attempt, time.perf_counter() - began)
        return commit

    def _in_own_scopes(self, attempt: Attempt) -> Commit:
        if (scope := own_scopes()) is None:
            return attempt.run(asyncio.run, self._limits)
        with scope:
            return attempt.run(asyncio.run, self._limits)

    def _after_code(self, attempt: Attempt) -> None:
        # Its code may remember having set the process up, as a cached function does, and would not
        # do so again. So only a new process is right for the next step.
        if self._state.restore():
            self._draining = True
        self._output.finish(attempt)

    def _await_kill(self, attempt: Attempt, commit: Commit) -> None:
        """A stopped step may have left threads, so its process dies before its locks are freed."""
        last_lines = {name: commit[name] for name in ("lines", "offset") if name in commit}
        self._talking.acquire()
        commits = [attempt.commit(**last_lines), *_empty(self._commits), *self._hand_back()]
        self._context.client.exchange(commits)
        self._table.set_phase(0, STOPPED)
        threading.Event().wait()

    def _guard(self) -> None:
        self._table.amend(0, guarded=True)

    def _learn(self, attempt: Attempt, seconds: float) -> None:
        lane = _lane(attempt.node.queue, attempt.node.step)
        if seconds <= QUICK and lane in self._quick and self._points[lane] == 2 * PROOF:
            return  # a claim that must not be in a batch never is, whatever its lane
        change = 1 if seconds <= QUICK else -2 * seconds / QUICK
        points = self._points[lane] = max(0, min(2 * PROOF, self._points.get(lane, 0) + change))
        if points >= PROOF and not attempt.claim.guarded:
            self._quick[lane] = True
        else:
            self._quick.pop(lane, None)

    def _reporter(self) -> None:
        """While a step is slow, send its log, and hand back whatever is stuck behind it."""
        while self._busy.wait():
            before = self._attempt
            time.sleep(REPORTER_SECONDS)
            attempt = self._attempt
            if attempt is None or attempt is not before:
                continue
            with self._talking:
                if attempt is not self._attempt:
                    continue
                news = attempt.news()
                unstarted = self._hand_back()
                if commits := [*([news] if news else []), *_empty(self._commits), *unstarted]:
                    try:
                        self._context.client.exchange(commits)
                    except ClaimLost:
                        return  # the supervisor hears the same, and ends this process

    def _on_term(self, *_: object) -> None:
        self._draining = True
        if self._idle:
            raise _Leave


class _Limits:
    """Surrounds a step's code, and raises in it at its soft limit, or when it is told to stop."""

    attempt: Attempt

    def __init__(self, table: StatusTable) -> None:
        self._table = table
        self._inside = self._overran = self.stopped = False
        self._began = 0.0

    def __enter__(self) -> None:
        self._inside, self._overran = True, False
        if soft := self.attempt.soft_time_limit:
            self._began = time.time()
            signal.setitimer(signal.ITIMER_REAL, soft)

    def __exit__(self, *_: object) -> None:
        self._inside = False
        signal.setitimer(signal.ITIMER_REAL, 0)  # its soft limit, or an alarm of its own
        if self._overran:  # it has had its say
            processes.stop_trees(child.pid for child in processes.children(since=self._began))

    def on_alarm(self, *_: object) -> None:
        if self._inside and not self.stopped:
            self._overran = True
            raise overrun(self.attempt.node.step, self.attempt.soft_time_limit or 0, soft=True)

    def on_stop(self, *_: object) -> None:
        """Its processes go first: `subprocess.run` answers an exception with SIGKILL."""
        if self._inside and not self.stopped and self._table.phase(0) == STOPPING:
            self.stopped = self.attempt.is_stopping = True
            processes.stop_trees(child.pid for child in processes.children())
            raise ClaimLost


def _empty(queue: deque[T]) -> Iterator[T]:
    """Take items for as long as there are any. Two threads may do so at once."""
    while queue:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item
