"""Stores the events of concurrent requests in one round trip, and so with one fsync.

An event that finds no write under way is written at once. Those that come during a write wait for
it, and go together in the next.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from copy import copy

from duly.errors import Unavailable
from duly.ledger import Link
from duly.ledger.arrivals import Answer, Arrival, Arrivals

_PATIENCE = 3  # seconds of an outage, well within what senders wait for an answer
_MOST_WAITING = 4096


class Intake:
    def __init__(self, link: Link) -> None:
        hasty = copy(link)
        hasty.patience = _PATIENCE
        self._arrivals = Arrivals(hasty)
        self._thread = ThreadPoolExecutor(1, "intake")  # one, so that order is kept
        self._waiting: list[tuple[Arrival, asyncio.Future[Answer]]] = []
        self._writer: asyncio.Task[None] | None = None

    async def admit(self, arrival: Arrival) -> Answer:
        """Return once the event is stored."""
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable("The ledger is not keeping up.")
        answer = asyncio.Future[Answer]()
        self._waiting.append((arrival, answer))
        self._writer = self._writer or asyncio.create_task(self._write())
        return (await answer).checked()

    async def _write(self) -> None:
        loop, waiting = asyncio.get_running_loop(), self._waiting
        try:
            while waiting:
                arrivals = [arrival for arrival, _ in waiting]
                answers = await loop.run_in_executor(
                    self._thread, self._arrivals.admit_some, arrivals
                )
                for (_, future), answer in zip(waiting, answers, strict=False):
                    if not future.done():
                        future.set_result(answer)
                del waiting[: len(answers)]
        except Exception as error:  # all of them: none may overtake one that was refused
            for _, future in waiting:
                if not future.done():
                    future.set_exception(error)
            waiting.clear()
        finally:
            self._writer = None
