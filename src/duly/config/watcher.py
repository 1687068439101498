"""Notices edits to a workspace's files. Everything that follows the files uses this."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from duly.config.workspace import FileStamp, Workspace

POLICIES, JOBS, DOTENV = "policies/**/*.toml", "beat/**/*.toml", ".env"
CODE = ("flows/**/*.py", "workers/**/*.py", DOTENV)  # only a new process takes up an edit to these
_SETTLE_SECONDS, _RETRY_SECONDS = 0.1, 5
T = TypeVar("T")


class Watcher:
    """Polls the files that match some patterns, at most once in `interval` seconds.

    An editor or a checkout may leave a file empty or missing for a moment. So after an edit it
    waits for the files to stop changing, for up to `max_wait` seconds.
    """

    def __init__(
        self, workspace: Workspace | None, *patterns: str, interval: float = 0, max_wait: float = 1
    ) -> None:
        self._workspace, self._patterns = workspace, patterns
        self._interval, self._max_wait = interval, max_wait
        self._seen: list[FileStamp] | None = None
        self._must_read, self._next_poll = True, 0.0
        self._accepted_at, self._retry_at = 0.0, math.inf

    def is_stale(self) -> bool:
        """Whether the files differ from those that `accept` last saw. At first they do."""
        if not self._must_read and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + self._interval
            self._must_read = time.monotonic() >= self._retry_at or self._stamps() != self._seen
        return self._must_read

    def accept(self) -> None:
        """Wait for an edit to end, and count the files as seen. Call it just before reading them."""
        stamps, deadline = self._stamps(), time.monotonic() + self._max_wait
        while self._seen not in (None, stamps) and time.monotonic() < deadline:
            time.sleep(_SETTLE_SECONDS)
            if stamps == (stamps := self._stamps()):
                break
        self._seen, self._must_read = stamps, False
        self._accepted_at, self._retry_at = time.monotonic(), math.inf
        self._next_poll = time.monotonic() + self._interval

    def changed(self) -> bool:
        """Whether it is time to read the files again, which the caller must then do."""
        if stale := self.is_stale():
            self.accept()
        return stale

    def reset(self) -> None:
        """Have the files count as changed, for a caller whose reading has failed."""
        self._must_read = True

    def retry(self) -> None:
        """Have them count as changed in a while. A fault may be fixed in a file that is not watched."""
        took = time.monotonic() - self._accepted_at
        self._retry_at = time.monotonic() + max(_RETRY_SECONDS, 20 * took)

    def _stamps(self) -> list[FileStamp]:
        return self._workspace.stamps(*self._patterns) if self._workspace else []


class Watched(Generic[T]):
    """A value that is made again whenever its files change. `read` is given the previous one."""

    def __init__(
        self,
        watcher: Watcher,
        read: Callable[[T | None], T],
        is_faulty: Callable[[T], object] | None = None,
    ) -> None:
        self._is_faulty = is_faulty
        self._watcher, self._read, self._lock = watcher, read, threading.RLock()
        self._value: T | None = None

    def get(self, *, fresh: bool = False) -> T:
        with self._lock:
            if fresh:
                self._watcher.reset()
            if self._watcher.changed() or self._value is None:
                try:
                    self._value = self._read(self._value)
                except BaseException:
                    self._watcher.reset()
                    raise
                if self._is_faulty and self._is_faulty(self._value):
                    self._watcher.retry()
            return self._value
