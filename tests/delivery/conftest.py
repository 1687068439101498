import subprocess
import textwrap
from datetime import datetime

import pytest
from jobs.conftest import Office

from duly.delivery import alerts
from duly.jobs import scheduling
from duly.operations import inbox
from support.receivers import MailServer, Receiver


class PostOffice(Office):
    """It is noon, and the channel `team` is a chat."""

    def policies(self, text):
        self.write("policies/more.toml", text)

    def job(self, says="Hello", deliver="team", more=""):
        self.write("says.txt", "")
        (self.root / "says.txt").write_text(says)
        command = "echo >> runs.txt; cat says.txt"
        job = f"[job]\ncommand = '{command}'\ndeliver = {deliver!r}\n{textwrap.dedent(more)}"
        self.publish(job)

    @property
    def worked(self):
        return len((self.root / "runs.txt").read_text())

    def start(self, name="job", given=None):
        """Run it as far as it goes with no time passing."""
        run = scheduling.start(self, name, given)
        return self.after(0, run)

    def after(self, time, run):
        self.kit.advance(time)
        return self.kit.show(run, settle=False)

    def at(self, moment):
        self.kit.now = datetime.fromisoformat(moment)

    def alert(self):
        """Do a scheduler's chore."""
        started = alerts.dispatch(self.engine)
        self.kit.advance(0)
        return started

    @property
    def inbox(self):
        return inbox.items(self.ledger)


@pytest.fixture
def chat():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def owner():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def mail():
    with MailServer() as server:
        yield server


@pytest.fixture
def post(kit, tmp_path, monkeypatch, chat, owner):
    (root := tmp_path / "office").mkdir()
    monkeypatch.chdir(root)
    post = PostOffice(kit, root)
    post.write(
        "policies/channels.toml",
        f"""
        channels.team = {{ url = "{chat.apprise_url}" }}
        channels.me = {{ url = "{owner.apprise_url}", own = true }}
        """,
    )
    post.at("2027-03-01T12:00Z")
    return post


def git(*words):
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *who, *map(str, words)], text=True).strip()


@pytest.fixture
def clone(tmp_path):
    remote, clone = tmp_path / "remote.git", tmp_path / "clone"
    git("init", "-q", "--bare", "-b", "main", remote)
    git("init", "-q", "-b", "main", clone)
    git("-C", clone, "commit", "-q", "--allow-empty", "-m", "First")
    git("-C", clone, "remote", "add", "origin", remote)
    git("-C", clone, "push", "-q", "origin", "main")
    return clone
