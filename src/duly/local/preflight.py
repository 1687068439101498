"""Loads the workspace's code in a child process, to learn whether it loads and what it needs.

`duly up` must not import that code itself: it could not load an edit, and a crash would end it.
"""

import json
import os
import tempfile
from dataclasses import dataclass

from duly.errors import DefinitionError
from duly.local.children import Child
from duly.operations.deployment import Deployment
from duly.worker import import_guard


@dataclass
class Preflight:
    queues: list[str]
    scheduled_jobs: int
    jobs_off: int  # because they lack a setting
    broken_modules: dict[str, str]  # flow modules that do not load, and why
    ledger_url: str  # without secrets


def preflight(deployment: Deployment) -> Preflight:
    """Describe the code as it is on disk now."""
    while not (result := _attempt(deployment)):
        pass
    return result


def _attempt(deployment: Deployment) -> Preflight | None:
    """Return None if a flow module hung or ended the child. The next attempt leaves it out."""
    workspace, temporary = deployment.workspace, tempfile.TemporaryFile
    with temporary() as result, temporary() as progress, temporary() as printed:
        fds = [result.fileno(), progress.fileno()]
        command = ["duly.local.preflight_child", *map(str, fds), *filter(None, [deployment.app])]
        status = Child(deployment, command, printed.fileno(), fds).wait()
        result.seek(0)
        if fields := result.read():
            return Preflight(**json.loads(fields))
        if module := os.fsdecode(progress.read()):
            import_guard.add(workspace, module, status)
            return None
        printed.seek(0)
        lines = printed.read().decode(errors="replace").strip().splitlines()
        raise DefinitionError("".join(lines[-1:]) or "The workspace's code ends as it loads.")
