"""What a run tells its callers as it goes: progress, published values and a model's text.

They are fields of the run's hash, so they are backed up, archived and deleted with it.
lua/lib/updates.lua writes them. The run counts them in `updates` and `progressed`.

    update:N          [P, update]: the Nth value or piece of text, which came after the Pth progress
    update:progress   a list of [entry, N, P, update as JSON]: the latest progress of each step

So "N.P" names an update and orders it among all others. A run's end is "N.P.G", for its Gth end.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json, to_json

from duly.errors import Full, InvalidValue, Unavailable
from duly.ledger import keys
from duly.ledger.async_runs import AsyncRuns, deadline_of
from duly.ledger.connection import Command, Connection
from duly.ledger.history import History
from duly.ledger.records import Address, RunRecord, State, parent_of
from duly.ledger.runs import Runs

_PAGE = 100
_STREAMED_SECONDS = 7 * 86_400


@dataclass(frozen=True, kw_only=True)
class _Update:
    id: str  # give it as `after`, to go on from here


@dataclass(frozen=True, kw_only=True)
class _OfStep(_Update):
    run: str  # the one that is streamed, or a child run of it
    step: str
    address: Address  # tells the branches and items of one step apart
    attempt: int


@dataclass(frozen=True, kw_only=True)
class Progress(_OfStep):
    kind: Literal["progress"] = "progress"
    done: float
    total: float | None
    note: str


@dataclass(frozen=True, kw_only=True)
class Published(_OfStep):
    kind: Literal["value"] = "value"
    value: Any


@dataclass(frozen=True, kw_only=True)
class Text(_OfStep):
    kind: Literal["text"] = "text"
    text: str
    offset: int  # how many characters of its reply came before it; 0 begins a new reply


@dataclass(frozen=True, kw_only=True)
class Missed(_Update):
    """Stands for updates that were dropped, for newer ones, before this reader came to them."""

    kind: Literal["missed"] = "missed"


@dataclass(frozen=True, kw_only=True)
class Ended(_Update):
    kind: Literal["end"] = "end"
    state: State


Update = Progress | Published | Text | Missed | Ended
"""What `RunResult.stream()` yields."""
_KINDS: dict[str, type[Update]] = {x.kind: x for x in (Progress, Published, Text, Missed)}


class Updates:
    def __init__(
        self, connection: Connection, runs: Runs, history: History, async_runs: AsyncRuns
    ) -> None:
        self._connection, self._runs, self._history = connection, runs, history
        self._async = async_runs

    def stream(
        self, run: str, after: str | None = None, timeout: float | None = None
    ) -> Generator[Update, None, None]:
        """Yield the updates that follow `after`, up to the run's end.

        Raise TimeoutError if none comes for `timeout` seconds. An outage only delays them.
        """
        cursor = _Cursor(run, after, timeout)
        with suppress(Full):
            self._connection.call(*mark_streamed(self._runs.get(run)))
        with self._async.subscriber.listen(*self._channels(run)) as woken:
            while not cursor.has_ended:
                found: list[Update] = []
                with suppress(Unavailable):
                    fields = self._connection.call(*cursor.command())
                    found = cursor.take(fields if fields[0] else self._archived(cursor))
                yield from found
                if not cursor.has_ended and (left := cursor.wait(found)):
                    woken(left)

    async def astream(
        self, run: str, after: str | None = None, timeout: float | None = None
    ) -> AsyncGenerator[Update, None]:
        cursor = _Cursor(run, after, timeout)
        with suppress(Full):
            record = await self._async.get(run, cursor.deadline)
            await self._async.call(mark_streamed(record), cursor.deadline)
        with self._async.subscriber.alisten(*self._channels(run)) as woken:
            while not cursor.has_ended:
                found: list[Update] = []
                with suppress(Unavailable):
                    fields = await self._async.call(cursor.command(), cursor.deadline)
                    found = cursor.take(
                        fields if fields[0] else await asyncio.to_thread(self._archived, cursor)
                    )
                for update in found:
                    yield update
                if not cursor.has_ended and (left := cursor.wait(found)):
                    await woken(left)

    def latest(self, run: RunRecord, count: int) -> list[Update]:
        """Return about the last `count` updates that a run has had, without waiting for more."""
        if "ended" not in run:
            with suppress(Full):
                self._connection.call(*mark_streamed(run))
        first = max(run.get("trimmed", 0), run.get("updates", 0) - count)
        cursor, found = _Cursor(run["id"], f"{first}.0", None), list[Update]()
        for _ in range(0, count, _PAGE):
            fields = self._connection.call(*cursor.command())
            found += (page := cursor.take(fields if fields[0] else self._archived(cursor)))
            if not page or cursor.has_ended:
                break
        return found

    def is_streamed(self, run: str) -> bool:
        """Whether any run of the same flow or job, or of a parent's, has lately been streamed.

        It goes by the name, since a step often starts before its own run's reader has come.
        """
        names = []
        while run and (record := self._runs.find(run)):
            names.append(keys.STREAMED + record["name"])
            run = parent_of(record)
        return bool(names and self._connection.call("EXISTS", *names))

    def _channels(self, run: str) -> tuple[str, str]:
        db = self._connection.address.db
        return keys.done(run, db), keys.updated(run, db)

    def _archived(self, cursor: "_Cursor") -> list[bytes | None]:
        record, names = self._runs.get(cursor.run), cursor.names()
        found = self._history.fields(cursor.run, "update", names)  # type: ignore[call-overload]
        return [to_json(record), *(to_json(found[x]) if x in found else None for x in names)]


def mark_streamed(run: RunRecord) -> Command:
    return "SET", keys.STREAMED + run["name"], 1, "EX", _STREAMED_SECONDS


class _Cursor:
    """How far one reader has come."""

    def __init__(self, run: str, after: str | None, timeout: float | None) -> None:
        self.run, self._after, self._timeout = run, after, timeout
        if not (
            parts := re.fullmatch(r"(\d{1,15})\.(\d{1,15})(?:\.(\d{1,9}))?", str(after or 0.0))
        ):
            raise self._refusal()
        self._updates, self._progressed, self._ends = map(int, parts.groups(0))
        self.has_ended = False
        self.deadline = deadline_of(timeout)

    def names(self) -> list[str]:
        return ["progress", *map(str, range(self._updates + 1, self._updates + 1 + _PAGE))]

    def command(self) -> Command:
        return "HMGET", keys.RUN + self.run, "run", *(f"update:{x}" for x in self.names())

    def take(self, fields: Sequence[Any]) -> list[Update]:
        """Return what is new in the reply to `command`, and move past it."""
        record: RunRecord = from_json(fields[0])
        count, progressed = record.get("updates", 0), record.get("progressed", 0)
        if self._updates > count or self._progressed > progressed:
            raise self._refusal()
        if self._updates < record.get("trimmed", 0):
            self._updates = record["trimmed"]
            return [Missed(id=self._id)]
        last = min(count, self._updates + _PAGE)
        stored = enumerate(fields[2 : 2 + last - self._updates], self._updates + 1)
        rows: list[tuple[Any, ...]] = [
            (number, *(from_json(text) if text else (0, {"kind": "missed"})))
            for number, text in stored
        ]
        rows += [
            (number, order, from_json(text))
            for _, number, order, text in from_json(fields[1] or "[]")
            if order > self._progressed and number <= last
        ]
        found: list[Update] = []
        for number, order, update in sorted(rows, key=lambda row: row[:2]):
            self._updates = max(self._updates, number)
            self._progressed = max(self._progressed, order)
            if update["kind"] == "missed" and found and found[-1].kind == "missed":
                found.pop()
            found.append(_KINDS[update["kind"]](id=self._id, **update))
        if last == count and "ended" in record:
            self.has_ended, ends = True, record.get("generation", 0) + 1
            if ends != self._ends:
                found.append(Ended(id=f"{count}.{progressed}.{ends}", state=record["state"]))
        return found

    def wait(self, found: list[Update]) -> float:
        """Return how long to wait before the next read, now that the reader has had these."""
        if found:
            self.deadline = deadline_of(self._timeout)
            return 0
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"Run {self.run} has had no update for {self._timeout} seconds.")
        return left

    @property
    def _id(self) -> str:
        return f"{self._updates}.{self._progressed}"

    def _refusal(self) -> InvalidValue:
        return InvalidValue(
            f"after={self._after!a:.60} is not the id of an update of run {self.run}. Leave it "
            "out to read from the start."
        )
