"""Keeps the private server running while it has users: `keeper.py LOCK FREE PROGRAM FLAGS...`.

It runs in the data folder, on the standard library alone, and inherits `keeper.lock` as the
descriptor LOCK. While the disk has under FREE bytes left, the server refuses new work.
"""

import contextlib
import fcntl
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path


def tell(path: str, command: str) -> bool:
    with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
        server.settimeout(1)
        server.connect(path)
        server.sendall(f"{command}\r\n".encode())
        return server.recv(5) == b"+OK\r\n"
    return False


def watch(server: subprocess.Popen[bytes], path: str, least_free: int) -> None:
    """Until the server ends, keep the last of the disk for the runs that it has accepted.

    A server that cannot write its file exits. One that is over `maxmemory` only refuses new work.
    """
    refusing = False
    while server.returncode is None:
        short = shutil.disk_usage(".").free < least_free
        if short != refusing and tell(path, f"CONFIG SET maxmemory {int(short)}"):
            refusing = short
        time.sleep(0.25 if short == refusing else 0.005)  # it may not be listening yet


def keep(least_free: int, command: list[str]) -> None:
    unused, guard = threading.Event(), threading.Lock()
    servers: list[subprocess.Popen[bytes]] = []
    mend = runpy.run_path(str(Path(__file__).with_name("aof.py")))[
        "mend"
    ]  # duly is not on the path

    def stop_when_unused() -> None:
        fcntl.flock(os.open("users.lock", os.O_RDWR), fcntl.LOCK_EX)
        with guard:
            unused.set()
            for server in servers:
                server.terminate()

    # The server inherits this lock, so no two ever write to the same files.
    with open("server.lock", "a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # a server has outlived its keeper
            lock.seek(0)
            with contextlib.suppress(ProcessLookupError, ValueError):
                os.kill(int(lock.read()), signal.SIGTERM)
            fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Thread(target=stop_when_unused, daemon=True).start()
        while True:
            with guard:
                if unused.is_set():
                    return
                mend(Path("appendonlydir"))
                servers[:] = [subprocess.Popen(command, pass_fds=[lock.fileno()])]
            with contextlib.suppress(OSError):  # a full disk
                lock.truncate(0)
                os.write(lock.fileno(), b"%d\n" % servers[0].pid)
            watched = (servers[0], command[command.index("--unixsocket") + 1], least_free)
            threading.Thread(target=watch, args=watched, daemon=True).start()
            started = time.monotonic()
            servers[0].wait()
            unused.wait(1 - (time.monotonic() - started))


if __name__ == "__main__" and not os.fork():  # the fork leaves its starter's process tree
    try:
        keep(int(sys.argv[2]), sys.argv[3:])
    finally:
        # Before users.lock, or the next user could take this keeper for a live one.
        os.close(int(sys.argv[1]))
