import json
import os
import tomllib
from types import SimpleNamespace

import pytest

from duly.config.workspace import Workspace
from duly.importers import importing
from duly.importers.originals import originals
from duly.jobs.policy import JobPolicy


class Home:
    """A workspace that imports in this process, on a host with no schedulers of its own."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "site"
        (self.root / "beat").mkdir(parents=True)
        self.deployment = SimpleNamespace(workspace=Workspace(self.root), engine=None)

    def source(self, content, name="source"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def take(self, content, name="source", **options):
        return self.take_file(self.source(content, name), **options)

    def take_file(self, path, **options):
        return importing.import_jobs(self.deployment, str(path), **{"tz": "UTC"} | options)

    def one(self, content, **options):
        """Import one job, and return its table and its notes."""
        (account,) = self.take(content, **options).jobs
        assert account.outcome == "imported", account.reason
        return self.tables[account.name], " ".join(account.notes)

    @property
    def text(self):
        return "".join(path.read_text() for path in sorted(self.root.glob("beat/*.toml")))

    @property
    def tables(self):
        return tomllib.loads(self.text)

    @property
    def policies(self):
        files = sorted(self.root.glob("policies/*.toml"))
        return tomllib.loads("\n".join(path.read_text() for path in reversed(files)))

    def originals(self):
        jobs = [
            SimpleNamespace(name=name, policy=JobPolicy.parse(table))
            for name, table in self.tables.items()
        ]
        return list(originals(jobs).values())

    def installed_crontab(self, script):
        """Stand in for the `crontab` program."""
        self.source(f"#!/bin/sh\n{script}\n", "bin/crontab").chmod(0o755)


@pytest.fixture
def home(tmp_path, monkeypatch):
    keyless = {name: x for name, x in os.environ.items() if not name.endswith("_API_KEY")}
    monkeypatch.setattr(os, "environ", keyless)  # .env is loaded into it
    home = Home(tmp_path)
    home.installed_crontab("echo no crontab for you >&2; exit 1")
    return home


@pytest.fixture(autouse=True)
def _no_real_schedulers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HERMES_HOME", str(tmp_path / "hermes"))
    monkeypatch.setenv("OPENCLAW_STATE_DIR", str(tmp_path / "openclaw"))
