"""Function flows that have begun in this process, and wait in its memory for their next results.

Each runs in a thread of its own, which is only a stack to wait on: it takes turns with the executor,
and the two never run at once. Any executor may get a function's next turn. One that has the function
here gives it just the new results, and any other replays it from its start.

An exception is the only way to end a waiting thread, and would run the function's `finally` blocks.
So a function that is no longer needed just goes on waiting, and its executor is replaced once it
holds too many.
"""

import hashlib
import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple, NoReturn

from duly import limits
from duly.errors import UsageError
from duly.graph import Graph
from duly.ledger.records import CallRecord, Claim, FunctionState, ResultRecord
from duly.ledger.work import Commit

_MOST_REFUSALS = 100  # then a function that catches them all is left waiting


class Result(NamedTuple):
    record: ResultRecord
    position: int  # among the function's results
    text: bytes  # the output or the error, as JSON


@dataclass(slots=True)
class Call:
    name: str  # for people
    digest: str  # of its steps, and of all their arguments
    graph: Graph
    input: bytes
    load: Callable[[bytes], Any]  # gives the output its type

    number: int = -1
    frame: str = ""
    since: int = 0
    is_recorded: bool = False
    result: Result | None = None
    on_end: Callable[[], object] | None = None


class Discarded(BaseException):
    """Ends a waiting function, in a process that has too many and cannot be replaced."""


class LiveFunction:
    """The first half of its methods is for the executor, and the second for the function's thread."""

    def __init__(self, code: object, claim: Claim, state: FunctionState) -> None:
        self.code, self.claim, self.state = code, claim, state  # the last two of the latest turn
        self.context, self.ready_queue = copy_context(), ""
        self.turn = ""  # the token of the latest turn that was taken here
        self.now = state["began"]
        self.made = self.position = 0  # how many calls it has made, and results it has been given
        self.results: deque[Result] = deque()  # to be given to it
        self.last: ResultRecord | None = None
        self.records: dict[int, CallRecord] = {}  # of the calls that it has yet to make again
        self.differing: list[tuple[Call, CallRecord]] = []
        self.unreadable: tuple[Call, Exception] | None = None  # its output no longer fits its type
        self.open: dict[int, Call] = {}
        self.unawaited: dict[int, object] = {}  # weak references to the coroutines of new calls
        self.dropped: Call | None = None  # an async call that it has thrown away
        self._frames, self._repeats = set[str](), Counter[str]()  # the second by digest
        # These two are kept until the ledger is known to have them.
        self.unrecorded: dict[int, Call] = {}
        self.cancels: list[str] = []
        self.patches: dict[str, bool] = {}
        self.outcome: tuple[Any, BaseException | None] | None = None
        self.thread_id = self._since = self._refusals = 0
        self._go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._start: Callable[[], None] | None = None

    def begin(self, body: Callable[[], object]) -> None:
        self._start = lambda: self.context.run(self._run, body)

    def resume(self) -> None:
        """Let it run until it has ended, has used up its results, or has strayed from its records."""
        start, self._start = self._start, None
        _in_a_thread(start) if start else self._go.put(None)
        while True:
            try:  # an exception from another thread, as at a time limit, ends no wait
                return self._paused.get(timeout=0.5)
            except queue.Empty:
                pass

    def discard(self) -> None:
        self._refusals = 1
        self._go.put(None)

    def expect(self, records: dict[int, CallRecord]) -> None:
        self.records = records
        self._frames.update(record["frame"] for record in records.values())

    def check(self, call: Call) -> None:
        """Compare a call with its record, or else note that it needs one."""
        record = self.records.pop(call.number, None)
        call.is_recorded = record is not None
        if record is None:
            call.frame = call.frame or self._new_frame(call.digest)
            self.unrecorded[call.number] = call
            return
        call.frame = record["frame"]
        if record["digest"] != call.digest:
            self.differing.append((call, record))

    def _new_frame(self, digest: str) -> str:
        """A step's key and its child's id come from its frame, which so goes by what is called.

        If it went by the call's number, a retry that makes other calls would give one of them the
        effects that were recorded for another.
        """
        while True:
            self._repeats[digest] += 1
            place = f"{self.claim.address} {digest} {self._repeats[digest]}".encode()
            frame = hashlib.blake2b(place, digest_size=8).hexdigest() + "/"
            if frame not in self._frames:
                return frame

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier turn has been at this point of the function."""
        return bool(self.state["turn"]) and self.position <= self.state["seen"]

    @property
    def is_muted(self) -> bool:
        """Whether what it logs and publishes is dropped, because that has been sent before."""
        return self.is_replaying or bool(self._refusals)

    @cached_property
    def random(self) -> Random:
        return Random(f"{self.claim.key} {self.state['began']}")

    def _run(self, body: Callable[[], object]) -> None:
        self.thread_id = threading.get_ident()
        try:
            value = body()
            self._refuse_if_dropped()
            self.outcome = value, None
        except BaseException as error:
            self.outcome = None, error
        self._paused.put(None)

    def make(self, call: Call) -> Call:
        if threading.get_ident() != self.thread_id:
            raise UsageError(
                f"{self.claim.name} has called {call.name} from a thread, whose timing no replay "
                "could repeat. Use asyncio.gather in an async function, or perform a group."
            )
        self._refuse_if_discarded()
        self._refuse_if_dropped()
        limits.FUNCTION_CALLS.check(self.made + 1, f"This run of {self.claim.name}")
        call.number, call.since, self.made = self.made, self._since, self.made + 1
        self.open[call.number] = call
        self.check(call)
        return call

    def _refuse_if_dropped(self) -> None:
        if self.dropped:
            raise UsageError(
                f"{self.claim.name} has not awaited {self.dropped.name}, so that has not run. Await "
                "it in an async function, or use perform()."
            )

    def cancel(self, call: Call) -> None:
        if self.open.pop(call.number, None):
            self.unrecorded.pop(call.number, None)
            if call.is_recorded and not self.is_replaying:
                self.cancels.append(call.frame)

    def take_result(self) -> None:
        """Wait for the next result, and give it to its call. None is given after a stray call."""
        while self.differing or not self.results or self.results[0].record["call"] >= self.made:
            self._pause()
        result = self.results.popleft()
        self.last = record = result.record
        self.position, self.now = self.position + 1, max(self.now, record["at"])
        self._since = max(self._since, record.get("generation", 0))
        if call := self.open.pop(record["call"], None):
            call.result = result
            if call.on_end:
                call.on_end()

    def halt(self, call: Call, error: Exception) -> NoReturn:
        """Go no further. If the error were raised, the function could take it for the call's own."""
        self.unreadable = call, error
        while True:
            self._pause()

    def _pause(self) -> None:
        self._refuse_if_discarded()
        self._paused.put(None)
        self._go.get()

    def _refuse_if_discarded(self) -> None:
        if self._refusals > _MOST_REFUSALS:
            threading.Event().wait()
        if self._refusals:
            self._refusals += 1
            raise Discarded


class LiveFunctions:
    """One executor's. A function is taken out for its turn, so a turn that is cut short ends it."""

    def __init__(self) -> None:
        self._waiting: dict[str, LiveFunction] = {}  # by run, from the longest idle
        self._unwanted: deque[LiveFunction] = deque()
        self.is_full = False

    def take(self, claim: Claim) -> LiveFunction | None:
        return self._waiting.pop(claim.run, None)

    def keep(self, function: LiveFunction) -> None:
        if other := self.take(function.claim):
            self._unwanted.append(other)
        self._waiting[function.claim.run] = function
        self._count()

    def give_up(self, function: LiveFunction) -> None:
        if function.thread_id and not function.outcome:
            self._unwanted.append(function)
            self._count()

    def give_up_all(self) -> None:
        while self._waiting:
            self.give_up(self._waiting.popitem()[1])

    def _count(self) -> None:
        count, most = len(self._waiting) + len(self._unwanted), limits.WAITING_FUNCTIONS.value
        self.is_full = count >= most
        # Only a pool inside the worker's own process gets so far, since nothing can replace that.
        if count > 2 * most:
            oldest = self._unwanted.popleft() if self._unwanted else None
            oldest = oldest or self._waiting.pop(next(iter(list(self._waiting))), None)
            if oldest:
                oldest.discard()

    def next_turn(self, claim: Claim, commit: Commit, quick: Mapping[str, bool]) -> Claim | None:
        """Make up a claim for the turn that a step's commit will lead to, if that is certain."""
        function, report = self._waiting.get(claim.run), commit.report
        if not (function and claim.called_by and function.ready_queue in quick):
            return None
        is_plain = report["outcome"] == "done" and not commit.fields and "state" not in report
        if not is_plain or "value" not in report or claim.called_by[0] != function.turn:
            return None
        if len(function.open) != 1 or not all(x.is_recorded for x in function.open.values()):
            return None
        (call,), seen = function.open.values(), function.position
        if not claim.address.startswith(call.frame):
            return None
        report["at"] = claim.called_by[1]
        result = ResultRecord(call=call.number, at=report["at"], output=report["value"])
        if generation := function.state["generation"]:
            result["generation"] = generation
        state = function.state.copy()
        state["turn"], state["calls"], state["latest"] = function.turn, function.made, result
        state["seen"], state["results"], state["ahead"] = seen, seen + 1, True
        return function.claim._replace(input="null", function_state=state)


# Starting a thread costs more than a whole turn does, so those whose functions have ended are reused.
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def _in_a_thread(work: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(inbox,), name="function flow", daemon=True)
        Context().run(thread.start)  # or it would belong to the present attempt for good
    inbox.put(work)


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
