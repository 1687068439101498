"""The child process of preflight.py: `python -m ... RESULT_FD PROGRESS_FD [APP]`."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict

from duly.errors import DulyError, Unavailable
from duly.jobs.current import job_registry
from duly.jobs.publisher import check_owner
from duly.ledger.connection import without_secrets
from duly.local import schemas
from duly.local.preflight import Preflight
from duly.local.queues import queues_in_use
from duly.operations.deployment import Deployment
from duly.worker import import_guard


def describe(deployment: Deployment) -> Preflight:
    if (deployment.workspace.root / ".taplo.toml").exists():
        with suppress(OSError):  # a full disk must not keep the workers from starting
            schemas.write(deployment.workspace.private())
    registry = job_registry(deployment)
    if not deployment.uses_private_server:
        with suppress(Unavailable):  # the scheduler checks this too
            check_owner(deployment.engine, job_registry(deployment, dynamic=False))
    enabled = [job for job in registry.jobs.values() if not job.lacks]
    return Preflight(
        queues=queues_in_use(deployment),
        scheduled_jobs=sum(job.policy.is_scheduled for job in enabled),
        jobs_off=len(registry.jobs) - len(enabled),
        broken_modules=deployment.engine.broken,
        ledger_url=without_secrets(deployment.ledger.connection.url),
    )


if __name__ == "__main__":
    import_guard.progress_file = int(sys.argv[2])
    try:
        result = describe(Deployment(*sys.argv[3:]))
        os.write(int(sys.argv[1]), json.dumps(asdict(result)).encode())
    except DulyError as error:
        print(*str(error).splitlines(), flush=True)
    os._exit(0)  # without waiting for any thread that the user's code has started
