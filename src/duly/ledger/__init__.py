"""The record of runs, steps, slots and effects, in Redis. Features keep their own keys beside it.

docs/architecture.md has the rules that every script must keep. Beyond those:

- records.py defines the records, and replies.py the replies. The Lua is linted against the first,
  and the tests check all that is stored and replied against both.
- An error in one run's part of a script fails only that run (lua/lib/damage.lua), and repair.lua
  corrects the indexes from the records.
- Locks, concurrency limits, rates, overlap and ordering are all semaphores (lua/lib/semaphores.lua).
- A retry begins a new generation of its run, which reuses the steps' records (lua/lib/graph.lua).
- There is one clock. It is the server's, unless the request names a time, as the test kit's do.
- An ended run is saved in history within seconds, and again after each later write (saving.py). Any
  key outside its hash and its log needs an expiry or a bound.
- Work never waits for history's database. Code that must go on without it reads `history.in_redis`,
  or reads inside `store.if_reachable()`.
- An older duly refuses a ledger of a newer format, and migration.py converts an older one.
"""

from functools import partial
from pathlib import Path
from typing import Self

from duly.config import identity
from duly.config.workspace import Workspace
from duly.graph import Graph
from duly.history import Store
from duly.ledger import migration, safety
from duly.ledger.async_runs import AsyncRuns
from duly.ledger.connection import Connection
from duly.ledger.graphs import Graphs
from duly.ledger.history import History
from duly.ledger.location import Location
from duly.ledger.notices import Notices
from duly.ledger.records import RunRecord, StepRecord
from duly.ledger.renames import Renames
from duly.ledger.runs import NewRun, Runs
from duly.ledger.schedules import Jobs
from duly.ledger.spend import Spend
from duly.ledger.tasks import Tasks
from duly.ledger.updates import Updates
from duly.ledger.values import Values
from duly.ledger.work import Leases
from duly.server.private import PrivateServer

__all__ = ["Connection", "Ledger", "NewRun", "RunRecord", "StepRecord"]


class Ledger:
    def __init__(self, connection: Connection, root: Path | None = None) -> None:
        """With no `root` for this host's files, it reads the ledger's history but never makes one."""
        self.connection, self.location = connection, Location(connection, root)
        self.store = Store(self.location.find)
        self.graphs = Graphs(connection, self.store)
        self.values = Values(connection, self.store)
        self.runs = Runs(connection, self.graphs, self.values)
        self.tasks = Tasks(connection)
        self.history = History(connection, self.values)
        self.async_runs = AsyncRuns(connection, self.runs)
        self.updates = Updates(connection, self.runs, self.history, self.async_runs)
        self.jobs = Jobs(connection)
        self.renames = Renames(connection, self.store)
        self.notices = Notices(connection)
        self.leases = Leases(connection)
        self.spend = Spend(connection, self.store)

    @classmethod
    def of(cls, workspace: Workspace) -> Self:
        """Return a workspace's ledger. The private server starts when it is first needed."""
        url, root = workspace.outside_url(), workspace.root
        if url:
            ledger = cls.at(url, root, identity.id_of(root))

            def before_work() -> None:
                safety.check(ledger.connection)
                identity.note_shared(root)

            ledger.connection.before_work = before_work
            return ledger
        server, asked_for = PrivateServer.of(workspace), workspace.asks_for_private()

        def prepare() -> None:
            if not asked_for and not server.in_use:
                identity.refuse_if_shared(root)
            server.ensure()

        connection = Connection(server.url, prepare=prepare)
        connection.shortage = server.shortage
        connection.migrate = partial(migration.migrate, folder=root / ".duly")
        ledger = cls(connection, root)
        if identity.is_shared(root):  # the setting is then the shared ledger's
            ledger.location.url = ""
        return ledger

    @classmethod
    def at(cls, url: str, root: Path, workspace: str | None = None) -> Self:
        """Return the ledger on a user's own server, which gets no work unless it is safe.

        This host's files for it are under `root`.
        """
        connection = Connection(url, workspace=workspace)
        connection.before_work = partial(safety.check, connection)
        connection.migrate = partial(migration.migrate, folder=root / ".duly")
        return cls(connection, root)

    def graph_of(self, run: str, frame: str) -> Graph:
        """Return a run's graph, or with a `frame`, that of a canvas that one of its steps returned."""
        record = self.history.fields(run, "frame", [frame])[frame] if frame else self.runs.get(run)
        return self.graphs.load(record["graph"])
