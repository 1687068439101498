"""Forks processes, finds their descendants, and stops whole process trees."""

import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NoReturn, TextIO

import psutil

from duly import limits

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def fork(main: Callable[[], object]) -> int:
    """Run `main` in a new process, and return its pid."""
    _flush()
    if not (pid := os.fork()):
        try:
            gc.freeze()  # or the garbage collector would write to, and so copy, every shared page
            main()
        except BaseException as error:
            exit_fork(error, sys.__stderr__)
        exit_fork(None, None)
    return pid


def exit_fork(error: BaseException | None, stderr: TextIO | None) -> NoReturn:
    """End a forked process as Python ends a script, but without the parent's exit handlers."""
    status = int(error is not None)
    try:
        if isinstance(error, SystemExit):
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
            if isinstance(error.code, str):
                print(error.code, file=stderr)
        elif error:
            traceback.print_exception(error, file=stderr)
        _flush()
    finally:
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.__stderr__):
        with suppress(OSError, ValueError):
            if stream:
                stream.flush()


def set_title(title: str) -> None:
    """Name this process in `ps`. On macOS that uses system libraries, which crash in a fork."""
    if sys.platform != "darwin":
        from setproctitle import setproctitle  # on macOS even the import can crash

        setproctitle(title)


def adopt_orphans() -> None:
    """On Linux, keep even daemons among this process's descendants when their parents exit."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent(number: signal.Signals) -> None:
    """On Linux, get this signal when the parent dies. Celery's own helper always sends SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def reap() -> dict[int, int]:
    """Collect every child that has exited. Return their exit codes by pid."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def children(since: float = 0) -> list[psutil.Process]:
    """Return this process's live children, or those started since a time.time()."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE and _started(child) >= since - 0.02:
                found.append(child)
    return found


def children_of_thread(thread: int, since: float) -> list[int]:
    """Return the children that one thread has started since a time.time(). Only Linux can tell."""
    with suppress(OSError):
        own = Path(f"/proc/self/task/{thread}/children").read_text().split()
        return [child.pid for child in children(since) if str(child.pid) in own]
    return []


def is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return _is_alive(psutil.Process(pid))
    return False


def is_asleep(pid: int) -> bool:
    """Whether a process waits for something other than a core."""
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)
    return False


def _started(process: psutil.Process) -> float:
    return float(process.create_time() + _boot_time_error())


@cache
def _boot_time_error() -> float:
    """Linux gives start times from a boot time that is cut to whole seconds."""
    if sys.platform != "linux":
        return 0
    return float(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time())


def stop_trees(pids: Iterable[int], seconds: float | None = None) -> None:
    """Send SIGTERM to processes and all below them, and kill those that are left after a while.

    By default that is 60% of the grace period, which leaves the rest for the step's own clean-up.
    """
    tree = []
    for pid in pids:
        with suppress(psutil.Error):
            tree += [root := psutil.Process(pid), *_descendants(root)]
    for process in tree:
        with suppress(psutil.Error):
            if process.name() != "bwrap":  # which would kill all that is in its sandbox at once
                process.terminate()
    deadline = time.monotonic() + (0.6 * limits.GRACE_SECONDS.value if seconds is None else seconds)
    while (tree := list(filter(_is_alive, tree))) and time.monotonic() < deadline:
        time.sleep(0.02)
    kill_trees(process.pid for process in tree)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_trees(pids: Iterable[int]) -> None:
    """Kill processes and all below them. Each is stopped first, so that none forks out of reach."""
    stopped: dict[int, psutil.Process] = {}
    roots = []
    for pid in pids:
        with suppress(psutil.Error):
            roots.append(psutil.Process(pid))
    fresh = roots
    while fresh:
        for process in fresh:
            stopped[process.pid] = process
            with suppress(psutil.Error):
                process.suspend()
        fresh = [x for root in roots for x in _descendants(root) if x.pid not in stopped]
    for process in stopped.values():
        with suppress(psutil.Error):
            process.kill()


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def group_is_dead(leader: int) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def start_group_killer(leader: int, pipe: int) -> subprocess.Popen[bytes]:
    """Put a shell in a process group, to kill the group when the write end of `pipe` closes.

    It outlives `pkill -9 celery`, which leaves no Python process to clean up.
    """
    script = "trap '' TERM INT HUP; read _; kill -s KILL 0"
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=pipe, process_group=leader)


@cache
def host_identity() -> str:
    """Identify the host, boot, pid namespace and user. Processes that share them share pids."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join([*parts, str(os.getuid())])


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
