"""Collects what a step logs and prints, with bounded memory, on its way to the ledger."""

import codecs
import io
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from pydantic_core import to_json

from duly.ledger.records import Outcome
from duly.secrets import redact, storable

# An attempt keeps its first lines up to these limits, and then only its last ones.
FIRST_LINES, FIRST_BYTES, LAST_LINES, LINE_LENGTH = 5000, 2**20, 100, 8000
_HELD_BACK = 4000


class Log:
    """One attempt's lines. The step's threads write them while another takes them."""

    def __init__(self, address: str, attempt: int, *, takes_prints: bool = True) -> None:
        # If not, they go to the worker's log as Celery's `worker_redirect_stdouts` says.
        self.takes_prints = takes_prints
        self._source = (address, attempt)
        self._lock = threading.RLock()  # a signal handler may print in the middle of a print
        self._lines: list[str] = []
        self._last: deque[tuple[float, str, str]] = deque(maxlen=LAST_LINES)
        self._unfinished: dict[str, str] = {}
        self._taken = self._count = self._bytes = self._overflow = 0

    def add(self, level: str, text: str) -> None:
        with self._lock:
            if self._count < FIRST_LINES and self._bytes < FIRST_BYTES:
                self._keep(time.time(), level, text)
            else:
                self._overflow += 1
                short = len(text) <= LINE_LENGTH
                self._last.append(
                    (time.time(), level, text if short else storable(text, LINE_LENGTH - 100))
                )

    def write(self, stream: str, text: str) -> None:
        """Add output, which need not be whole lines."""
        with self._lock:
            *lines, rest = (self._unfinished.pop(stream, "") + text).split("\n")
            if len(rest) > 2 * LINE_LENGTH:
                # The end is kept back, since it may be the start of a secret.
                lines.append((rest := redact(rest))[:-_HELD_BACK])
                rest = rest[-_HELD_BACK:]
            if rest:
                self._unfinished[stream] = rest
            for line in lines:
                self.add(stream, line.removesuffix("\r"))

    def take(self, *, last: bool) -> Outcome:
        """Return the new lines as part of a commit."""
        with self._lock:
            while last and self._unfinished:
                self.add(*self._unfinished.popitem())
            if last and (dropped := self._overflow - len(self._last)):
                self._keep(self._last[0][0], "warning", f"[{dropped:,} lines left out]")
            while last and self._last:
                self._keep(*self._last.popleft())
            lines, self._lines = self._lines, []
            self._taken += len(lines)
            return {"lines": lines, "offset": self._taken - len(lines)} if lines else {}

    def _keep(self, at: float, level: str, text: str) -> None:
        line = to_json([round(at * 1000), *self._source, level, storable(text, LINE_LENGTH)])
        self._lines.append(line.decode())
        self._count += 1
        self._bytes += len(line)


CurrentLog = Callable[[], Log | None]
Descriptor = Callable[[str], int]  # given "stdout" or "stderr"


def decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("backslashreplace")


class _Handler(logging.Handler):
    def __init__(self, current: CurrentLog, packages: set[str]) -> None:
        super().__init__()
        self._current, self._own = current, tuple(f"{name}." for name in packages)

    def emit(self, record: logging.LogRecord) -> None:
        wanted = record.levelno >= logging.WARNING or f"{record.name}.".startswith(self._own)
        if wanted and record.name != "duly" and (log := self._current()):
            try:
                log.add(record.levelname.lower(), self.format(record))
            except Exception:
                self.handleError(record)


class _Stream(io.TextIOBase):
    """Stands in for stdout or stderr. Outside a step it writes to the real one."""

    encoding, errors, mode, line_buffering = "utf-8", "backslashreplace", "w", True

    def __init__(self, name: str, current: CurrentLog, descriptor: Descriptor | None) -> None:
        self._name, self._current, self._descriptor = name, current, descriptor
        self._real: TextIO = getattr(sys, name)
        self.name, self.buffer = f"<{name}>", _Buffer(self)

    def write(self, text: str) -> int:
        if (log := self._current()) and log.takes_prints:
            log.write(self._name, text)
            return len(text)
        return self._real.write(text)

    def writable(self) -> bool:
        return True

    def flush(self) -> None:
        if not self._real.closed:  # this is also called as the object is collected
            self._real.flush()

    def fileno(self) -> int:
        return self._descriptor(self._name) if self._descriptor else self._real.fileno()

    def reconfigure(self, **options: object) -> None:
        """Do nothing. Scripts call it for UTF-8 or line buffering, which are on already."""

    def detach(self) -> Any:
        return self.buffer

    def close(self) -> None:
        """Do nothing: later steps need the stream."""


class _Buffer(io.BufferedIOBase):
    def __init__(self, text: _Stream) -> None:
        self._text, self._decoder = text, decoder()

    def write(self, data: Any) -> int:
        self._text.write(self._decoder.decode(data := bytes(data)))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._text.fileno()

    def close(self) -> None:
        """Do nothing. A step's own TextIOWrapper calls this when it is garbage-collected."""


def capture(
    current: CurrentLog, packages: Iterable[str], descriptor: Descriptor | None = None
) -> Callable[[], None]:
    """Send this process's logging and printing to the current step. Return how to stop.

    `packages` are logged from INFO up, and libraries from WARNING: some log URLs that hold tokens.
    """
    own, root, streams = {"celery.task", *packages}, logging.getLogger(), (sys.stdout, sys.stderr)
    named = [x for x in list(root.manager.loggerDict.values()) if isinstance(x, logging.Logger)]
    # A logger that has been given a stream of its own is meant to be seen, whatever its name.
    with_stream = {
        x.name for x in named if any(isinstance(h, logging.StreamHandler) for h in x.handlers)
    }
    handler = _Handler(current, own | with_stream - {"celery", "multiprocessing"})
    hooked = [root, *(x for x in named if not x.propagate and x.name in own | with_stream)]
    for logger in (root, logging.getLogger("celery.task")):
        for other in logger.handlers:  # the worker's own log stays as quiet as it was told to be
            other.setLevel(other.level or root.level)
    for logger in hooked:
        logger.addHandler(handler)
    for logger in map(logging.getLogger, own):
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    sys.stdout, sys.stderr = (_Stream(name, current, descriptor) for name in ("stdout", "stderr"))

    def release() -> None:
        sys.stdout, sys.stderr = streams
        for logger in hooked:
            logger.removeHandler(handler)

    return release
