"""The record of runs, steps, slots and effects, and the only code that knows Redis keys."""

from functools import partial
from typing import Self

from duly import identity
from duly.archive import Archive
from duly.ledger import safety
from duly.ledger.browse import Browser
from duly.ledger.graphs import Graphs
from duly.ledger.history import History
from duly.ledger.jobs import Jobs
from duly.ledger.link import Link
from duly.ledger.notices import Notices
from duly.ledger.outbox import Outbox
from duly.ledger.runs import Launch, Record, Runs
from duly.ledger.sessions import Sessions
from duly.ledger.spend import Spend
from duly.ledger.tokens import Tokens
from duly.ledger.values import Values
from duly.ledger.work import Leases
from duly.server import PrivateServer
from duly.workspace import Workspace

__all__ = ["Launch", "Ledger", "Link", "Record"]


class Ledger:
    def __init__(self, link: Link, archive: Archive | None = None) -> None:
        self.link, self.archive = link, archive or Archive()
        self.graphs = Graphs(link, self.archive)
        self.values = Values(link, self.archive)
        self.runs = Runs(link, self.graphs, self.values)
        self.history = History(link, self.archive)
        self.browser = Browser(link, self.archive)
        self.sessions = Sessions(link)
        self.jobs = Jobs(link)
        self.notices = Notices(link)
        self.outbox = Outbox(link)
        self.leases = Leases(link)
        self.spend = Spend(link, self.archive)
        self.tokens = Tokens(link)

    @classmethod
    def of(cls, workspace: Workspace) -> Self:
        """Return a workspace's ledger. The private server starts when it is first needed."""
        url, archive, root = workspace.outside_url(), Archive.under(workspace.root), workspace.root
        if url:
            ledger = cls.at(url, archive, identity.id_of(root))

            def before_work() -> None:
                safety.check(ledger.link)
                identity.note_shared(root)

            ledger.link.before_work = before_work
            return ledger
        server, asked_for = PrivateServer.of(workspace), workspace.asks_for_private()

        def prepare() -> None:
            if not asked_for and not server.in_use:
                identity.refuse_if_shared(root)
            server.ensure()

        link = Link(server.url, prepare=prepare)
        link.shortage = server.shortage
        return cls(link, archive)

    @classmethod
    def at(cls, url: str, archive: Archive, workspace: str | None = None) -> Self:
        """Return the ledger on a user's own server, which gets no work unless it is safe."""
        link = Link(url, workspace=workspace)
        link.before_work = partial(safety.check, link)
        return cls(link, archive)
