"""Starts `python -m MODULE` as a fork where it can, so that processes share their libraries.

A new interpreter would load Celery, pydantic and the Redis client again: half a second and 40 MiB
for each of the worker, beat and web.
"""

import atexit
import os
import runpy
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from duly.runtime import processes
from duly.workspace import environment_as_given

_Modules = dict[str, ModuleType]
_SHARED = [
    *(f"celery.{part}" for part in ("app.amqp", "apps.beat", "apps.worker", "bin.celery")),
    *("kombu.transport.redis", "duly.app", "duly.jobs.scheduler"),
]


class Child:
    """It has a session of its own, so Ctrl-C is for its parent to pass on, and ends with its parent."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        output: int | None,
        files: Sequence[int] = (),
        settings: dict[str, str] | None = None,
    ) -> None:
        """`command` is a module and its arguments. Of this process's files, it gets only `files`."""
        # The user's code may have opened files and started threads, which a fork would not have.
        unused = None if "duly.celery" in sys.modules else _unused_duly()
        env = environment_as_given() | {"PYTHONUNBUFFERED": "1"} | (settings or {})
        self.pid = processes.fork(lambda: _become(command, unused, env, folder, output, files))
        self._status: int | None = None

    def poll(self, *, wait: bool = False) -> int | None:
        """Return its exit status if it has ended, or the negative of the signal that killed it."""
        if self._status is None and (ended := os.waitpid(self.pid, 0 if wait else os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def send(self, number: signal.Signals) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


@cache
def _unused_duly() -> _Modules:
    """Load a second copy of duly for the children. This one remembers settings and secrets."""
    own = _swap_duly({})
    try:
        for name in _SHARED:
            import_module(name)
    finally:
        unused = _swap_duly(own)
    return unused


def _swap_duly(modules: _Modules) -> _Modules:
    names = [name for name in sys.modules if name.partition(".")[0] == "duly"]
    replaced = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return replaced


def _become(
    command: Sequence[str],
    duly: _Modules | None,
    environment: dict[str, str],
    folder: Path,
    output: int | None,
    files: Sequence[int],
) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    processes.end_with_parent(signal.SIGTERM)
    os.chdir(folder)
    _keep_only(output, files)
    processes.set_title(" ".join(command))  # first: it finds its room by way of the environment
    if duly is None:
        os.execve(sys.executable, [sys.executable, "-m", *command], environment)
    os.environ.clear()
    os.environ.update(environment)
    _swap_duly(duly)
    sys.stdout.reconfigure(write_through=True, line_buffering=True)  # type: ignore[union-attr]
    sys.argv = list(command)
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    finally:  # as an interpreter ends
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()


def _keep_only(output: int | None, files: Sequence[int]) -> None:
    """Let go of locks and sockets. Their numbers stay taken, since objects here still hold them."""
    if output is not None:
        os.dup2(output, 1)
        os.dup2(output, 2)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {*map(int, os.listdir("/dev/fd"))} - {1, 2, nothing, *files}:
        with suppress(OSError):
            os.dup2(nothing, number, inheritable=number == 0)
    for number in files:
        os.set_inheritable(number, True)
