import pytest

from duly import secrets
from duly.celery import registry
from duly.testing.kit import Kit
from support import Server, Site


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "redis")
    yield server
    server.kill()


@pytest.fixture
def site(tmp_path, server, request):
    """A workspace on a real server of its own, which the test may kill."""
    site = Site(tmp_path / "site", server)
    yield site
    site.close()
    if not request.node.get_closest_marker("damages"):
        assert not [x.log for x in site.processes if "was stuck" in x.log.read_text()]


@pytest.fixture
def private_site(tmp_path):
    """A workspace with default settings, and so with the private server."""
    site = Site(tmp_path / "site")
    yield site
    site.close()


@pytest.fixture
def kit(server, request, caplog):
    """The test kit on a real server: real scripts, no workers, and a clock that skips."""
    with Kit(url=server.url) as kit:
        kit.really_sends = True  # to the receivers that a test has started
        yield kit
    if not request.node.get_closest_marker("damages"):
        assert not [x.message for x in caplog.get_records("call") if "was stuck" in x.message]


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    """A process hides a secret for as long as it lives, and tests share theirs."""
    for name, blank in {"_learned": {}, "_environment": {}, "_look": None, "_next_look": 0}.items():
        monkeypatch.setattr(secrets, name, blank)
    secrets._spelt.cache_clear()
    yield
    secrets._spelt.cache_clear()


@pytest.fixture(autouse=True)
def _forget_definitions():
    """Steps and flows that a test defines end with it."""
    before = dict(registry.tasks)
    yield
    for name, task in list(registry.tasks.items()):
        if name not in before and not task.origin.lasting:
            del registry.tasks[name]
