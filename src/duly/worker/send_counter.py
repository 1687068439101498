"""Counts what each attempt sends on sockets, so that `once` knows what a failed connection proves.

A refused connection shows that nothing went to that address. It says nothing of an earlier request
in the same call, as when a server takes a payment and then redirects. HTTP clients do not tell
these apart, and Python has no hook for sending, so the socket's methods are wrapped.
"""

import os
import socket
import ssl
import subprocess
from collections.abc import Callable
from functools import cache, wraps

from duly.worker.attempt import current

_SENDING_METHODS: list[tuple[object, tuple[str, ...]]] = [
    (socket.socket, ("send", "sendall", "sendmsg", "sendfile")),
    (ssl.SSLSocket, ("send", "write")),
    (subprocess.Popen, ("__init__",)),  # what another process sends cannot be seen
    (os, ("system", "fork")),
]


@cache
def count_sends() -> None:
    for owner, names in _SENDING_METHODS:
        for name in names:
            setattr(owner, name, _counted(getattr(owner, name)))


def _counted(send: Callable[..., object]) -> Callable[..., object]:
    @wraps(send)
    def counted(*args: object, **options: object) -> object:
        # An event loop wakes itself with one zero byte.
        if (attempt := current.get()) and args[1:] != (b"\0",):
            attempt.sends += 1
        return send(*args, **options)

    return counted
