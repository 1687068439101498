"""`duly import`: another scheduler's jobs become paused jobs here, and each is accounted for."""

import fcntl
from collections.abc import Sequence
from dataclasses import dataclass

from duly import limits
from duly.agents import fault_of
from duly.importers import origins, sources
from duly.importers.arrivals import Account, Arrivals
from duly.importers.originals import Originals
from duly.jobs import editing
from duly.jobs.job import Job, flow_names
from duly.operations.deployment import Deployment
from duly.operations.start.init import ignore_in_git
from duly.policies.files import read_toml
from duly.policies.schedules import Schedule


@dataclass
class Report:
    format: sources.Format
    file: str  # where new jobs go
    jobs: list[Account]
    notes: list[str]


@dataclass
class Original:
    job: str
    still_on: bool | None  # None if the source cannot be seen from here
    how_to_turn_off: str


def import_jobs(
    deployment: Deployment,
    file: str,
    *,
    format: sources.Format | None = None,
    user: str | None = None,
    tz: str | None = None,
    dry_run: bool = False,
) -> Report:
    Schedule.parse({"tz": tz}, "--tz")
    workspace, source = deployment.workspace, sources.read(file, format, user, tz)
    target = f"beat/{source.format.removeprefix('system-')}.toml"
    deployment.engine  # noqa: B018 (loads the flows, whose names a job would hide)
    with (workspace.private() / "import.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or two imports at once would each take a job for new
        # Not the catalogue: a job that its owner has broken since is still there.
        present = {
            name: table
            for path in workspace.files("beat", "*.toml")
            for name, table in read_toml(path, str(path.relative_to(workspace.root))).items()
        }
        arrivals = Arrivals(source, workspace, present, flow_names())
        limits.JOBS.check(len(present) + len(arrivals.tables), f"With {file}, the workspace")
        if arrivals.secret_store.added and not dry_run:
            ignore_in_git(workspace.root)
            arrivals.secret_store.save()
        channels = {
            name: table
            for entry, account in zip(source.entries, arrivals.accounts, strict=True)
            for name, table in entry.channels.items()
            if account.outcome == "imported" and name not in arrivals.settings.channels
        }
        if channels and not dry_run:  # first, so that no job names one that is missing
            editing.add_channels(workspace.root / f"policies/{source.format}.toml", channels)
        if arrivals.tables and not dry_run:
            editing.add_jobs(workspace.root / target, arrivals.tables, arrivals.notes)
    notes = list(source.notes)
    if arrivals.settings.stagger:
        notes.append("This workspace staggers its jobs. `exact = true` keeps one at its time.")
    if arrivals.secret_store.added:
        notes.append("Secrets go to .env. A running `duly up` must be restarted to read them.")
    return Report(source.format, target, arrivals.accounts, notes)


def originals(jobs: Sequence[Job]) -> list[Original]:
    """Say, for each imported job, whether the old scheduler would fire it too."""
    originals = Originals()
    return [
        Original(job.name, *originals.look(job.policy.imported, job.policy.user))
        for job in jobs
        if job.policy.imported
    ]


def awaiting_resume(deployment: Deployment) -> list[Job]:
    """Return the imported jobs that are paused, and ready to take over from their originals."""
    held = held_back(deployment)
    return [job for job in _paused(deployment) if job.name not in held]


def held_back(deployment: Deployment) -> dict[str, str]:
    """Return why each of the other paused, imported jobs is not ready."""
    reasons = {}
    for job in _paused(deployment):
        if origins.was_off(job.policy):
            reasons[job.name] = "its original was off."
        elif fault := fault_of(job.policy, job.settings, deployment.workspace.root):
            reasons[job.name] = f"leave its original on, as it cannot run yet: {fault}"
    return reasons


def _paused(deployment: Deployment) -> list[Job]:
    jobs = deployment.catalogue.jobs.values()
    return [job for job in jobs if job.policy.paused and job.policy.imported]
