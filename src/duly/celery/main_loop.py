"""Calls functions in the worker's main thread, for other threads."""

import logging
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

logger = logging.getLogger("duly")


class MainLoop:
    """Celery's own `call_soon` does not wake its event loop, which may sleep for a second."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._read, self._write = os.pipe()
        for end in (self._read, self._write):
            os.set_blocking(end, False)

    def register(self, hub: Any) -> None:
        """Call this after each reconnection, at which Celery resets the loop."""
        hub.add_reader(self._read, self.run_pending)

    def call_soon(self, function: Callable[[], object]) -> None:
        self._calls.append(function)
        with suppress(BlockingIOError):
            os.write(self._write, b"\0")

    def run_pending(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._read, 65536)
        for _ in range(len(self._calls)):
            try:
                self._calls.popleft()()
            except Exception:  # as when the result backend is down
                logger.exception("A callback of the pool failed.")
