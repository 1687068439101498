"""Shared memory on which an executor shows what it is running, one step to a row.

The supervisor reads it to enforce limits, and the worker to answer `celery inspect active`.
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
# What a row's first byte says of its step. It is set last, and cleared first.
RUNNING, STOPPING, STOPPED = 1, 2, 3

_HEADER = struct.Struct("iiiid")  # `pid`, rows ever used, `blocker`, `running`, `behind_since`
_ROW = struct.Struct("dd?H")  # time limit, deadline, guarded, length of the JSON that follows
_ROW_BYTES = 4096


@dataclass
class RunningStep:
    row: int
    step: str
    claim: Claim
    limit: float
    deadline: float  # on time.monotonic(), which all of a host's processes share
    guarded: bool
    phase: int

    @property
    def age(self) -> float:
        return time.monotonic() - (self.deadline - self.limit)


class StatusTable:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._memory = mmap.mmap(-1, (rows + 1) * _ROW_BYTES)
        self._header = memoryview(self._memory)[: _HEADER.size].cast("i")
        self._behind = memoryview(self._memory)[: _HEADER.size].cast("d")

    def open(self) -> None:
        for row in range(self._header[1]):
            self.leave(row)
        _HEADER.pack_into(self._memory, 0, 0, 0, SILENT, NOBODY, math.inf)

    @property
    def pid(self) -> int:
        """The executor's process, or 0 while the status table has none."""
        return self._header[0]

    @pid.setter
    def pid(self, pid: int) -> None:
        self._header[0] = pid

    @property
    def blocker(self) -> int:
        """A loop's answer when asked what blocks it: a row, NOBODY, or still SILENT."""
        return self._header[2]

    @blocker.setter
    def blocker(self, row: int) -> None:
        self._header[2] = row

    @property
    def running(self) -> int:
        """The row whose coroutine has the loop, or NOBODY. Its tasks and threads do not show."""
        return self._header[3]

    @running.setter
    def running(self, row: int) -> None:
        self._header[3] = row

    @property
    def behind_since(self) -> float:
        """Since when it has left work waiting, on time.monotonic(); infinity if it has not."""
        return self._behind[-1]

    def keep_up(self, caught_up: bool) -> None:
        self._behind[-1] = math.inf if caught_up else min(self._behind[-1], time.monotonic())

    def add(self, row: int, step: str, claim: Claim, limit: float) -> None:
        start = (row + 1) * _ROW_BYTES
        text = to_json([step, claim[:6], claim[7:]])  # all but the input
        deadline = time.monotonic() + limit
        data = _ROW.pack(limit, deadline, claim.guarded, len(text)) + text
        self._memory[start + 1 : start + 1 + len(data)] = data
        self._memory[start] = RUNNING
        if row >= self._header[1]:
            self._header[1] = row + 1

    def phase(self, row: int) -> int:
        return self._memory[(row + 1) * _ROW_BYTES]

    def set_phase(self, row: int, phase: int) -> None:
        self._memory[(row + 1) * _ROW_BYTES] = phase

    def amend(self, row: int, *, guarded: bool = False, later: float = 0) -> None:
        start = (row + 1) * _ROW_BYTES + 1
        limit, deadline, was_guarded, length = _ROW.unpack_from(self._memory, start)
        self._memory[start : start + _ROW.size] = _ROW.pack(
            limit, deadline + later, guarded or was_guarded, length
        )

    def leave(self, row: int) -> None:
        self._memory[(row + 1) * _ROW_BYTES] = 0

    def has_stopped_step(self) -> bool:
        """Whether a step has done all that it can to stop, and waits for its process to be killed."""
        return STOPPED in self._memory[_ROW_BYTES : (self._header[1] + 1) * _ROW_BYTES : _ROW_BYTES]

    def earliest_deadline(self) -> float | None:
        starts = (row * _ROW_BYTES for row in range(1, self._header[1] + 1))
        taken = (start for start in starts if self._memory[start])
        return min((_ROW.unpack_from(self._memory, start + 1)[1] for start in taken), default=None)

    def running_steps(self) -> Iterator[RunningStep]:
        """Yield the running steps. Only a stopped executor's status table is sure to hold still."""
        for row in range(self._header[1]):
            start = (row + 1) * _ROW_BYTES
            if self._memory[start]:
                limit, deadline, guarded, length = _ROW.unpack_from(self._memory, start + 1)
                text = self._memory[start + 1 + _ROW.size : start + 1 + _ROW.size + length]
                try:
                    step, before, after = from_json(text)
                    claim = Claim._make([*before, "", *after])
                except (ValueError, TypeError):  # read in the middle of a write
                    continue
                yield RunningStep(row, step, claim, limit, deadline, guarded, self._memory[start])
