"""Counts what each attempt sends on sockets, so that `once` knows what a failed connection proves.

A refused connection shows that nothing went to that address. It says nothing of an earlier request
in the same call, as when a server takes a payment and then redirects. HTTP clients do not tell
these apart, and Python has no hook for sending, so the socket's methods are wrapped.
"""

import socket
import ssl
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from duly.runtime.attempt import current


@cache
def count_sends() -> None:
    for kind, name in [
        *((socket.socket, name) for name in ("send", "sendall", "sendmsg", "sendfile")),
        *((ssl.SSLSocket, name) for name in ("send", "write")),
    ]:
        setattr(kind, name, _counted(getattr(kind, name)))


def _counted(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def counted(self: socket.socket, data: Any, *args: Any, **options: Any) -> Any:
        # An event loop wakes itself with one zero byte.
        if (attempt := current.get()) and not (type(data) is bytes and data == b"\0"):
            attempt.sends += 1
        return send(self, data, *args, **options)

    return counted
