"""Where a workspace's web process listens. The address is kept in `.duly/` for other commands."""

import errno
import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from duly.config.workspace import Workspace
from duly.errors import UsageError
from duly.web.app import ROUTES

DEFAULT_PORT = 8040
_FILE = "web.url"


def listen(host: str, port: int | None, *, fixed: bool) -> socket.socket:
    """Open the port. If none is given and the default is busy, take a free one, unless `fixed`."""
    number = DEFAULT_PORT if port is None else port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, number), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and port is None and not fixed:
            return listen(host, 0, fixed=True)
        why = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"Port {number} on {host} cannot be used: {why}. Choose another with --port or --host."
        ) from None
    # asyncio does not set this for such a socket, and each answer's body would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def needs_fixed_port(workspace: Workspace) -> bool:
    return any(route.needs_fixed_port(workspace) for route in ROUTES.items)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def announced(workspace: Workspace, url: str) -> Iterator[None]:
    """Publish the address for `find` while the block runs, unless another process has done so."""
    with (workspace.private() / _FILE).open("a") as file:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            print(url, file=file, flush=True)
        yield


def find(workspace: Workspace) -> str | None:
    """Return the address, such as http://127.0.0.1:8040, if a web process is running."""
    with suppress(FileNotFoundError), (workspace.root / ".duly" / _FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:  # the lock ends with its process, however that ends
            return file.read().strip() or None
    return None
