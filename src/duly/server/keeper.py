"""Keeps the private server running while it has users: `keeper.py LOCK PROGRAM FLAGS...`.

It runs in the data folder, on the standard library alone, and inherits `keeper.lock` as the
descriptor LOCK.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time


def keep(command: list[str]) -> None:
    unused, guard = threading.Event(), threading.Lock()
    servers: list[subprocess.Popen[bytes]] = []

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
                servers[:] = [subprocess.Popen(command, pass_fds=[lock.fileno()])]
            lock.truncate(0)
            print(servers[0].pid, file=lock, flush=True)
            started = time.monotonic()
            servers[0].wait()
            unused.wait(1 - (time.monotonic() - started))


if __name__ == "__main__" and not os.fork():  # the fork leaves its starter's process tree
    try:
        keep(sys.argv[2:])
    finally:
        # Before users.lock, or the next user could take this keeper for a live one.
        os.close(int(sys.argv[1]))
