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
from duly.celery.steps import step
from duly.errors import DulyError
from duly.ledger import Ledger
from duly.policies.files import expand
from duly.policies.stages import CapsulePolicy
from duly.runtime.context import current_attempt
from duly.stages import capsules, findings, sandbox
from duly.stages.capsules import Capsule
from duly.stages.git import clean_base, git, quietly, unlock
from duly.stages.run_info import STAMP, RunInfo, here, stage_of
from duly.workspace import Workspace

logger = logging.getLogger("duly")
SPENT = ("succeeded", "skipped")  # runs whose capsules nobody will want to look at


@step(name=capsules.STEP)
def build(policy: CapsulePolicy, tz: str) -> Capsule:
    run_info, workspace = RunInfo.current(tz), here()
    job, name = run_info.run["name"], f"{run_info.slot:{STAMP}}-{run_info.mark}"
    capsule = Capsule(
        run=run_info.run["id"],
        job=job,
        host=current_attempt().context.program.home,
        workspace=workspace.root.resolve(),
        path=workspace.private("capsules", job).resolve() / name,
        sandbox=policy.sandbox,
        trial=run_info.is_trial,
    )
    _tidy(run_info.ledger, workspace, job)
    if policy.repo:
        path = Path(expand(policy.repo, "`capsule.repo`")).expanduser()
        capsule.repo = repo = (workspace.root / path).resolve()
        capsule.branch = f"duly/{job.replace('.', '-')}/{name}"
    with locked(capsule):
        if policy.repo:
            capsule.remote, capsule.base, capsule.start = clean_base(
                repo, policy.base, policy.remote
            )
            _set_aside(capsule, repo)
        _clear(capsule)
        _label(capsule)  # first, so that `duly clean` finds whatever a crash leaves
        if capsule.branch and capsule.start:
            where = (capsule.branch, str(capsule.path), capsule.start)
            git(repo, "worktree", "add", "--quiet", "--no-track", "-B", *where)
        else:
            capsule.path.mkdir()
    if capsule.sandbox:
        sandbox.prove(capsule.wrapper())
    return capsule


@step(name=findings.RELEASE)
def release() -> str | None:
    """Remove the run's capsule. Return its branch, if that holds work which is nowhere else."""
    attempt = current_attempt()
    ledger, run = attempt.context.ledger, attempt.claim.run
    stage = stage_of(ledger, ledger.runs.get(run) | {"id": run}, capsules.STEP)
    capsule = stage and Capsule.model_validate(ledger.values.read(run, stage["output"]))
    if not capsule or not _label_of(capsule).exists():
        return None
    try:
        with locked(capsule):
            return remove(capsule, keep_work=True)
    except (DulyError, OSError) as error:  # all else is done, and is not to be failed for this
        logger.warning("The capsule %s stays until `duly clean`: %s", capsule.path, error)
        return None


def kept(workspace: Workspace, job: str = "*") -> Iterator[Capsule]:
    """Yield the capsules on this host."""
    for label in sorted(workspace.root.glob(f".duly/capsules/{job}/*.json")):
        with suppress(FileNotFoundError):
            capsule = Capsule.model_validate_json(label.read_bytes())
            capsule.path = label.with_suffix("")  # in a copy of the workspace, its own
            yield capsule


def remove(capsule: Capsule, *, keep_work: bool) -> str | None:
    """Remove a capsule, under its lock. Return its branch if that stays, for unpushed work."""
    stays = False
    if capsule.repo and keep_work and not capsule.trial:
        if capsule.path.exists():
            capsule.commit(f"Keep the work of {capsule.run}")
            # Out of the way in one move: a crash must not leave half a tree to be committed.
            capsule.path.rename(capsule.path.with_suffix(".spent"))
        head = quietly(capsule.repo, "rev-parse", f"refs/heads/{capsule.branch}")
        pushed = quietly(
            capsule.repo, "rev-parse", f"refs/remotes/{capsule.remote}/{capsule.branch}"
        )
        stays = head not in (None, capsule.start, pushed)
    _clear(capsule)
    if capsule.repo and capsule.branch and not stays:
        quietly(capsule.repo, "branch", "--delete", "--force", capsule.branch)
    _label_of(capsule).unlink(missing_ok=True)
    return capsule.branch if stays else None


@contextmanager
def locked(capsule: Capsule) -> Iterator[None]:
    """One at a time in a repository, where git would refuse a second fetch of the same branch."""
    name = hashlib.sha256(os.fsencode(capsule.repo or capsule.job)).hexdigest()[:16]
    with (capsule.path.parents[1] / f".{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _tidy(ledger: Ledger, workspace: Workspace, job: str) -> None:
    """A run that was skipped, or ended while this host was away, never released its capsule."""
    found = {capsule.run: capsule for capsule in kept(workspace, job)}
    for run in ledger.history.records(list(found)):
        if run["state"] in SPENT:
            with suppress(DulyError, OSError), locked(capsule := found[run["id"]]):
                if ledger.runs.get(capsule.run)["state"] in SPENT:  # it may have been retried
                    remove(capsule, keep_work=run["state"] == "succeeded")


def _set_aside(capsule: Capsule, repo: Path) -> None:
    """A branch that has outlived its capsule is the owner's, who may have added to it."""
    head = quietly(repo, "rev-parse", "--verify", f"refs/heads/{capsule.branch}")
    if head and not _label_of(capsule).exists():
        git(repo, "branch", "--force", f"{capsule.branch}-was-{head[:7]}", head)


def _label_of(capsule: Capsule) -> Path:
    return capsule.path.with_suffix(".json")


def _label(capsule: Capsule) -> None:
    atomic.write(_label_of(capsule), capsule.model_dump_json().encode())


def _clear(capsule: Capsule) -> None:
    for folder in (capsule.path, capsule.path.with_suffix(".spent")):
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            _open_up(folder)
            shutil.rmtree(folder)
    if capsule.repo:
        # Twice, for one that git locked while it was making it.
        quietly(capsule.repo, "worktree", "remove", "--force", "--force", str(capsule.path))
        unlock(capsule.repo, f"refs/heads/{capsule.branch}")


def _open_up(folder: Path) -> None:
    """Some tools leave folders read-only, and nothing can be deleted from those."""
    folder.chmod(stat.S_IRWXU)
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            if not inner.is_symlink():
                inner.chmod(stat.S_IRWXU)
