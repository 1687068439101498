"""Sends everything that a step writes to its run's log.

logs.py catches `print` and `logging` in the step's own thread. This adds the step's other threads,
its subprocesses and forks, and direct writes to file descriptors 1 and 2.
"""

import codecs
import fcntl
import logging
import os
import select
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from types import MethodType
from typing import Any, TextIO

from duly.secrets import redact, streams
from duly.worker import logs
from duly.worker.attempt import Attempt, current

_STREAMS = {"stdout": 1, "stderr": 2}
_PIPE_BYTES = 2**20  # large, since nothing reads the pipe while C code holds the GIL
_MAX_READS = 32  # enough to empty a pipe, but a child may never stop writing


@dataclass
class _Pipe:
    stream: str
    owner: Attempt | None  # None for descriptors 1 and 2, which every step shares
    decoder: codecs.IncrementalDecoder = field(default_factory=logs.decoder)
    unfinished: str = ""  # the start of a line for the worker's log


class _ForkedLog(logs.Log):
    """A fork's copy of the log would never be sent, so its lines go to the pipes."""

    def add(self, level: str, text: str) -> None:
        self.write("stderr", f"{text}\n")

    def write(self, stream: str, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(_STREAMS[stream], data) :]


class Output:
    def __init__(self, packages: Collection[str]) -> None:
        self.running: set[Attempt] = set()
        self._lock = threading.RLock()
        self._pipes: dict[int, _Pipe] = {}  # by the end that is read
        self._own: dict[Attempt, dict[str, tuple[int, int]]] = {}  # a step's own pipes
        self._copies: dict[tuple[Attempt, str], int] = {}  # descriptors that `fileno()` gave out
        self._spare: list[int] = []  # those of ended steps, which `fileno()` may give out again
        self._selector, self._shared = selectors.DefaultSelector(), select.poll()
        self._forked: _ForkedLog | None = None
        self._worker = {name: _reopened(number) for name, number in _STREAMS.items()}
        originals = {name: getattr(sys, f"__{name}__") for name in _STREAMS}
        self._preserve_worker_log(originals)
        for name, number in _STREAMS.items():
            read, write = self._open(name, None)
            self._shared.register(read, select.POLLIN)
            with suppress(AttributeError, OSError):
                fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            os.dup2(write, number)
            os.close(write)
        logs.capture(self._log, packages, self._fileno)
        self._streams = sys.stdout, sys.stderr
        for name, original in originals.items():  # a module may have kept a reference to it
            original.write = getattr(sys, name).write
        patch_threads()
        self._patch_processes()
        threading.Thread(target=self._read_forever, name="output", daemon=True).start()

    def finish(self, attempt: Attempt) -> None:
        """Take in what a step has written so far. What it has left running writes to the worker's log."""
        for stream in (sys.stdout, sys.stderr):
            if stream not in self._streams:  # the step has put one of its own there
                with suppress(Exception):
                    stream.flush()
        with self._lock:
            for read, _ in self._shared.poll(0):
                self._drain(read)
            for stream, (read, write) in self._own.pop(attempt, {}).items():
                # Something may still write to the copy, so its number must not go to another file.
                if _is_same(copy := self._copies.pop((attempt, stream), -1), write):
                    self._spare.append(
                        os.dup2(self._worker[stream].fileno(), copy, inheritable=False)
                    )
                os.close(write)
                self._drain(read)
            self.running.discard(attempt)

    def close(self) -> None:
        """Give the descriptors back, so that the worker's log has what this process prints as it exits."""
        for name, number in _STREAMS.items():
            os.dup2(self._worker[name].fileno(), number)
            vars(getattr(sys, f"__{name}__")).pop("write", None)

    def _preserve_worker_log(self, originals: dict[str, TextIO]) -> None:
        """Handlers go on writing where they did. logs.py gives the run its own copy of each record."""
        for name, original in originals.items():
            original.flush()
            if getattr(sys, name) is original:
                setattr(sys, name, streams.redacting(_reopened(_STREAMS[name])))
            for reference in logging._handlerList:  # type: ignore[attr-defined]
                if (handler := reference()) and vars(handler).get("stream") is original:
                    handler.stream = self._worker[name]

    def _log(self) -> logs.Log | None:
        return self._forked or (attempt.log if (attempt := self._current_attempt()) else None)

    def _current_attempt(self) -> Attempt | None:
        attempt = current.get()
        return attempt if attempt in self.running else None

    def _descriptor(self, stream: str) -> int:
        """Return where the calling step's subprocesses should write."""
        with self._lock:
            if self._forked or not (attempt := self._current_attempt()):
                return _STREAMS[stream]
            own = self._own.setdefault(attempt, {})
            own[stream] = own.get(stream) or self._open(stream, attempt)
            return own[stream][1]

    def _fileno(self, stream: str) -> int:
        """Answer `sys.stdout.fileno()` with a copy, since a step that wraps it may close it."""
        with self._lock:
            pipe = self._descriptor(stream)
            if self._forked or not (attempt := self._current_attempt()):
                return pipe
            if not _is_same(self._copies.get((attempt, stream), -1), pipe):
                spare = self._spare.pop() if self._spare else -1
                is_ours = any(_is_same(spare, log.fileno()) for log in self._worker.values())
                copy = os.dup2(pipe, spare, inheritable=False) if is_ours else os.dup(pipe)
                self._copies[attempt, stream] = copy
            return self._copies[attempt, stream]

    def _open(self, stream: str, owner: Attempt | None) -> tuple[int, int]:
        read, write = os.pipe()
        os.set_blocking(read, False)
        self._pipes[read] = _Pipe(stream, owner)
        self._selector.register(read, selectors.EVENT_READ)
        return read, write

    def _read_forever(self) -> None:
        while True:
            for key, _ in self._selector.select():
                with self._lock:
                    self._read(key.fd)

    def _drain(self, descriptor: int) -> None:
        for _ in range(_MAX_READS):
            if not self._read(descriptor):
                break

    def _read(self, descriptor: int) -> bool:
        """Return whether there may be more."""
        if not (pipe := self._pipes.get(descriptor)):
            return False
        try:
            data = os.read(descriptor, 65536)
        except BlockingIOError:
            return False
        text, running = pipe.decoder.decode(data, final=not data), list(self.running)
        owner = pipe.owner or (running[0] if len(running) == 1 else None)
        if owner in running and owner:
            owner.log.write(pipe.stream, text)
        if not (owner in running and owner and owner.log.takes_prints):
            text, whole = pipe.unfinished + text, not data or len(pipe.unfinished) > _PIPE_BYTES
            cut = len(text) if whole else text.rfind("\n") + 1
            pipe.unfinished = text[cut:]
            with suppress(OSError):
                self._worker[pipe.stream].write(redact(text[:cut]))
        if not data:
            del self._pipes[descriptor]
            self._selector.unregister(descriptor)
            if pipe.owner is None:
                self._shared.unregister(descriptor)
            os.close(descriptor)
        return bool(data)

    def _patch_processes(self) -> None:
        start, forking = subprocess.Popen.__init__, threading.local()

        @wraps(start)
        def with_own_pipes(process: subprocess.Popen[bytes], *args: Any, **options: Any) -> None:
            for name in _STREAMS if len(args) <= 1 and self._current_attempt() else ():
                if options.get(name) is None:
                    options[name] = self._descriptor(name)
            start(process, *args, **options)

        def before_fork() -> None:
            forking.pipes = {number: self._descriptor(name) for name, number in _STREAMS.items()}

        def in_fork() -> None:
            self._forked, self._lock = _ForkedLog("", 0), threading.RLock()
            for number, pipe in forking.pipes.items():
                os.dup2(pipe, number)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the executor's handler only drains

        subprocess.Popen.__init__ = with_own_pipes  # type: ignore[method-assign, assignment]
        os.register_at_fork(before=before_fork, after_in_child=in_fork)


def _is_same(one: int, other: int) -> bool:
    try:
        return one >= 0 and os.path.sameopenfile(one, other)
    except OSError:  # it has been closed
        return False


def _reopened(descriptor: int) -> TextIO:
    return open(os.dup(descriptor), "w", 1, "utf-8", "backslashreplace")


@cache
def patch_threads() -> None:
    """A thread belongs to the step that started it, and a pool's work to the step that gave it."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @wraps(start)
    def start_for_step(thread: threading.Thread) -> None:
        if attempt := current.get():
            run = _with_attempt(attempt, thread.run)
            # It stays a method, since Sentry unbinds it and passes the thread itself.
            thread.run = MethodType(lambda _: run(), thread)  # type: ignore[method-assign]
        start(thread)

    def submit_for_step(
        pool: ThreadPoolExecutor, function: Any, /, *args: Any, **options: Any
    ) -> object:
        return submit(pool, _with_attempt(current.get(), function), *args, **options)

    threading.Thread.start = start_for_step  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_step  # type: ignore[method-assign, assignment]


def _with_attempt(attempt: Attempt | None, function: Callable[..., object]) -> Callable[..., Any]:
    def call(*args: object, **options: object) -> object:
        current.set(attempt)  # never reset: a thread's uncaught exception belongs in the step's log
        return function(*args, **options)

    return call
