"""What `delay()` returns: Celery's `AsyncResult`, which can also be awaited for and streamed."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, Any

from celery import exceptions
from celery.result import AsyncResult

from duly.celery import kombu_json
from duly.celery.engine import Engine
from duly.ledger import RunRecord, values
from duly.ledger.updates import Ended, Missed, Progress, Published, Text, Update

__all__ = ["Ended", "Missed", "Progress", "Published", "RunResult", "Text", "Update"]

if TYPE_CHECKING:
    _AsyncResult = AsyncResult[Any]
else:
    _AsyncResult = AsyncResult


class RunResult(_AsyncResult):
    """A run's `AsyncResult`, which can also be awaited and streamed."""

    backend: Any  # the one in backend.py

    async def aget(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        """`get()`, for a coroutine. Cancelling it ends the wait, and leaves the run alone."""
        result: Any = self
        if result._cache is None:
            record = await self._engine.ledger.async_runs.wait(self.id, timeout)
            if _needs_no_reads(record):
                result._maybe_set_cache(self.backend.ready_meta(record))
            else:
                result._maybe_set_cache(await asyncio.to_thread(self.backend.ready_meta, record))
        return result.maybe_throw(propagate)

    def stream(
        self, *, after: str | None = None, timeout: float | None = None
    ) -> Generator[Update, None, None]:
        """Yield the run's updates as they come, from its first, or from the one `after` an id.

        The last is `Ended`. `timeout` is the longest wait for the next one, in seconds. An unknown
        run or a wrong `after` raises at the first iteration.

        Updates leave a worker every 50 ms, or 200 ms from an async step, and a crash loses those that
        have not. A model's text comes in pieces only if some run of the same flow or job has been
        streamed in the last week, so the very first may give it whole.
        """
        with _celery_timeout():
            yield from self._engine.ledger.updates.stream(self.id, after, timeout)

    async def astream(
        self, *, after: str | None = None, timeout: float | None = None
    ) -> AsyncGenerator[Update, None]:
        """`stream()`, for a coroutine."""
        updates = self._engine.ledger.updates.astream(self.id, after, timeout)
        with _celery_timeout():
            async with aclosing(updates):
                async for update in updates:
                    yield update

    @property
    def _engine(self) -> Engine:
        engine: Engine = self.backend.current_engine()
        return engine


def _needs_no_reads(record: RunRecord) -> bool:
    value = record["output"] if record["state"] == "succeeded" else record.get("error", "null")
    is_plain = values.is_in_place(value) and kombu_json.MARK not in value.encode()
    return "ended" in record and is_plain


@contextmanager
def _celery_timeout() -> Iterator[None]:
    """Raise what `get()` does, so that one `except` serves both."""
    try:
        yield
    except TimeoutError as error:
        raise exceptions.TimeoutError(str(error)) from None
