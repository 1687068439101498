"""The background process that runs the private server for as long as anything uses it.

It restarts a server that dies, and has it refuse new work while the disk is nearly full. It runs in
the data folder, under `python -S`, so it can import only the standard library.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from duly.server import aof, capacity
from duly.supervisor import Supervised


def main() -> None:
    """The arguments are an inherited lock, the disk's reserve in bytes, and the server's command."""
    daemon_lock, min_free, *command = sys.argv[1:]
    if os.fork():  # so that the daemon is no child of the process that started it
        return
    try:
        # The server inherits this lock, so no two servers ever write to the same files.
        with open("server.lock", "a+") as server_lock:
            _lock_or_take_over(server_lock)
            _run(command, server_lock, int(min_free))
    finally:
        # Release it before exit releases users.lock, or the next user would think a daemon runs.
        os.close(int(daemon_lock))


def _lock_or_take_over(lock: IO[str]) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # a server has outlived its daemon
        lock.seek(0)
        with suppress(ProcessLookupError, ValueError):
            os.kill(int(lock.read()), signal.SIGTERM)
        fcntl.flock(lock, fcntl.LOCK_EX)


def _run(command: list[str], lock: IO[str], min_free: int) -> None:
    unused, address = threading.Event(), command[command.index("--unixsocket") + 1]
    max_memory, refusing = command[command.index("--maxmemory") + 1], False

    def wait_for_last_user() -> None:
        fcntl.flock(os.open("users.lock", os.O_RDWR), fcntl.LOCK_EX)
        unused.set()

    def start() -> subprocess.Popen[bytes]:
        nonlocal refusing
        refusing = False
        aof.repair(Path("appendonlydir"))
        process = subprocess.Popen(command, pass_fds=[lock.fileno()])
        with suppress(OSError):  # a full disk
            lock.truncate(0)
            os.write(lock.fileno(), b"%d\n" % process.pid)
        return process

    threading.Thread(target=wait_for_last_user, daemon=True).start()
    server = Supervised(start, delay=lambda _: 0.5)  # no backoff: everything waits for the server
    while not unused.is_set():
        server.keep_running()
        # A server that cannot write its file exits, but one that is over `maxmemory` only refuses
        # new work. That keeps the last of the disk for the runs that it has accepted.
        is_low = shutil.disk_usage(".").free < capacity.disk_reserve(address, min_free)
        change = f"CONFIG SET maxmemory {1 if is_low else max_memory}"
        if is_low != refusing and capacity.send(address, change).startswith(b"+OK"):
            refusing = is_low
        is_starting = is_low != refusing and server.is_running
        unused.wait(0.005 if is_starting else 0.25)
    server.send_signal(signal.SIGTERM)
    server.wait()  # with no time limit, since it may be syncing its file
