"""Shared memory in which a worker tells its supervisor and executors what its controls have set."""

import ctypes
import mmap
from typing import Self, TypedDict

from pydantic_core import from_json, to_json

_BYTES = 2**22  # only the pages that are written take up memory


class Options(TypedDict):
    """What `celery control` can change about a worker's steps."""

    queues: list[str]
    rate_limits: dict[str, str | float | None]  # by step
    time_limits: dict[str, tuple[float | None, float | None]]  # hard and soft


class Controls(ctypes.Structure):
    """These fields are at the start of the shared memory, and the options follow as JSON."""

    _fields_ = (
        ("minimum", ctypes.c_int),  # of sync executors
        ("for_backlog", ctypes.c_int),  # how many are worth having for a backlog of short steps
        ("maximum", ctypes.c_int),
        ("restarts", ctypes.c_int),  # executors that are older than the last one are replaced
        ("messages", ctypes.c_int),  # how many of Celery's messages wait for an executor
        ("events", ctypes.c_bool),  # whether to send task events
        ("draining", ctypes.c_bool),  # the worker is shutting down
        ("version", ctypes.c_int),  # of the options; odd while they are being written
        ("_length", ctypes.c_int),
    )
    _memory: mmap.mmap

    @classmethod
    def allocate(cls) -> Self:
        controls = cls.from_buffer(memory := mmap.mmap(-1, _BYTES))
        controls._memory = memory
        return controls

    def write(self, options: Options) -> None:
        text, start = to_json(options), ctypes.sizeof(self)
        self.version += 1
        self._memory[start : start + len(text)], self._length = text, len(text)
        self.version += 1

    def read(self) -> tuple[int, Options]:
        """Return the options, with their version."""
        while True:
            version, start = self.version, ctypes.sizeof(self)
            text = self._memory[start : start + self._length]
            if version == self.version and version % 2 == 0:
                return version, from_json(text)
