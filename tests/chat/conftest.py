import threading
from contextlib import contextmanager

import pytest
from delivery.conftest import PostOffice

from duly.chat import poller, pollers
from support.receivers import Receiver
from support.telegram import Telegram


class ChatOffice(PostOffice):
    """Its job delivers to `readers`."""

    def ask(self, says="Hello", more="approve = true"):
        self.job(says, "readers", more)
        run = self.start()
        self.alert()
        return run

    def fail(self, more=""):
        """Run a job that fails until the file `mended` exists."""
        self.publish(f"[job]\ncommand = 'echo >> runs.txt; test -e mended'\n{more}")
        run = self.start()
        self.alert()
        return run

    @contextmanager
    def scheduler(self):
        """Do what a scheduler does for chats, in threads as it does."""
        running = pollers.Pollers(self.engine)
        (thread := threading.Thread(target=running.run, daemon=True)).start()
        try:
            yield
        finally:
            running.stopping.set()
            thread.join()


@pytest.fixture
def readers():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def office(kit, tmp_path, monkeypatch, readers):
    (root := tmp_path / "office").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr(poller, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(poller, "LEASE_SECONDS", 60)
    monkeypatch.setattr(poller, "CONTESTED_SECONDS", 0.1)
    monkeypatch.setattr("duly.chat.telegram.POLL_SECONDS", 1)
    monkeypatch.setattr("duly.config.watcher._SETTLE_SECONDS", 0)
    office = ChatOffice(kit, root)
    office.write("policies/readers.toml", f'channels.readers.url = "{readers.apprise_url}"')
    office.at("2027-03-01T12:00Z")
    yield office
    for thread in threading.enumerate():  # none may outlive the test's server
        if thread.name == "chat":
            thread.join()


@pytest.fixture
def telegram(office):
    with Telegram() as telegram:
        office.policies(telegram.channel())
        yield telegram
