"""Starting runs and waiting for them, for coroutines. No call has a thread of its own."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

from duly.errors import Unavailable
from duly.ledger import keys
from duly.ledger.batcher import Batcher
from duly.ledger.connection import Command, Connection
from duly.ledger.records import RunRecord
from duly.ledger.runs import Runs, Submission, read_run
from duly.ledger.subscriber import Subscriber

_READ_SECONDS = 1  # a read may take this long, even if its caller's timeout is shorter


class AsyncRuns:
    def __init__(self, connection: Connection, runs: Runs) -> None:
        self._db, self._runs = connection.address.db, runs
        self.subscriber = Subscriber(connection)
        # Two batchers, so that a write which waits for room on a full server holds up no read.
        self.submit = Batcher[Submission, str](runs.submit_many)
        self._call = Batcher[Command, Any](connection.pipeline)

    async def call(self, command: Command, deadline: float) -> Any:
        """Send a command that is safe to repeat. Raise Unavailable if `deadline` passes first."""
        try:
            async with asyncio.timeout(max(deadline - time.monotonic(), _READ_SECONDS)):
                return await self._call(command)
        except TimeoutError:
            raise Unavailable("Redis has not answered in time.") from None

    async def get(self, run: str, deadline: float) -> RunRecord:
        text = await self.call(("HGET", keys.RUN + run, "run"), deadline)
        return read_run(run, text) if text else await asyncio.to_thread(self._runs.get, run)

    async def wait(self, run: str, timeout: float | None = None) -> RunRecord:
        """Return a run's record once it has ended, or as it stands after `timeout` seconds."""
        deadline = deadline_of(timeout)
        record = await self.get(run, deadline)
        with self.subscriber.alisten(keys.done(run, self._db)) as woken:
            while "ended" not in record and (left := deadline - time.monotonic()) > 0:
                await woken(left)
                with suppress(Unavailable):  # the run outlives an outage, and so does the wait
                    record = await self.get(run, deadline)
        return record


def deadline_of(timeout: float | None) -> float:
    return time.monotonic() + (1e9 if timeout is None or math.isinf(timeout) else timeout)
