"""Keeps a child process running: starts it, restarts it with backoff, and stops it.

`duly up` runs its worker, beat and web processes with this, and server/daemon.py the private
server. That daemon must stay small, so this imports only the standard library.
"""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

_STABLE_SECONDS = 10  # a process that lasts this long did not fail to start


class Process(Protocol):
    """The part of `subprocess.Popen` that is needed here."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def send_signal(self, number: int, /) -> None: ...


class Supervised:
    """One child process. Call `keep_running` every so often."""

    def __init__(self, start: Callable[[], Process], delay: Callable[[int], float]) -> None:
        """`delay` gives the seconds to wait after a failed start, by how many came before it."""
        self.process: Process | None = None
        self.failed_starts = 0  # in a row
        self._start, self._delay = start, delay
        self._started_at = self._next_start = 0.0

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def keep_running(self) -> int | None:
        """Start the process if that is due. Return its exit status if it has just died."""
        now, status = time.monotonic(), self.process.poll() if self.process else None
        if status is not None:
            self.process = None
            if now - self._started_at > _STABLE_SECONDS:
                self.failed_starts = 0
            else:
                self._next_start = now + self._delay(self.failed_starts)
                self.failed_starts += 1
        if not self.process and now >= self._next_start:
            self.process, self._started_at = self._start(), now
        return status

    def send_signal(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def wait(self) -> None:
        if self.process:
            self.process.wait()


def wait_for_all(children: Sequence[Supervised], seconds: float) -> bool:
    """Return whether all of them ended within that time."""
    deadline = time.monotonic() + seconds
    while any(child.is_running for child in children):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True
