"""What `duly doctor` checks of job files and the scheduler."""

import os
import re

from duly.jobs import overview
from duly.jobs.current import job_registry
from duly.operations.checks import Check, Finding, Findings
from duly.operations.deployment import Deployment

# Not jobs.toml.bak and its like, which are set aside on purpose.
_MISNAMED = re.compile(r"(?i)\.(to?ml|tmol|toml\.txt)$")


def check_configuration(deployment: Deployment) -> Findings:
    registry = job_registry(deployment)
    for problem in registry.problems:
        yield Finding("configuration", "error", problem)
    for job in registry.jobs.values():
        folder = deployment.workspace.root / os.path.expanduser(job.policy.cwd or ".")
        if not folder.is_dir():
            message = f"Job {job.name!r} runs in {folder}, which does not exist on this host."
            fix = f"Make it, or fix `cwd` in {job.source}."
            yield Finding("configuration", "warning", message, fix)
    for name in ("beat", "policies"):
        for path in deployment.workspace.files(name, "*"):
            if path.is_file() and path.suffix != ".toml" and _MISNAMED.search(path.name):
                message = f"{path.relative_to(deployment.workspace.root)} is not read."
                yield Finding("configuration", "warning", message, "End its name in .toml.")
    if off := [job for job in registry.jobs.values() if job.lacks]:
        named = ", ".join(f"{job.name} ({', '.join(job.lacks)})" for job in off[:3])
        message = f"Jobs that are off for want of a setting: {len(off):,}, such as {named}."
        yield Finding("configuration", "warning", message, "Set them in .env; `duly list` has all.")
    if not registry.problems:
        yield Finding("configuration", "ok", f"Jobs read: {len(registry.jobs):,}.")


def check_beat(deployment: Deployment) -> Findings:
    if deployment.ledger.history.beat_is_running():
        yield Finding("beat", "ok", "A scheduler is running.")
        for job in overview.overview(deployment):
            if overview.NOT_LOADED in job.notes:
                message = f"The scheduler has not loaded the job {job.name!r}, so it does not fire."
                yield Finding("beat", "error", message, "Restart beat, so that it loads new code.")
    elif any(job.policy.is_scheduled for job in job_registry(deployment).jobs.values()):
        fix = f"Run `duly up`, or `celery -A {deployment.app_name} beat`."
        yield Finding("beat", "error", "No scheduler is running, so no job fires.", fix)
    else:
        yield Finding("beat", "ok", "No job has a schedule, so no scheduler is needed.")


CHECKS = [Check("configuration", check_configuration, 10), Check("beat", check_beat, 70)]
