"""The last release, taken from git. `make test-upgrade` runs this folder."""

import subprocess
from pathlib import Path

import pytest

RELEASE = "3cbd07a"  # 0.1.0


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The root of its tree. Its dependencies are among those of `dev`, so it needs no install."""
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", RELEASE], cwd=root, capture_output=True)
    assert archive.stdout, f"This needs a clone with the history of {RELEASE}: {archive.stderr}"
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder
