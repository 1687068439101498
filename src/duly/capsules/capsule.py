"""A capsule: the fresh folder or git worktree in which one run does its work."""

import os
from pathlib import Path

from pydantic import BaseModel

from duly.capsules import sandbox, views
from duly.capsules.git import common_dir, git, remove_stale_locks, try_git
from duly.capsules.settings import Sandbox
from duly.errors import Final, UsageError
from duly.jobs.run_info import stage_of
from duly.ledger import Ledger
from duly.ledger.records import parent_of
from duly.worker.context import current_attempt

_INHERITED_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ")


class Capsule(BaseModel):
    run: str
    job: str
    host: str
    workspace: Path
    path: Path
    repo: Path | None = None
    branch: str | None = None
    remote: str | None = None
    base: str | None = None
    start: str | None = None  # the commit that the branch began at
    sandbox: Sandbox | None = None
    trial: bool = False  # of a sample or a shadow run, which leaves no branch

    def git(self, *words: str) -> str:
        return git(self.path, *words)

    def commit(self, message: str) -> bool:
        """Commit all that the work has left. Return whether the branch differs from its start."""
        if not self.branch or not self.repo:
            raise UsageError(f"The capsule of {self.job!r} is a plain folder. Give it a `repo`.")
        if common_dir(self.path) != common_dir(self.repo):
            raise self._uncommittable(f"it is no longer a worktree of {self.repo}")
        # git would record only a pointer to such a folder, and none of its files.
        new = self.git("ls-files", "-z", "--others", "--exclude-standard").split("\0")
        if inner := next((name for name in new if name.endswith("/")), None):
            raise self._uncommittable(f"{inner} is a git repository of its own")
        remove_stale_locks(self.path, "index", "HEAD", f"refs/heads/{self.branch}")
        self._check_out(self.branch)
        self.git("add", "--all")
        if self.git("diff", "--cached", "--name-only", "--no-ext-diff"):
            known = try_git(self.path, "config", "user.email")
            author = () if known else ("-c", "user.name=duly", "-c", "user.email=duly@localhost")
            self.git(*author, "commit", "--quiet", "--message", message)
        return self.git("rev-parse", "HEAD") != self.start

    def _check_out(self, branch: str) -> None:
        """Return to the capsule's branch if the work has left it, without losing any commit."""
        if try_git(self.path, "symbolic-ref", "HEAD") == (ref := f"refs/heads/{branch}"):
            return
        if not self.git("rev-list", "-1", "--ignore-missing", ref, "^HEAD", f"^{self.start}", "--"):
            self.git("checkout", "--quiet", "-B", branch)
        elif not self.git("rev-list", "-1", "HEAD", f"^{ref}", "--"):
            self.git("checkout", "--quiet", branch, "--")
        else:
            raise self._uncommittable(f"its HEAD and {branch} each have commits of their own")

    def _uncommittable(self, why: str) -> Final:
        return Final(
            f"The work in {self.path} cannot be committed: {why}. Put that right there, or save "
            "what you need and delete the folder."
        )

    def is_as_on_base(self, file: Path) -> bool:
        """Whether a file came with the worktree, and the work has not changed it."""
        if not self.start or not file.is_relative_to(self.path):
            return False
        at_start = try_git(self.path, "rev-parse", f"{self.start}:{file.relative_to(self.path)}")
        return at_start is not None and at_start == self.git("hash-object", "--", str(file))

    def wrapper(self) -> list[str]:
        """Return the sandbox's command prefix. Writable git settings would let the work escape."""
        if not self.sandbox:
            return []
        of_git = [common_dir(self.repo), self.path / ".git"] if self.repo else []
        return sandbox.wrapper(self.sandbox, self.path, self.workspace, of_git)

    def options(self, env: dict[str, str]) -> dict[str, object]:
        """Return what a command or a prompt needs to run inside. `env` is what its job lists."""
        given = {name: f"${{{name}}}" for name in _INHERITED_VARIABLES if os.environ.get(name)}
        given |= {"DULY_CAPSULE": str(self.path), "DULY_WORKSPACE": str(self.workspace)}
        # Or git, in a plain folder, would find the workspace's repository above it.
        given["GIT_CEILING_DIRECTORIES"] = str(self.path.parent)
        inside = {"cwd": str(self.path), "inherit_env": False, "wrapper": self.wrapper()}
        return inside | {"env": given | env}


def of_run(ledger: Ledger, run: str) -> Capsule | None:
    """Return the capsule that a run has made, even if it has been removed since."""
    stage = stage_of(ledger, ledger.runs.get(run) | {"id": run}, views.CAPSULE)
    return Capsule.model_validate(ledger.values.read(run, stage["output"])) if stage else None


def current() -> Capsule | None:
    """Return the capsule of the calling step's run, or of the run that it is a child of."""
    attempt = current_attempt()
    ledger, run = attempt.context.ledger, attempt.claim.run
    while parent := parent_of(ledger.runs.get(run)):
        run = parent
    if not (capsule := of_run(ledger, run)):
        return None
    if not capsule.path.is_dir():
        raise Final(
            f"The capsule {capsule.path} is gone. `duly retry {run} --from capsule` makes a new "
            "one, and does the work again."
        )
    return capsule


def current_capsule() -> Capsule:
    """Return the capsule that the calling step's job works in, also from a child flow.

    A Python step keeps the worker's folder and environment, and finds the capsule at `.path`.
    """
    if not (capsule := current()):
        raise UsageError("This run has no capsule. Run it as a job that sets `capsule`.")
    return capsule
