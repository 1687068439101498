"""How much memory the private server may use, and how much disk its accepted runs may yet need.

daemon.py uses this, so it can import only the standard library.
"""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_RUN_BYTES = 8192  # that a run of a few steps adds to the append-only file
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_memory() -> int:
    """Half of the memory. The rest is for steps, and for the fork that rewrites the server's file."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            total = min(total, int(Path(path).read_text()))
    return total // 2


def disk_reserve(address: str, least: int) -> int:
    """Return `least`, plus room for a rewrite, which copies all the data, and for the open runs."""
    reply = send(address, "ZCARD duly:open", "INFO memory")
    found = re.match(rb"(?s):(\d+)\r\n.*?used_memory:(\d+)", reply)
    return least + int(found[1]) * _RUN_BYTES + int(found[2]) if found else least


def send(address: str, *commands: str) -> bytes:
    """Return the server's replies as they are, or nothing if it does not answer."""
    with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        server.settimeout(1)
        server.connect(address)
        server.sendall("".join(f"{command}\r\n" for command in (*commands, "QUIT")).encode())
        return b"".join(iter(lambda: server.recv(65536), b""))
    return b""
