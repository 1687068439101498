"""A job's `capsule` option."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, StrictBool, model_validator

from duly.config.base import ConfigModel
from duly.jobs.policy import JobPolicy
from duly.jobs.stage_options import Text


def _git_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w./+@-]*", text) or ".." in text:
        raise ValueError('write a plain name, such as "main" or "origin"')
    return text


def _table_or_bool(value: object) -> object:
    """Read `true` as a table of defaults, and `false` as no table."""
    if not isinstance(value, bool | dict | ConfigModel | None):
        raise ValueError("write true, or a table of options")
    return {} if value is True else None if value is False else value


GitName = Annotated[str, AfterValidator(_git_name)]


class Sandbox(ConfigModel):
    network: StrictBool = False
    """Opens the network, with the host's loopback."""
    read: list[Text] = []
    """Further paths that it may read.

    It can always read the system's programs and libraries, the worker's Python and the repository's
    `.git`. So `git diff` works, and `git commit` does not.
    """
    write: list[Text] = []
    """Further paths that it may write.

    It can always write the capsule, and an empty `/tmp` and home.
    """


class CapsulePolicy(ConfigModel):
    repo: Text | None = None
    """A git clone to make a worktree of. With none, the capsule is an empty folder.

    The clone is on the worker's host, relative to the workspace, and needs git 2.29. The run's
    branch, `duly/JOB/SLOT-MARK`, stays unless it has no commits or has been pushed. duly's own git
    commands run no hooks, not even those of Git LFS. A worktree that no commit can hold stays, with
    a warning.
    """
    base: GitName | None = None
    """The branch to start from. By default the remote's default branch.

    With no remote it is the clone's current branch.
    """
    remote: GitName | None = None
    """Where the base is fetched from. By default `origin`."""
    sandbox: Annotated[Sandbox | None, BeforeValidator(_table_or_bool)] = None
    """Confines its commands with bubblewrap.

    The workspace's `.env` and `.duly` stay hidden, whatever is listed.
    """

    @model_validator(mode="after")
    def _needs_a_repo(self) -> Self:
        if (self.base or self.remote) and not self.repo:
            raise ValueError("`base` and `remote` need a `repo`")
        if self.repo and re.match(r"\w+://|[\w.-]+@[\w.-]+:", self.repo):
            raise ValueError("`repo` is the path of a clone on the worker's host. Clone it first")
        return self


class CapsuleOptions(JobPolicy):
    capsule: Annotated[CapsulePolicy | None, BeforeValidator(_table_or_bool)] = None
    """Gives each run a folder of its own.

    The work and its checks run there, and `when` and `hydrate` in the workspace. A prompt's file
    tools are confined to it. Commands and Claude Code get the job's `env`, and besides only PATH,
    HOME, USER, LOGNAME, SHELL, LANG, LC_ALL, TZ, DULY_RUN, DULY_JOB, DULY_SLOT, DULY_CAPSULE,
    DULY_WORKSPACE and GIT_CEILING_DIRECTORIES.
    """

    @model_validator(mode="after")
    def _fits_a_capsule(self) -> Self:
        if self.capsule and (self.cwd or self.user):
            option = "cwd" if self.cwd else "user"
            raise ValueError(f"a job in a `capsule` has no `{option}` of its own")
        if self.capsule and self.capsule.sandbox and self.flow:
            raise ValueError("a flow's steps run inside the worker, so no `sandbox` can hold them")
        return self


JOB_OPTIONS = [CapsuleOptions]
