"""Stores the events of concurrent requests in one round trip and one fsync (group commit).

An event that finds no write under way is written at once. Those that come during a write wait for
it, and go together in the next.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from copy import copy

from duly.errors import Unavailable
from duly.hooks.event_log import AdmitResult, EventLog, IncomingEvent
from duly.ledger import Connection

_OUTAGE_SECONDS = 3  # how long to wait for the ledger: well within what senders wait for a reply
_MOST_WAITING = 4096


class BatchWriter:
    def __init__(self, connection: Connection) -> None:
        impatient = copy(connection)
        impatient.retry_for = _OUTAGE_SECONDS
        self._log = EventLog(impatient)
        self._thread = ThreadPoolExecutor(1, "batch-writer")  # one, so that order is kept
        self._waiting: list[tuple[IncomingEvent, asyncio.Future[AdmitResult]]] = []
        self._task: asyncio.Task[None] | None = None

    async def admit(self, event: IncomingEvent) -> AdmitResult:
        """Return once the event is stored."""
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable("The ledger is not keeping up.")
        result = asyncio.Future[AdmitResult]()
        self._waiting.append((event, result))
        self._task = self._task or asyncio.create_task(self._write())
        return (await result).or_raise()

    async def _write(self) -> None:
        loop, waiting = asyncio.get_running_loop(), self._waiting
        try:
            while waiting:
                batch = [event for event, _ in waiting]
                results = await loop.run_in_executor(self._thread, self._log.admit_some, batch)
                for (_, future), result in zip(waiting, results, strict=False):
                    if not future.done():
                        future.set_result(result)
                del waiting[: len(results)]
        except Exception as error:  # fail them all, so that none is stored ahead of a failed one
            for _, future in waiting:
                if not future.done():
                    future.set_exception(error)
            waiting.clear()
        finally:
            self._task = None
