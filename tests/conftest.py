import gc
from contextlib import suppress

import pytest
import redis

from duly import secrets
from duly.celery import registry
from duly.ledger import Connection
from duly.testing.kit import Kit
from support import Server, Site, records


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    gc.freeze()  # or each full collection would walk all that the test modules have imported


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "redis")
    yield server
    server.kill()


@pytest.fixture(scope="session")
def postgres():
    """One server for this process's tests, each of which takes a database of its own."""
    from support.postgres import Postgres  # its driver is slow to import

    server = Postgres()
    yield server
    server.close()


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
def kit(server, request, caplog, monkeypatch):
    """The test kit on a real server: real scripts, no workers, and a clock that skips.

    Every reply and every stored record is checked against its type.
    """
    run_once, mistyped = Connection.run_once, set()

    def checked(connection, script, *more):
        reply = run_once(connection, script, *more)
        mistyped.update(records.faults(reply, script.reply, script.name))
        return reply

    monkeypatch.setattr(Connection, "run_once", checked)
    with Kit(url=server.url) as kit:
        kit.really_sends = True  # to the receivers that a test has started
        yield kit
    if not request.node.get_closest_marker("damages"):
        assert not [x.message for x in caplog.get_records("call") if "was stuck" in x.message]
        with suppress(redis.ConnectionError):  # the test may have killed the server
            mistyped.update(records.stored_faults(redis.Redis.from_url(server.url, protocol=2)))
        assert not mistyped


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    """A process hides a secret for as long as it lives, and tests share theirs."""
    for name, blank in {
        "_learned": {},
        "_environment": {},
        "_reload": None,
        "_next_scan": 0,
    }.items():
        monkeypatch.setattr(secrets, name, blank)
    secrets._all_spellings.cache_clear()
    yield
    secrets._all_spellings.cache_clear()


@pytest.fixture(autouse=True)
def _forget_definitions():
    """Steps and flows that a test defines end with it."""
    before = dict(registry.tasks)
    yield
    for name, task in list(registry.tasks.items()):
        if name not in before and not (task.origin.at_module_level or task.is_built_in):
            del registry.tasks[name]
