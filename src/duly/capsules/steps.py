"""Making and removing capsules. Each is .duly/capsules/JOB/NAME, with NAME.json beside it."""

import fcntl
import hashlib
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from duly import atomic
from duly.capsules import capsule as capsules
from duly.capsules import sandbox, views
from duly.capsules.capsule import Capsule
from duly.capsules.git import fetch_base, git, remove_stale_locks, try_git
from duly.capsules.settings import CapsulePolicy
from duly.celery.steps import step
from duly.config.files import expand
from duly.config.workspace import Workspace
from duly.errors import DulyError
from duly.jobs.run_info import STAMP, RunInfo, current_workspace
from duly.ledger import Ledger
from duly.worker.context import current_attempt

logger = logging.getLogger("duly")
_NOTHING_TO_INSPECT = ("succeeded", "skipped")  # the states of runs whose capsules can go


@step(name=views.CAPSULE)
def build(policy: CapsulePolicy, tz: str) -> Capsule:
    run_info, workspace = RunInfo.current(tz), current_workspace()
    job, name = run_info.run["name"], f"{run_info.slot:{STAMP}}-{run_info.short_id}"
    capsule = Capsule(
        run=run_info.run["id"],
        job=job,
        host=current_attempt().context.app.home,
        workspace=workspace.root.resolve(),
        path=workspace.private("capsules", job).resolve() / name,
        sandbox=policy.sandbox,
        trial=run_info.is_dry_run,
    )
    with run_info.ledger.store.if_reachable():
        _remove_leftovers(run_info.ledger, workspace, job)
    if policy.repo:
        path = Path(expand(policy.repo, "`capsule.repo`")).expanduser()
        capsule.repo = repo = (workspace.root / path).resolve()
        capsule.branch = f"duly/{job.replace('.', '-')}/{name}"
    with locked(capsule):
        if policy.repo:
            capsule.remote, capsule.base, capsule.start = fetch_base(
                repo, policy.base, policy.remote
            )
            _back_up_branch(capsule, repo)
        _delete_files(capsule)
        # Written first, so that `duly clean` finds whatever a crash leaves.
        atomic.write(_metadata_file(capsule), capsule.model_dump_json().encode())
        if capsule.branch and capsule.start:
            where = (capsule.branch, str(capsule.path), capsule.start)
            git(repo, "worktree", "add", "--quiet", "--no-track", "-B", *where)
        else:
            capsule.path.mkdir()
    if capsule.sandbox:
        sandbox.check_starts(capsule.wrapper())
    return capsule


@step(name=views.RELEASE)
def release() -> str | None:
    """Remove the run's capsule. Return its branch, if that holds work which is nowhere else."""
    attempt = current_attempt()
    capsule = capsules.of_run(attempt.context.ledger, attempt.claim.run)
    if not capsule or not _metadata_file(capsule).exists():
        return None
    try:
        with locked(capsule):
            return remove(capsule, keep_work=True)
    except (DulyError, OSError) as error:  # the run has done its work, so it must not fail
        logger.warning("The capsule %s stays until `duly clean`: %s", capsule.path, error)
        return None


def on_this_host(workspace: Workspace, job: str = "*") -> Iterator[Capsule]:
    """Yield the capsules on this host."""
    for file in sorted(workspace.root.glob(f".duly/capsules/{job}/*.json")):
        with suppress(FileNotFoundError):
            capsule = Capsule.model_validate_json(file.read_bytes())
            capsule.path = file.with_suffix("")  # the workspace may have been copied or moved
            yield capsule


def remove(capsule: Capsule, *, keep_work: bool) -> str | None:
    """Remove a capsule, under its lock. Return its branch if that stays, for unpushed work."""
    stays = False
    if capsule.repo and keep_work and not capsule.trial:
        if capsule.path.exists():
            capsule.commit(f"Keep the work of {capsule.run}")
            # Rename before deleting, or after a crash a half-deleted tree would be committed.
            capsule.path.rename(capsule.path.with_suffix(".spent"))
        head = try_git(capsule.repo, "rev-parse", f"refs/heads/{capsule.branch}")
        pushed = try_git(
            capsule.repo, "rev-parse", f"refs/remotes/{capsule.remote}/{capsule.branch}"
        )
        stays = head not in (None, capsule.start, pushed)
    _delete_files(capsule)
    if capsule.repo and capsule.branch and not stays:
        try_git(capsule.repo, "branch", "--delete", "--force", capsule.branch)
    _metadata_file(capsule).unlink(missing_ok=True)
    return capsule.branch if stays else None


@contextmanager
def locked(capsule: Capsule) -> Iterator[None]:
    """Lock the capsule's repository or job. git fails if two fetch one branch at once."""
    name = hashlib.sha256(os.fsencode(capsule.repo or capsule.job)).hexdigest()[:16]
    with (capsule.path.parents[1] / f".{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _remove_leftovers(ledger: Ledger, workspace: Workspace, job: str) -> None:
    """A run that was skipped, or ended while this host was away, never released its capsule."""
    found = {capsule.run: capsule for capsule in on_this_host(workspace, job)}
    for run in ledger.history.records(list(found)):
        if run["state"] in _NOTHING_TO_INSPECT:
            with suppress(DulyError, OSError), locked(capsule := found[run["id"]]):
                if (
                    ledger.runs.get(capsule.run)["state"] in _NOTHING_TO_INSPECT
                ):  # it may have been retried
                    remove(capsule, keep_work=run["state"] == "succeeded")


def _back_up_branch(capsule: Capsule, repo: Path) -> None:
    """Copy a branch that outlived its capsule before it is reset: a person may have added to it."""
    head = try_git(repo, "rev-parse", "--verify", f"refs/heads/{capsule.branch}")
    if head and not _metadata_file(capsule).exists():
        git(repo, "branch", "--force", f"{capsule.branch}-was-{head[:7]}", head)


def _metadata_file(capsule: Capsule) -> Path:
    return capsule.path.with_suffix(".json")


def _delete_files(capsule: Capsule) -> None:
    for folder in (capsule.path, capsule.path.with_suffix(".spent")):
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            _make_writable(folder)
            shutil.rmtree(folder)
    if capsule.repo:
        # The second --force is for a worktree that a killed `git worktree add` left locked.
        try_git(capsule.repo, "worktree", "remove", "--force", "--force", str(capsule.path))
        remove_stale_locks(capsule.repo, f"refs/heads/{capsule.branch}")


def _make_writable(folder: Path) -> None:
    """Some tools leave folders read-only, and nothing can be deleted from those."""
    folder.chmod(stat.S_IRWXU)
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            if not inner.is_symlink():
                inner.chmod(stat.S_IRWXU)
