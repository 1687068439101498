"""The release's own examples and catalogue, unchanged, pass the release's own tests under this code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.fixture
def tree(release, tmp_path):
    """The release without its source, and with the present fixtures, which know the present internals."""
    shutil.copytree(release, tree := tmp_path / "tree", ignore=shutil.ignore_patterns("src"))
    shutil.copytree(TESTS / "support", tree / "tests/support", dirs_exist_ok=True)
    for name in ("conftest.py", "workspace/conftest.py"):
        shutil.copy(TESTS / name, tree / "tests" / name)
    return tree


def replace(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def passes(tree, *arguments):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:schemathesis",
        *arguments,
    ]
    done = subprocess.run(command, cwd=tree, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_examples_of_its_manual(tree):
    tests = tree / "tests/test_docs.py"
    replace(tests, "duly.policies.jobs", "duly.jobs.policy")
    replace(tests, "duly.policies.settings", "duly.config.settings")
    passes(tree, tests, "-k", "examples")


@pytest.mark.timeout(600)
def test_its_catalogue(tree):
    (tree / "flows/next_topics.sh").touch()  # the fixture copies it
    replace(tree / "tests/workspace/conftest.py", "Write one script for Block", "Write one script")
    # Its mail flows name a charset, so they have always needed a server that takes one.
    replace(tree / "tests/support/imap.py", 'if "CHARSET" in keys:', "if False:")
    tests = tree / "tests/workspace/test_catalogue.py"
    replace(tests, "duly.operations.history import runs", "duly.jobs import scheduling as runs")
    replace(tests, "world.catalogue", "world.registry")
    replace(tests, "world.reread()", "world.registry")
    passes(tree, tests)
