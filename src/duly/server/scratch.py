"""A temporary server, which loads a snapshot and saves nothing."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from duly.errors import DulyError
from duly.server.private import find_program, server_command


@contextmanager
def serving(snapshot: Path, database: int) -> Iterator[str]:
    """Yield the URL of one of the snapshot's databases."""
    # Not beside the snapshot: a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="duly-") as folder:
        socket, log = Path(folder, "redis.sock"), Path(folder, "log")
        settings = {"port": 0, "unixsocket": socket, "logfile": log, "save": ""}
        settings |= {"dir": snapshot.parent, "dbfilename": snapshot.name, "databases": 1024}
        server = subprocess.Popen(server_command(settings), stdin=subprocess.DEVNULL)
        try:
            while not log.exists() or b"ready to accept" not in log.read_bytes().lower():
                if server.poll() is not None:
                    tail = "\n".join(log.read_text(errors="replace").splitlines()[-3:])
                    raise DulyError(f"{find_program()} cannot read the backup's ledger:\n{tail}")
                time.sleep(0.02)
            yield f"unix://{quote(str(socket))}?db={database}"
        finally:
            server.kill()
            server.wait()
