"""The event loop of an async function flow. Nothing wakes it but the recorded results of its calls.

It runs until nothing is ready, and only then takes one result. So `gather`, `wait` and `as_completed`
see the same order in every replay. Its timers are calls too, which makes `asyncio.sleep` and
`asyncio.timeout` durable.
"""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NoReturn

from duly.celery.functions import calls
from duly.celery.registry import RegisteredStep
from duly.errors import UsageError
from duly.worker.live_functions import Call, LiveFunction

StepCall = Callable[[RegisteredStep, tuple[Any, ...], dict[str, Any]], Call]


class _Future(asyncio.Future[Any]):
    """Sets go by hashes, and the usual one is an address in memory, which differs in a replay."""

    def __init__(self, loop: "FunctionLoop") -> None:
        self._hash = loop.next_hash()
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._hash


class _Task(asyncio.Task[Any]):
    def __init__(self, coroutine: Any, loop: "FunctionLoop", **options: Any) -> None:
        self._hash = loop.next_hash()
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self) -> int:
        return self._hash


def _set_of(items: Iterable[object] = ()) -> set[Any]:
    """Stands in for `set` in asyncio.tasks, where `as_completed` starts coroutines in a set's order."""
    if isinstance(loop := asyncio._get_running_loop(), FunctionLoop):
        items = [loop.create_task(x) if asyncio.iscoroutine(x) else x for x in dict.fromkeys(items)]
    return set(items)


class FunctionLoop(asyncio.BaseEventLoop):
    def __init__(
        self, function: LiveFunction, timer: Callable[[float], Call], step_call: StepCall
    ) -> None:
        super().__init__()
        self.set_debug(False)
        self._function, self._timer, self._step_call = function, timer, step_call
        self._handles: deque[asyncio.Handle] = deque()
        self._timers: dict[int, Call] = {}  # by the id of each one's handle
        self._tasks: dict[asyncio.Task[Any], None] = {}
        # Each run counts from a number of its own, since asyncio has all loops' tasks in one set.
        self._hash = zlib.crc32(function.claim.key.encode())
        vars(asyncio.tasks)["set"] = _set_of

    def run(self, main: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine. As in `asyncio.run`, the tasks that it leaves are then cancelled."""
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(main)
            self._run_while(lambda: not task.done())
            for other in list(self._tasks):
                other.cancel()
            self._run_while(lambda: bool(self._tasks))
            return task.result()
        finally:
            # If they were left to the collector, their `finally` blocks would run outside the flow.
            for other in list(self._tasks):
                with suppress(BaseException):
                    other.get_coro().close()
            asyncio._set_running_loop(None)
            self.close()

    def _run_while(self, goes_on: Callable[[], bool]) -> None:
        while goes_on():
            if self._handles:
                if not (handle := self._handles.popleft()).cancelled():
                    handle._run()
                    # Those that it has kept may rightly never start, if their task is cancelled.
                    self._function.unawaited.clear()
            elif self._function.open:
                self.take_result()
            else:
                raise UsageError(
                    f"{self._function.claim.name} awaits something that none of its calls can end, "
                    "such as an event that no task sets."
                )

    def take_result(self) -> None:
        asyncio._set_running_loop(None)  # in a green pool, other functions share this thread
        try:
            self._function.take_result()
        finally:
            asyncio._set_running_loop(self)

    def future_of(self, call: Call) -> asyncio.Future[Any]:
        """Make a call. Cancelling its future cancels it."""
        future = self.create_future()

        def on_end() -> None:
            if not future.done():
                future.set_result(None)

        call.on_end = on_end
        self._function.make(call)
        future.add_done_callback(lambda _: self._function.cancel(call))
        return future

    def next_hash(self) -> int:
        self._hash += 1
        return self._hash

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(self)

    def create_task(self, coro: object, **options: object) -> asyncio.Task[Any]:
        self._tasks[task := _Task(coro, self, **options)] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def time(self) -> float:
        return (self._function.now - self._function.state["began"]) / 1000

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        self._handles.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        call = self._timers[id(handle)] = self._timer(when - self.time())
        call.on_end = partial(self._on_time, handle)
        self._function.make(call)
        return handle

    def _on_time(self, handle: asyncio.TimerHandle) -> None:
        del self._timers[id(handle)]
        self._handles.append(handle)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if call := self._timers.pop(id(handle), None):
            self._function.cancel(call)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """`asyncio.to_thread(step, ...)` is how a sync step runs beside others."""
        kwargs: dict[str, object] = {}
        if isinstance(func, partial):
            func, args, kwargs = func.func, (*func.args, *args), func.keywords
        if isinstance(getattr(func, "__self__", None), Context):
            func, args = args[0], args[1:]
        if not isinstance(func, RegisteredStep):
            self._refuse()
        return self.create_task(self.outcome_of(self._step_call(func, args, kwargs)))

    async def outcome_of(self, call: Call) -> Any:
        await self.future_of(call)
        return calls.outcome(call)

    def call_exception_handler(self, context: dict[str, object]) -> None:
        """Report only a callback's error. A call's failure is on record, retrieved or not."""
        if "handle" in context:
            super().call_exception_handler(context)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"{self._function.claim.name} is replayed, so it cannot use threads, sockets or "
            "processes itself. Do that in a step."
        )

    call_soon_threadsafe = add_reader = add_writer = sock_connect = _refuse  # type: ignore[assignment]
    create_connection = subprocess_exec = subprocess_shell = _refuse
