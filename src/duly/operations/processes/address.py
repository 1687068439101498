"""Where a workspace's web process listens. The address is kept in `.duly/` for other commands."""

import errno
import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from duly.errors import UsageError
from duly.workspace import Workspace

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8040
_FILE = "web.url"


def listen(host: str, port: int | None, *, fixed: bool) -> socket.socket:
    """Open the port. The default gives way to a free one, unless senders know it as `fixed`."""
    number = DEFAULT_PORT if port is None else port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, number), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and port is None and not fixed:
            return listen(host, 0, fixed=True)
        why = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"Port {number} on {host} cannot be used: {why}. Choose another with --port or --host."
        ) from None


def may_have_hooks(workspace: Workspace) -> bool:
    """A glance that imports nothing, so that a workspace without hooks pays nothing for them."""
    return any(
        x.is_file() and b"hooks" in x.read_bytes() for x in workspace.files("policies", "*.toml")
    )


def has_senders(workspace: Workspace) -> bool:
    """Whether any hook has its secret, so that something outside may count on the port."""
    if not may_have_hooks(workspace):
        return False
    from duly.policies.settings import read_settings

    return any(not hook.lacks() for hook in read_settings(workspace).hooks.values())


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def announced(workspace: Workspace, url: str) -> Iterator[None]:
    """Keep the address while the block runs, unless another process of the workspace came first."""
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
