"""Shared memory in which an executor lists the steps that it is running, one to a row.

The supervisor reads it to enforce time limits, and the worker to answer `celery inspect active`.
"""

import ctypes
import math
import mmap
import os
import struct
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from pydantic_core import from_json, to_json

from duly.ledger.records import Claim

NOBODY, NO_ANSWER = -1, -2  # in place of a row's number
# A row's first byte, or 0 if the row is free. It is written last, so a row in use is complete.
RUNNING, STOPPING, STOPPED = 1, 2, 3

_INPUT = Claim._fields.index("input")
_ROW = struct.Struct("dd?H")  # time limit, deadline, exclusive, length of the JSON that follows
_ROW_BYTES = 4096


@dataclass
class RunningStep:
    row: int
    step: str
    claim: Claim
    limit: float
    deadline: float  # on time.monotonic(), which all of a host's processes share
    exclusive: bool
    phase: int

    @property
    def age(self) -> float:
        return time.monotonic() - (self.deadline - self.limit)


class StatusTable(ctypes.Structure):
    """These fields are at the start of the shared memory, and the rows follow."""

    _fields_ = (
        ("pid", ctypes.c_int),  # the executor's process, or 0 while there is none
        ("_rows_used", ctypes.c_int),  # no row past this many has been used
        ("running", ctypes.c_int),  # the row whose own coroutine is executing now, or NOBODY
        ("blocker", ctypes.c_int),  # the row that blocks the event loop, NOBODY, or NO_ANSWER yet
        ("backlog_since", ctypes.c_double),  # on time.monotonic(); infinity if no steps wait
        ("waiting", ctypes.c_bool),  # it is blocked on the ledger, and has nothing to do
        ("in_function", ctypes.c_bool),  # its latest step is a turn of a function flow
        ("message_since", ctypes.c_double),  # when it began one of Celery's messages, or 0
        ("terminating", ctypes.c_bool),  # that message has been revoked with `terminate`
        ("soft_stop", ctypes.c_bool),  # the step is to get SoftTimeLimitExceeded with SIGUSR2
        ("exited", ctypes.c_int),  # the last process to have had this table,
        ("exit_code", ctypes.c_int),  # and how it ended
        # For an executor in one of Celery's pools:
        ("executor", ctypes.c_char * 1024),  # its id
        ("busy", ctypes.c_bool),  # it may hold claims
        ("cut_off", ctypes.c_bool),  # its exclusive steps must stop; see lease_watch.py
    )
    backlog_since: float
    message_since: float
    _rows_used: int
    rows: int
    is_async: bool  # it runs many steps at once, on an event loop or in threads
    priority: int | None  # of a spare executor, which takes only steps as urgent as that
    _memory: mmap.mmap
    _numbers: Mapping[str, int]
    _counts: "memoryview[int]"  # of the steps that were started, by their numbers

    @classmethod
    def allocate(cls, rows: int, numbers: Mapping[str, int], priority: int | None = None) -> Self:
        """`numbers` gives each step's name a number, from 0."""
        end = (rows + 1) * _ROW_BYTES
        table = cls.from_buffer(memory := mmap.mmap(-1, end + 8 * len(numbers)))
        table._numbers, table._counts = numbers, memoryview(memory)[end:].cast("Q")
        table.rows, table.is_async, table._memory = rows, rows > 1, memory
        table.priority = priority
        return table

    def reset(self) -> None:
        for row in range(self._rows_used):
            self.remove(row)
        self.pid = self._rows_used = 0
        self.running, self.blocker, self.backlog_since = NOBODY, NO_ANSWER, math.inf
        self.waiting = self.terminating = self.busy = self.cut_off = False
        self.message_since = 0

    def occupy(self, executor: str) -> None:
        """In one of Celery's processes: show the supervisor that it has become an executor."""
        self.reset()
        self.executor = executor.encode()
        self.pid = os.getpid()

    def set_backlog(self, has_backlog: bool) -> None:
        self.backlog_since = min(self.backlog_since, time.monotonic()) if has_backlog else math.inf

    def add(self, row: int, step: str, claim: Claim, limit: float) -> None:
        start = (row + 1) * _ROW_BYTES
        self.in_function = claim.function_state is not None
        claim = claim._replace(function_state=None) if self.in_function else claim  # too large
        text = to_json([step, claim[:_INPUT], claim[_INPUT + 1 :]])  # all but the input
        deadline = time.monotonic() + limit
        data = _ROW.pack(limit, deadline, claim.exclusive, len(text)) + text
        self._memory[start + 1 : start + 1 + len(data)] = data
        self.soft_stop = False
        self._memory[start] = RUNNING
        if not claim.cleanup:
            self._counts[self._numbers[step]] += 1
        if row >= self._rows_used:
            self._rows_used = row + 1

    def totals(self) -> dict[str, int]:
        """Return how often each step was started, by all the processes that have had this table."""
        used = self._numbers.items() if any(self._counts) else ()
        return {name: count for name, number in used if (count := self._counts[number])}

    def phase(self, row: int) -> int:
        return self._memory[(row + 1) * _ROW_BYTES]

    def set_phase(self, row: int, phase: int) -> None:
        self._memory[(row + 1) * _ROW_BYTES] = phase

    def update(self, row: int, *, exclusive: bool = False, extra_seconds: float = 0) -> None:
        start = (row + 1) * _ROW_BYTES + 1
        limit, deadline, was_exclusive, length = _ROW.unpack_from(self._memory, start)
        self._memory[start : start + _ROW.size] = _ROW.pack(
            limit, deadline + extra_seconds, exclusive or was_exclusive, length
        )

    def remove(self, row: int) -> None:
        self._memory[(row + 1) * _ROW_BYTES] = 0

    def has_stopped_step(self) -> bool:
        """Whether a step has done all that it can to stop, and waits for its process to be killed."""
        return STOPPED in self._memory[_ROW_BYTES : (self._rows_used + 1) * _ROW_BYTES : _ROW_BYTES]

    def earliest_deadline(self) -> float | None:
        starts = (row * _ROW_BYTES for row in range(1, self._rows_used + 1))
        taken = (start for start in starts if self._memory[start])
        return min((_ROW.unpack_from(self._memory, start + 1)[1] for start in taken), default=None)

    def running_steps(self) -> Iterator[RunningStep]:
        """Yield the running steps. Rows may change meanwhile, unless the process is stopped."""
        for row in range(self._rows_used):
            start = (row + 1) * _ROW_BYTES
            if self._memory[start]:
                limit, deadline, exclusive, length = _ROW.unpack_from(self._memory, start + 1)
                text = self._memory[start + 1 + _ROW.size : start + 1 + _ROW.size + length]
                try:
                    step, before, after = from_json(text)
                    claim = Claim._make([*before, "", *after])
                except (ValueError, TypeError):  # read in the middle of a write
                    continue
                yield RunningStep(row, step, claim, limit, deadline, exclusive, self._memory[start])
