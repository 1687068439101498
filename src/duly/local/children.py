"""Runs `python -m MODULE` in a fork of this process, so that the two share their libraries.

A new interpreter would load Celery, pydantic and the Redis client again: half a second and 25 MiB
for each of the worker, beat and web. A fork also inherits this process's exit handlers and caches,
so any cache that depends on `.env` must be cleared in `_run_module`.
"""

import atexit
import os
import runpy
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from duly import limits
from duly.config.workspace import unload_env
from duly.operations.deployment import Deployment
from duly.server.private import PrivateServer
from duly.worker import processes

_PRELOAD = [
    *(f"celery.{part}" for part in ("app.amqp", "apps.beat", "apps.worker", "bin.celery")),
    *(f"duly.{part}" for part in ("celery.app", "schedule.scheduler", "jobs.registry")),
    "kombu.transport.redis",
]


class Child:
    """Like `subprocess.Popen`. The child gets SIGTERM if this process dies, but never its Ctrl-C."""

    def __init__(
        self,
        deployment: Deployment,
        command: Sequence[str],
        output: int | None,
        pass_fds: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`command` is a module and its arguments. `env` is added to the environment."""
        # The user's code may have opened files and started threads, which a fork would lose.
        can_share = not deployment.has_loaded_code
        for name in _PRELOAD if can_share else ():
            import_module(name)

        def main() -> None:
            _detach(deployment.workspace.root, output, pass_fds)
            processes.set_title(" ".join(command))  # before os.environ changes, which it relies on
            unload_env()
            os.environ.update(env or {}, PYTHONUNBUFFERED="1")
            if can_share:
                _run_module(command)
            else:
                os.execve(sys.executable, [sys.executable, "-m", *command], os.environ)

        self.pid = processes.fork(main)
        self._status: int | None = None

    def poll(self) -> int | None:
        """Return its exit status if it has ended, or the negative of the signal that killed it."""
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _detach(cwd: Path, output: int | None, pass_fds: Sequence[int]) -> None:
    """Give up the parent's signal handlers, terminal, locks and sockets."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_DFL)
    os.setsid()
    processes.end_with_parent(signal.SIGTERM)
    os.chdir(cwd)
    if output is not None:
        os.dup2(output, 1)
        os.dup2(output, 2)
    # Not os.close: the parent's file objects would later close whatever had reused their numbers.
    null = os.open(os.devnull, os.O_RDWR)
    for fd in {*map(int, os.listdir("/dev/fd"))} - {1, 2, null, *pass_fds}:
        with suppress(OSError):
            os.dup2(null, fd, inheritable=fd == 0)
    for fd in pass_fds:
        os.set_inheritable(fd, True)


def _run_module(command: Sequence[str]) -> None:
    limits.clear_cache()
    PrivateServer.of.cache_clear()  # the child needs a lock of its own on the server
    sys.stdout.reconfigure(write_through=True, line_buffering=True)  # type: ignore[union-attr]
    sys.argv = list(command)
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    finally:  # a fork ends with os._exit, which neither joins threads nor runs exit handlers
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
