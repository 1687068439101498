"""duly's pool, as Celery sees it. Its processes are the executors, so messages and steps share them.

A thread gives each message to the first executor that asks; worker/messages.py is the other end.
The thread also enforces time limits, which therefore hold while the worker reconnects.
"""

import logging
import os
import pickle
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from billiard.common import human_status
from billiard.einfo import ExceptionInfo
from celery.concurrency.base import BasePool, apply_target
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError

from duly.worker import processes
from duly.worker.config import WorkerConfig
from duly.worker.messages import RAISED, RETURNED, TAKE, WAIT, WAIT_SECONDS, WAKE
from duly.worker.status_table import StatusTable

logger = logging.getLogger("duly")

_WAKE_SECONDS = 0.005  # how long a message waits for an executor that is awake already


@dataclass(eq=False)
class _Job:
    call: bytes
    callback: Callable[..., object]
    accept_callback: Callable[..., object]
    error_callback: Callable[..., object]
    timeout_callback: Callable[..., object]
    timeout: float | None
    soft_timeout: float | None
    began: float = 0
    error: BaseException | None = None  # why its executor has been signalled

    def terminate(self, number: int) -> None:
        """Celery calls this after `terminate_job`, which has done all that is needed."""

    def is_revoked(self) -> bool:
        """Ask its request again, which may have waited here for as long as a step takes."""
        request = getattr(self.callback, "__self__", None)
        try:
            return bool(request and request.revoked())
        except Exception:  # it is revoked, but the result backend could not be told
            logger.exception("A task could not be marked as revoked.")
            return True


@dataclass(eq=False)
class _Executor:
    connection: Connection
    pid: int
    table: StatusTable
    job: _Job | None = None
    reply_by: float = 0  # while it waits for a reply


class TaskPool(BasePool):
    """`limit` is how many messages may run at once. worker.py sizes the pool by it."""

    limit: int
    on_resize: Callable[[int], None]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._jobs: deque[_Job] = deque()
        self._executors: list[_Executor] = []
        self._lost: list[tuple[float, _Executor, _Job]] = []  # until their exit codes are known
        self._lock = threading.RLock()  # a signal handler may come back here, in a cold shutdown
        self._next_wake = 0.0
        self._listener, self.address = socket.socketpair(type=socket.SOCK_DGRAM)

    def serve(
        self, config: WorkerConfig, call_soon: Callable[[Callable[[], object]], None]
    ) -> None:
        """Start the thread. It has `call_soon` make Celery's callbacks."""
        self._config, self._call_soon = config, call_soon
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        if config.messages:
            threading.Thread(target=self._serve, name="duly pool", daemon=True).start()

    def on_apply(self, target: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        if not self._config.messages:  # each of the app's tasks only records a run, or is Celery's
            return apply_target(target, args, kwargs, **options)
        names = ("callback", "accept_callback", "error_callback", "timeout_callback")
        callbacks: dict[str, Any] = {name: options.get(name) or _ignore for name in names}
        job = _Job(
            pickle.dumps((target, args, kwargs)),
            **callbacks,
            timeout=options.get("timeout") or self.options.get("timeout"),
            soft_timeout=options.get("soft_timeout") or self.options.get("soft_timeout"),
        )
        with self._lock:
            self._jobs.append(job)
            self._dispatch()
            if self._jobs and len(self._jobs) == 1:
                self.address.send(b"")  # the thread may be asleep, with nothing to time
        return job

    def terminate_job(self, pid: int, signal: int | None = signal.SIGTERM) -> None:
        with self._lock, suppress(ProcessLookupError):
            for executor in self._executors:
                if executor.pid == pid and executor.job:
                    executor.job.error = Terminated(signal)
                    executor.table.terminating = True
                    os.kill(pid, signal or 15)

    def flush(self) -> None:
        """The connection is lost or closing, so the broker will deliver these messages again."""
        with self._lock:
            self._jobs.clear()

    on_close = flush

    def grow(self, n: int = 1) -> None:
        if self.limit + n > len(self._config.tables):
            most = len(self._config.tables)
            raise ValueError(f"This pool can grow to {most}. For more, start the worker with -c.")
        self.limit += n
        self.on_resize(n)

    def shrink(self, n: int = 1) -> None:
        """An executor that has to go first finishes what it is running."""
        self.limit = max(0, self.limit - n)
        self.on_resize(-n)

    def restart(self) -> None:
        self._config.controls.restarts += 1

    def _get_info(self) -> dict[str, object]:
        return super()._get_info() | {  # type: ignore[misc, no-any-return]
            "processes": [table.pid for table in self._config.tables if table.pid],
            "max-tasks-per-child": self._config.max_tasks or "N/A",
            "put-guarded-by-semaphore": False,
            "timeouts": (self.options.get("soft_timeout") or 0, self.options.get("timeout") or 0),
        }

    def _serve(self) -> None:
        timeout = None
        while True:
            events = self._selector.select(timeout)
            with self._lock:
                for key, _ in events:
                    self._read(key.data) if key.data else self._accept()
                self._dispatch()
                self._enforce_limits()
                self._report_lost()
                busy = self._jobs or self._lost or any(x.job or x.reply_by for x in self._executors)
            timeout = WAIT_SECONDS if busy else None

    def _accept(self) -> None:
        text, descriptors, *_ = socket.recv_fds(self._listener, 64, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            os.set_blocking(descriptor, True)
            index, pid = map(int, text.split())
            executor = _Executor(Connection(descriptor), pid, self._config.tables[index])
            self._executors.append(executor)
            self._selector.register(executor.connection, selectors.EVENT_READ, executor)

    def _read(self, executor: _Executor) -> None:
        try:
            data = executor.connection.recv_bytes()
        except (EOFError, OSError):
            self._selector.unregister(executor.connection)
            self._executors.remove(executor)
            executor.connection.close()
            if executor.job:
                self._lost.append((time.monotonic(), executor, executor.job))
            return
        try:
            kind, value = pickle.loads(data)
        except Exception:
            kind, value = RAISED, ExceptionInfo()
        if kind in (TAKE, WAIT):
            executor.reply_by = time.monotonic() + WAIT_SECONDS * (kind == WAIT)
        elif job := executor.job:
            executor.job = None
            self._call_soon(
                partial(job.callback if kind == RETURNED else job.error_callback, value)
            )
            self._reply(executor, b"")

    def _reply(self, executor: _Executor, data: bytes) -> None:
        executor.reply_by = 0
        with suppress(OSError):  # it has died, which the next read shows
            executor.connection.send_bytes(data)

    def _dispatch(self) -> None:
        now = time.monotonic()
        room = max(1, self.limit) - sum(bool(executor.job) for executor in self._executors)
        if self._config.controls.draining:
            room = 0
        for executor in self._executors:
            while executor.reply_by and room > 0 and self._jobs:
                if not (job := self._jobs.popleft()).is_revoked():
                    executor.job, job.began, room = job, now, room - 1
                    self._call_soon(partial(job.accept_callback, executor.pid, now))
                    self._reply(executor, job.call)
            if 0 < executor.reply_by <= now:
                self._reply(executor, b"")
        self._config.controls.messages = waiting = max(0, min(room, len(self._jobs)))
        if waiting and now >= self._next_wake:
            for executor in [x for x in self._executors if x.table.waiting][:waiting]:
                self._next_wake = now + _WAKE_SECONDS
                with suppress(ProcessLookupError):
                    os.kill(executor.pid, WAKE)

    def _enforce_limits(self) -> None:
        now = time.monotonic()
        for executor in self._executors:
            if not (job := executor.job):
                continue
            if job.timeout and now - job.began >= job.timeout:
                job.error, job.timeout = job.error or TimeLimitExceeded(job.timeout), None
                processes.kill_trees([executor.pid])
            elif job.soft_timeout and now - job.began >= job.soft_timeout:
                self._call_soon(partial(job.timeout_callback, soft=True, timeout=job.soft_timeout))
                job.soft_timeout = None
                with suppress(ProcessLookupError):
                    os.kill(executor.pid, signal.SIGUSR1)

    def _report_lost(self) -> None:
        for since, executor, job in list(self._lost):
            is_known = executor.table.exited == executor.pid
            if not (job.error or is_known or time.monotonic() - since > 1):
                continue
            self._lost.remove((since, executor, job))
            status = human_status(executor.table.exit_code) if is_known else "no exit code"
            try:
                raise job.error or WorkerLostError(f"Worker exited prematurely: {status}.")
            except Exception:
                self._call_soon(partial(job.error_callback, ExceptionInfo()))
            if isinstance(job.error, TimeLimitExceeded):
                self._call_soon(
                    partial(job.timeout_callback, soft=False, timeout=job.error.args[0])
                )


def _ignore(*_: object, **__: object) -> None: ...
