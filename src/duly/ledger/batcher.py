"""Lets coroutines use the ledger's blocking connection: one thread sends for them all, in batches.

It belongs to no event loop. So any number of loops can share it, and one that closes leaves no
connection behind. Calls that are made during one round trip share the next, and so its fsync.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_BATCH, _IDLE_SECONDS = 1000, 10


class Batcher(Generic[Item, Result]):
    def __init__(self, work: Callable[[list[Item]], Sequence[Result | Exception]]) -> None:
        """`work` returns a result or an error for each item. If it raises, that is the error of all."""
        self._work = work
        self._by_process: dict[int, _Queue[Item, Result]] = {}  # a fork has none of the threads

    async def __call__(self, item: Item) -> Result:
        """If this is cancelled before its batch has begun, the item is left out."""
        future = Future[Result]()
        queue = self._by_process.get(pid := os.getpid()) or self._by_process.setdefault(
            pid, _Queue()
        )
        with queue.changed:
            if not queue.is_served:
                threading.Thread(target=self._serve, args=[queue], name="duly", daemon=True).start()
                queue.is_served = True
            queue.waiting.append((item, future))
            queue.changed.notify()
        return await asyncio.wrap_future(future)

    def _serve(self, queue: "_Queue[Item, Result]") -> None:
        while True:
            with queue.changed:
                if not queue.changed.wait_for(lambda: queue.waiting, _IDLE_SECONDS):
                    queue.is_served = False
                    return
                batch = [queue.waiting.popleft() for _ in range(min(len(queue.waiting), _BATCH))]
            self._answer([x for x in batch if x[1].set_running_or_notify_cancel()])

    def _answer(self, batch: list[tuple[Item, "Future[Result]"]]) -> None:
        try:
            results = self._work([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


class _Queue(Generic[Item, Result]):
    def __init__(self) -> None:
        self.waiting = deque[tuple[Item, Future[Result]]]()
        self.changed = threading.Condition()
        self.is_served = False
