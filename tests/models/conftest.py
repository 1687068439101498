import os
import ssl
import textwrap
from datetime import UTC, datetime

import pytest

from duly.ai.settings import KEY_NAMES
from duly.config.workspace import Workspace
from duly.jobs import scheduling
from duly.jobs.current import job_registry
from duly.jobs.registry import JobRegistry
from duly.ledger import notices
from duly.operations.deployment import Deployment
from support.provider import Provider, policies


@pytest.fixture(autouse=True)
def _no_real_keys():
    """No test can reach a real provider, and what one loads from a .env ends with it."""
    before = dict(os.environ)
    for name in (name for names in KEY_NAMES.values() for name in names):
        os.environ.pop(name, None)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch):
    """Loopback needs none, and the kit would read them all for each step's new client."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda *_: None)


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


class Home:
    """A workspace whose jobs run on the test kit, at noon on a Wednesday."""

    def __init__(self, root, kit):
        self.root, self.kit, self.ledger = root, kit, kit.ledger
        kit.engine.workspace, kit.now = Workspace(root), datetime(2027, 2, 3, 12, tzinfo=UTC)
        self.write("policies/zone.toml", 'tz = "UTC"')
        self.jobs("")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def jobs(self, text):
        self.write("beat/jobs.toml", text)

    def job(self, options="", model="local/tiny"):
        """Define one prompt job, named "job"."""
        self.jobs(f'[job]\nprompt = "Go."\nmodel = "{model}"\n{textwrap.dedent(options)}')

    def settings(self, text):
        self.write("policies/own.toml", text)

    @property
    def deployment(self):
        deployment = Deployment()
        deployment.engine, deployment.ledger = self.kit.engine, self.ledger
        return deployment

    @property
    def problems(self):
        return JobRegistry.read(self.kit.engine).problems

    def start(self, name="job", given=None):
        """Start a run, and let no time pass."""
        run = scheduling.start(self.deployment, name, given)
        self.kit.advance(0)
        return self.kit.show(run, settle=False)

    def run(self, name="job", given=None):
        return self.kit.show(self.start(name, given))

    def fire(self, name="job"):
        """Run a job as the scheduler would for a slot that is now."""
        new_run = job_registry(self.deployment).prepare_run(name)
        new_run.slot = int(self.kit.now.timestamp())
        run = self.ledger.runs.submit(new_run, f"{name}@{new_run.slot}")
        self.kit.advance(0)
        return self.kit.show(run, settle=False)

    @property
    def alerts(self):
        keys = [key for key, address in self.ledger.history.inbox() if address == notices.ADDRESS]
        return [self.ledger.notices.get(key)["text"] for key in keys]

    def stored(self):
        """Return all that the ledger's server has been told."""
        self.ledger.connection.call("PING")
        files = (self.root.parent / "redis").rglob("*.aof")
        return b"".join(path.read_bytes() for path in files).decode(errors="replace")


@pytest.fixture
def home(tmp_path, kit, provider, monkeypatch):
    home = Home(tmp_path / "home", kit)
    home.write("policies/providers.toml", policies(provider))
    monkeypatch.chdir(home.root)
    return home


@pytest.fixture
def model_site(site, provider):
    """A workspace for real workers."""
    site.write("policies/providers.toml", policies(provider))
    return site
