import subprocess

import pytest
from models.conftest import _no_real_keys, home, provider  # noqa: F401


class Clone:
    """A clone on `main`, and the bare repository that it came from."""

    def __init__(self, folder):
        self.path, self.origin = folder / "clone", folder / "origin.git"
        for words in (
            ["init", "--bare", "-b", "main", self.origin],
            ["init", "-b", "main", self.path],
        ):
            subprocess.run(["git", *words], check=True, capture_output=True)
        self.git("remote", "add", "origin", self.origin)
        self.commit("page.md", "one\n")
        self.git("push", "origin", "main")

    def git(self, *words):
        author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", "-C", self.path, *author, *words], text=True).strip()

    def commit(self, name, text):
        (self.path / name).write_text(text)
        self.git("add", name)
        self.git("commit", "-m", f"Write {name}")

    @property
    def branches(self):
        return self.git("branch", "--list", "--format=%(refname:short)", "duly/*").split()

    @property
    def worktrees(self):
        return len(self.git("worktree", "list").splitlines()) - 1


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)
