"""Shared memory on which an executor shows what it is running, one step to a seat.

The warden reads it to enforce limits, and the worker to answer `celery inspect active`.
"""

import math
import mmap
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from duly.ledger.work import Claim

NOBODY, SILENT = -1, -2
# What a seat's first byte says of its step. It is set last, and cleared first.
RUNNING, STOPPING, STOPPED = 1, 2, 3

_HEADER = struct.Struct("iiiid")  # `pid`, seats ever used, `blocker`, `running`, `behind_since`
_SEAT = struct.Struct("dd?H")  # time limit, deadline, guarded, length of the JSON that follows
_SEAT_BYTES = 4096


@dataclass
class Sitting:
    seat: int
    step: str
    claim: Claim
    limit: float
    deadline: float  # on time.monotonic(), which all of a host's processes share
    guarded: bool
    phase: int

    @property
    def age(self) -> float:
        return time.monotonic() - (self.deadline - self.limit)


class Board:
    def __init__(self, seats: int) -> None:
        self.seats = seats
        self._memory = mmap.mmap(-1, (seats + 1) * _SEAT_BYTES)
        self._header = memoryview(self._memory)[: _HEADER.size].cast("i")
        self._behind = memoryview(self._memory)[: _HEADER.size].cast("d")

    def open(self) -> None:
        for seat in range(self._header[1]):
            self.leave(seat)
        _HEADER.pack_into(self._memory, 0, 0, 0, SILENT, NOBODY, math.inf)

    @property
    def pid(self) -> int:
        """The executor's process, or 0 while the board has none."""
        return self._header[0]

    @pid.setter
    def pid(self, pid: int) -> None:
        self._header[0] = pid

    @property
    def blocker(self) -> int:
        """A loop's answer when asked what blocks it: a seat, NOBODY, or still SILENT."""
        return self._header[2]

    @blocker.setter
    def blocker(self, seat: int) -> None:
        self._header[2] = seat

    @property
    def running(self) -> int:
        """The seat whose coroutine has the loop, or NOBODY. Its tasks and threads do not show."""
        return self._header[3]

    @running.setter
    def running(self, seat: int) -> None:
        self._header[3] = seat

    @property
    def behind_since(self) -> float:
        """Since when it has left work waiting, on time.monotonic(); infinity if it has not."""
        return self._behind[-1]

    def keep_up(self, caught_up: bool) -> None:
        self._behind[-1] = math.inf if caught_up else min(self._behind[-1], time.monotonic())

    def sit(self, seat: int, step: str, claim: Claim, limit: float) -> None:
        start = (seat + 1) * _SEAT_BYTES
        text = to_json([step, claim[:6], claim[7:]])  # all but the input
        deadline = time.monotonic() + limit
        data = _SEAT.pack(limit, deadline, claim.guarded, len(text)) + text
        self._memory[start + 1 : start + 1 + len(data)] = data
        self._memory[start] = RUNNING
        if seat >= self._header[1]:
            self._header[1] = seat + 1

    def phase(self, seat: int) -> int:
        return self._memory[(seat + 1) * _SEAT_BYTES]

    def set_phase(self, seat: int, phase: int) -> None:
        self._memory[(seat + 1) * _SEAT_BYTES] = phase

    def amend(self, seat: int, *, guarded: bool = False, later: float = 0) -> None:
        start = (seat + 1) * _SEAT_BYTES + 1
        limit, deadline, was_guarded, length = _SEAT.unpack_from(self._memory, start)
        self._memory[start : start + _SEAT.size] = _SEAT.pack(
            limit, deadline + later, guarded or was_guarded, length
        )

    def leave(self, seat: int) -> None:
        self._memory[(seat + 1) * _SEAT_BYTES] = 0

    def has_stopped_step(self) -> bool:
        """Whether a step has done all that it can to stop, and waits for its process to be killed."""
        return (
            STOPPED in self._memory[_SEAT_BYTES : (self._header[1] + 1) * _SEAT_BYTES : _SEAT_BYTES]
        )

    def earliest_deadline(self) -> float | None:
        starts = (seat * _SEAT_BYTES for seat in range(1, self._header[1] + 1))
        taken = (start for start in starts if self._memory[start])
        return min((_SEAT.unpack_from(self._memory, start + 1)[1] for start in taken), default=None)

    def sittings(self) -> Iterator[Sitting]:
        """Yield the running steps. Only a stopped executor's board is sure to hold still."""
        for seat in range(self._header[1]):
            start = (seat + 1) * _SEAT_BYTES
            if self._memory[start]:
                limit, deadline, guarded, length = _SEAT.unpack_from(self._memory, start + 1)
                text = self._memory[start + 1 + _SEAT.size : start + 1 + _SEAT.size + length]
                try:
                    step, before, after = from_json(text)
                    claim = Claim._make([*before, "", *after])
                except (ValueError, TypeError):  # read in the middle of a write
                    continue
                yield Sitting(seat, step, claim, limit, deadline, guarded, self._memory[start])
