import textwrap
from datetime import datetime
from types import SimpleNamespace

import pytest

from duly.config.workspace import Workspace
from duly.jobs import overview, scheduling
from duly.jobs.publisher import Publisher
from duly.jobs.registry import JobRegistry
from duly.schedule.entries import Entries


class Office:
    """A workspace's jobs on the real scripts, with the scheduler driven by hand and a fast clock.

    It stands in for a Deployment too.
    """

    has_history = True

    def __init__(self, kit, root):
        self.kit, self.root, self.ledger, self.engine = kit, root, kit.ledger, kit.engine
        self.workspace = self.engine.workspace = Workspace(root)
        self.write("policies/zone.toml", 'tz = "UTC"')
        self.restart()

    def restart(self):
        redbeat = SimpleNamespace(key_prefix="redbeat:", schedule_key="redbeat::schedule")
        self.clock = Entries(self.engine.ledger, redbeat)

    def write(self, name, text):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    @property
    def registry(self):
        return JobRegistry.read(self.engine)

    def reread(self):
        return self.registry

    def publish(self, text=None, at=None):
        if at:
            self.kit.now = datetime.fromisoformat(at)
        if text is not None:
            self.write("beat/jobs.toml", text)
        Publisher(self.engine, self.clock).publish(self.registry)

    def tick(self, at, work=True):
        """Let the scheduler look once at this time, as if it had been down until then."""
        self.kit.now = datetime.fromisoformat(at)
        while (seen := self.clock.timetable.look(1000))[2]:
            self.clock.fire(seen[2], seen[1])
        if work:
            self.kit.advance(0)

    def run(self, name, given=None):
        return self.kit.show(scheduling.start(self, name, given))

    def slots(self, name, format="%H:%M"):
        """Return each slot's time and outcome, oldest first."""
        found = sorted(overview.why(self, name, 1000), key=lambda each: each.slot or self.kit.now)
        return [(each.slot and each.slot.strftime(format), each.state) for each in found]


@pytest.fixture
def office(kit, tmp_path, monkeypatch):
    (root := tmp_path / "office").mkdir()
    monkeypatch.chdir(root)
    return Office(kit, root)
