"""`duly import`: another scheduler's jobs become paused jobs here, with a report on each."""

import fcntl
from dataclasses import dataclass

from duly import limits
from duly.celery.flows import flow_names
from duly.config.files import read_toml
from duly.config.gitignore import ignore_in_git
from duly.config.schedules import Schedule
from duly.importers import provenance, sources
from duly.importers.plan import ImportPlan, JobReport
from duly.jobs import editing
from duly.jobs.current import job_registry
from duly.jobs.job import Job
from duly.operations.deployment import Deployment


@dataclass
class Report:
    format: sources.Format
    file: str  # where new jobs go
    jobs: list[JobReport]
    notes: list[str]


def import_jobs(
    deployment: Deployment,
    file: str,
    *,
    format: sources.Format | None = None,
    user: str | None = None,
    tz: str | None = None,
    runner: str = "duly",
    dry_run: bool = False,
) -> Report:
    Schedule.parse({"tz": tz}, "--tz")
    workspace, source = deployment.workspace, sources.read(file, format, user, tz, runner)
    target = f"beat/{source.format.removeprefix('system-')}.toml"
    deployment.engine  # noqa: B018 (loads the flows, whose names a job would hide)
    with (workspace.private() / "import.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or two imports at once would both add the same job
        # Not the job registry: a job that its owner has broken since is still there.
        present = {
            name: table
            for path in workspace.files("beat", "*.toml")
            for name, table in read_toml(path, str(path.relative_to(workspace.root))).items()
        }
        plan = ImportPlan(source, workspace, present, flow_names())
        limits.JOBS.check(len(present) + len(plan.tables), f"With {file}, the workspace")
        if plan.secret_store.added and not dry_run:
            ignore_in_git(workspace.root)
            plan.secret_store.save()
        # First, so that no job names a channel or a provider that is missing.
        if (policies := plan.policies.text()) and not dry_run:
            editing.append(workspace.root / f"policies/{source.format}.toml", [policies])
        if plan.tables and not dry_run:
            editing.add_jobs(workspace.root / target, plan.tables, plan.notes)
    notes = [*source.notes, *plan.about_channels(), *plan.about_budget()]
    return Report(source.format, target, plan.reports, notes)


def awaiting_resume(deployment: Deployment) -> list[Job]:
    """Return the imported jobs that are paused, and ready to take over from their originals."""
    held = held_back(deployment)
    return [job for job in _paused(deployment) if job.name not in held]


def held_back(deployment: Deployment) -> dict[str, str]:
    """Return why each of the other paused, imported jobs is not ready."""
    reasons = {}
    for job in _paused(deployment):
        if provenance.was_off(job.policy):
            reasons[job.name] = "its original was off."
        elif fault := job.fault():
            reasons[job.name] = f"leave its original on, as it cannot run yet: {fault}"
    return reasons


def _paused(deployment: Deployment) -> list[Job]:
    jobs = job_registry(deployment).jobs.values()
    return [job for job in jobs if job.policy.paused and job.policy.imported]
