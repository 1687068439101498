"""Strict mypy on user code, which finds duly as an installed package."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# What mypy knows of Celery when celery-types is not installed: nothing.
NO_STUBS = (
    "[mypy-celery.*,kombu.*,billiard.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true"
)


def mypy(folder, cache, settings, *files):
    (folder / "mypy.ini").write_text(f"[mypy]\nstrict = true\n{settings}")
    command = [sys.executable, "-m", "mypy", "--cache-dir", cache, *files]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy_accepts_right_code_and_rejects_wrong_code(tmp_path, cache):
    mypy(tmp_path, cache.mkdir("mypy"), "", HERE / "accepted.py", HERE / "rejected.py")


def test_steps_and_options_are_still_checked_without_celery_types(tmp_path, cache):
    checked, _, _ = (HERE / "rejected.py").read_text().partition("# These need celery-types.")
    (tmp_path / "rejected.py").write_text(checked)
    mypy(tmp_path, cache.mkdir("mypy-without-stubs"), NO_STUBS, "rejected.py")
