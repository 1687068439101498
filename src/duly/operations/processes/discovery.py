"""Loads a deployment's code in another process, to learn what it needs without holding on to it."""

import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass

from duly.errors import DefinitionError, DulyError, Unavailable
from duly.ledger.link import without_secrets
from duly.operations.deployment import Deployment
from duly.operations.processes.children import Child
from duly.runtime import unloadable


@dataclass
class Discovery:
    queues: list[str]
    scheduled: int  # jobs
    off: int  # jobs that lack a setting
    broken: dict[str, str]  # flow modules that do not load, and why
    ledger: str  # its URL, without secrets


def discover(deployment: Deployment) -> Discovery:
    """Describe the code as it is on disk now."""
    while not (found := _try(deployment)):
        pass
    return found


def _try(deployment: Deployment) -> Discovery | None:
    """Return None if a flow module ended the attempt. The next one leaves it out."""
    workspace, scratch = deployment.workspace, tempfile.TemporaryFile
    with scratch() as answer, scratch() as progress_file, scratch() as printed:
        files = [answer.fileno(), progress_file.fileno()]
        command = [__name__, *map(str, files), *filter(None, [deployment.app])]
        status = Child(command, workspace.root, printed.fileno(), files).poll(wait=True)
        answer.seek(0)
        if found := answer.read():
            return Discovery(**json.loads(found))
        if module := os.fsdecode(progress_file.read()):
            unloadable.add(workspace, module, status or 0)
            return None
        printed.seek(0)
        lines = printed.read().decode(errors="replace").strip().splitlines()
        raise DefinitionError("".join(lines[-1:]) or "The workspace's code ends as it loads.")


def _answer(file: int, here: Deployment) -> None:
    from duly.jobs.publisher import check_owner
    from duly.operations.processes.queues import queues_in_use
    from duly.operations.start import schemas

    if (here.workspace.root / ".taplo.toml").exists():
        with suppress(OSError):  # a full disk must not keep the workers from starting
            schemas.write(here.workspace.private())
    on = [job for job in here.catalogue.jobs.values() if not job.lacks]
    scheduled, off = sum(job.policy.is_scheduled for job in on), len(here.catalogue.jobs) - len(on)
    if not here.uses_private_server:
        with suppress(Unavailable):  # the scheduler looks again
            check_owner(here.engine, here.catalogue)
    ledger = without_secrets(here.ledger.link.url)
    found = Discovery(queues_in_use(here), scheduled, off, here.engine.broken, ledger)
    os.write(file, json.dumps(asdict(found)).encode())


if __name__ == "__main__":
    unloadable.progress_file = int(sys.argv[2])
    try:
        _answer(int(sys.argv[1]), Deployment(*sys.argv[3:]))
    except DulyError as error:
        print(*str(error).splitlines(), flush=True)
    os._exit(0)  # without waiting for any thread that the code has started
