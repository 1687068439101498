"""A capsule: the fresh folder or git worktree in which one run does its work."""

import os
from pathlib import Path

from pydantic import BaseModel

from duly.errors import Final, UsageError
from duly.policies.stages import Sandbox
from duly.runtime.commands import Command
from duly.runtime.context import current_attempt
from duly.stages import findings, sandbox
from duly.stages.git import git, quietly, shared_folder, unlock
from duly.stages.run_info import stage_of

STEP = findings.CAPSULE
_HARMLESS = ("PATH", "LANG", "LC_ALL", "TZ")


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
        if shared_folder(self.path) != shared_folder(self.repo):
            raise self._uncommittable(f"it is no longer a worktree of {self.repo}")
        # git would record only a pointer to such a folder, and none of its files.
        new = self.git("ls-files", "-z", "--others", "--exclude-standard").split("\0")
        if inner := next((name for name in new if name.endswith("/")), None):
            raise self._uncommittable(f"{inner} is a git repository of its own")
        unlock(self.path, "index", "HEAD", f"refs/heads/{self.branch}")
        self._return_to(self.branch)
        self.git("add", "--all")
        if self.git("diff", "--cached", "--name-only", "--no-ext-diff"):
            known = quietly(self.path, "config", "user.email")
            author = () if known else ("-c", "user.name=duly", "-c", "user.email=duly@localhost")
            self.git(*author, "commit", "--quiet", "--message", message)
        return self.git("rev-parse", "HEAD") != self.start

    def _return_to(self, branch: str) -> None:
        """The work may have gone to another branch or commit. Neither side may lose its commits."""
        if quietly(self.path, "symbolic-ref", "HEAD") == (ref := f"refs/heads/{branch}"):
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
        at_start = quietly(self.path, "rev-parse", f"{self.start}:{file.relative_to(self.path)}")
        return at_start is not None and at_start == self.git("hash-object", "--", str(file))

    def wrapper(self) -> list[str]:
        """git's own files are read-only in a sandbox, or its settings would be a way out."""
        if not self.sandbox:
            return []
        of_git = [shared_folder(self.repo), self.path / ".git"] if self.repo else []
        return sandbox.wrapper(self.sandbox, self.path, self.workspace, of_git)

    def options(self, env: dict[str, str]) -> dict[str, object]:
        """Return what a command or a prompt needs to run inside. `env` is what its job lists."""
        given = {name: f"${{{name}}}" for name in _HARMLESS if os.environ.get(name)}
        given |= {"DULY_CAPSULE": str(self.path), "DULY_WORKSPACE": str(self.workspace)}
        # Or git, in a plain folder, would find the workspace's repository above it.
        given["GIT_CEILING_DIRECTORIES"] = str(self.path.parent)
        inside = {"cwd": str(self.path), "inherit_env": False, "wrapper": self.wrapper()}
        return inside | {"env": given | env}


def current() -> Capsule | None:
    """Return the capsule of the calling step's run, or of the run that it is a child of."""
    attempt = current_attempt()
    ledger, run = attempt.context.ledger, attempt.claim.run
    while (record := ledger.runs.get(run)).get("parent"):
        run = record["parent"].partition(" ")[2]
    if not (stage := stage_of(ledger, record | {"id": run}, STEP)):
        return None
    capsule = Capsule.model_validate(ledger.values.read(run, stage["output"]))
    if not capsule.path.is_dir():
        raise Final(
            f"The capsule {capsule.path} is gone. `duly retry {run} --from capsule` makes a new "
            "one, and does the work again."
        )
    return capsule


def current_capsule() -> Capsule:
    """Return the capsule that the calling step's job works in."""
    if not (capsule := current()):
        raise UsageError("This run has no capsule. Run it as a job that sets `capsule`.")
    return capsule


def enclosed(spec: Command) -> Command:
    return spec.model_copy(update=current_capsule().options(spec.env))
