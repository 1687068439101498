"""Guards against flow modules whose import hangs or kills the process, which `except` cannot catch.

`duly up` first imports the flows in a throwaway process. A module that kills it is listed in a file,
and every process of the workspace skips that module until it is edited.
"""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from duly import atomic, limits
from duly.config.workspace import Workspace
from duly.worker import processes

# Set in the throwaway process: the descriptor of a file that names the module being imported.
progress_file: int | None = None


@contextmanager
def watched(module: str) -> Iterator[None]:
    if progress_file is None:
        yield
        return
    os.pwrite(progress_file, os.fsencode(module), 0)
    signal.alarm(limits.IMPORT_SECONDS.value)  # with no handler, so it ends C code too
    try:
        yield
    finally:
        signal.alarm(0)
        os.ftruncate(progress_file, 0)


def known(workspace: Workspace) -> dict[str, str]:
    """Return the modules to leave out, and why."""
    return {x: why for x, (why, mtime) in _read(workspace).items() if mtime == _mtime(workspace, x)}


def add(workspace: Workspace, module: str, status: int) -> None:
    """List a module. `status` is the exit code of the process that tried to import it."""
    why = f"importing it, Python {processes.describe_exit(status)}"
    if status == -signal.SIGALRM:
        why = f"it took over {limits.IMPORT_SECONDS.value} s ({limits.IMPORT_SECONDS.setting})"
    why += ". It is left out until it changes, or `duly up` starts again."
    known = _read(workspace) | {module: (why, _mtime(workspace, module))}
    atomic.write(workspace.private() / _file(workspace).name, json.dumps(known).encode())


def forget(workspace: Workspace) -> None:
    _file(workspace).unlink(missing_ok=True)


def _file(workspace: Workspace) -> Path:
    return workspace.root / ".duly" / "unloadable.json"


def _read(workspace: Workspace) -> dict[str, tuple[str, int | None]]:
    try:
        return dict(json.loads(_file(workspace).read_bytes()))
    except (OSError, ValueError):  # there is none, or a power cut has emptied it
        return {}


def _mtime(workspace: Workspace, module: str) -> int | None:
    path = workspace.root / module
    return path.stat().st_mtime_ns if path.exists() else None
