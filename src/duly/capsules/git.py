"""The git commands that capsules use."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from duly.errors import DulyError, Final
from duly.secrets import redact

# The work may have written anything in its tree, and a hook there would run with duly's secrets.
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class GitFailed(DulyError):
    """git ended with a status other than zero."""


def git(folder: Path, *words: str) -> str:
    """Run git on the repository or worktree whose top is `folder`, and never on one around it."""
    env = {name: x for name, x in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    try:
        done = subprocess.run(
            ["git", "-C", folder, *_NO_HOOKS, *words],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except FileNotFoundError:
        raise Final("A capsule with a `repo` needs git. Install it on the worker's host.") from None
    if done.returncode:
        told = " ".join((done.stderr or done.stdout).split())[-1000:]
        verb = next(word for word in words if word.replace("-", "").isalpha() and word[0] != "-")
        raise GitFailed(redact(f"git {verb} failed in {folder}: {told}"))
    return done.stdout.strip()


def try_git(folder: Path, *words: str) -> str | None:
    """Like `git`, but return None if it fails."""
    with suppress(GitFailed):
        return git(folder, *words)
    return None


def fetch_base(repo: Path, base: str | None, remote: str | None) -> tuple[str | None, str, str]:
    """Return the remote, the base branch and its newest commit, which is the remote's if any."""
    if not any((repo / sign).exists() for sign in (".git", "HEAD")):
        raise Final(f"{repo} is not the top of a git repository. Fix the capsule's `repo`.")
    remote = remote or ("origin" if "origin" in git(repo, "remote").split() else None)
    if remote and not base:
        head = git(repo, "ls-remote", "--symref", remote, "HEAD")
        base = found[1] if (found := re.match(r"ref: refs/heads/(\S+)", head)) else None
    if not (base := base or try_git(repo, "symbolic-ref", "--short", "HEAD")):
        raise Final(f"{repo} is on no branch. Give the capsule a `base`.")
    ref = f"refs/remotes/{remote}/{base}" if remote else f"refs/heads/{base}"
    if remote:
        # Leave FETCH_HEAD alone: the clone's owner may be in the middle of a `git pull`.
        options = ("--quiet", "--no-tags", "--no-write-fetch-head")
        git(repo, "fetch", *options, remote, f"+refs/heads/{base}:{ref}")
    if not (commit := try_git(repo, "rev-parse", "--verify", f"{ref}^{{commit}}")):
        raise Final(f"{repo} has no commit on a branch {base!r}. Fix the capsule's `base`.")
    return remote, base, commit


def common_dir(folder: Path) -> Path:
    """Return the folder that a repository and all of its worktrees have in common."""
    return (folder / git(folder, "rev-parse", "--git-common-dir")).resolve()


def remove_stale_locks(folder: Path, *names: str) -> None:
    """Remove the locks that a killed git has left on files which only one capsule uses."""
    asked = (word for name in names for word in ("--git-path", f"{name}.lock"))
    for path in (try_git(folder, "rev-parse", *asked) or "").splitlines():
        (folder / path).unlink(missing_ok=True)
