"""Real programs, which `make test-real` installs. Any model that they call is on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from models.conftest import _no_real_keys, home, model_site, provider  # noqa: F401

from support import free_port, kill_family, until

PROGRAMS = Path(sys.prefix, "real")


@pytest.fixture(autouse=True)
def user(_no_real_keys, tmp_path):  # noqa: F811
    """A home folder, and an environment with no login of yours and a proxy that leads nowhere."""
    assert (PROGRAMS / "installed").exists(), "Run this suite with `make test-real`."
    (folder := tmp_path / "user").mkdir()
    path = f"{PROGRAMS}/node_modules/.bin:{os.environ['PATH']}"
    kept = {name: x for name, x in os.environ.items() if name.startswith(("DULY_", "PYTEST_"))}
    os.environ.clear()
    os.environ.update(kept, PATH=path, HOME=str(folder), LANG="C.UTF-8", NO_PROXY="127.0.0.1")
    os.environ["HTTPS_PROXY"] = os.environ["HTTP_PROXY"] = f"http://127.0.0.1:{free_port()}"
    return folder


@pytest.fixture
def serve(tmp_path):
    """Start a server, and return once its log says `ready`."""
    started = []

    def serve(*command, ready):
        with (log := tmp_path / f"server{len(started)}.log").open("w") as output:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        started.append(process)
        until(lambda: ready in log.read_text() or process.poll() is not None, 150)
        assert process.poll() is None, log.read_text()

    yield serve
    for process in started:
        if process.poll() is None:
            kill_family(process)
