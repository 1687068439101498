"""Finds the ledger's history, and refuses any other.

The first process to need a history makes it, and the ledger records its id and its place. So no host
starts a second one, and a process in another folder of the same host finds the SQLite file.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

from duly import extras
from duly.config import identity
from duly.errors import HistoryUnavailable
from duly.history import format_1_archive
from duly.history.database import Database, SQLite
from duly.ledger import keys, replies, safety
from duly.ledger.connection import Connection

SETTING = "DULY_HISTORY_URL"
"""The Postgres that holds history, by default a SQLite file in `.duly`."""
ARCHIVE = "DULY_ARCHIVE"
"""The folder of 0.1.0's archive, by default `.duly/archive`. It is imported into history."""
FILE = ".duly/history.sqlite"
NEW_HISTORY = "new-history"  # the risk that a user accepts to give up a history that is lost


def postgres(url: str) -> Database:
    if not extras.is_installed("postgres"):
        command = extras.install_command("postgres")
        raise HistoryUnavailable(
            f"{SETTING} needs a driver that is not installed. Run `{command}`."
        )
    from duly.history.postgres import Postgres

    return Postgres(url)


class Location:
    def __init__(self, connection: Connection, root: Path | None = None) -> None:
        """Without the `root` of this host's files, it only follows what the ledger has recorded."""
        self._connection, self.root = connection, root
        self._found: tuple[bytes, Database] | None = None  # with its id
        self.url: str | None = None  # in place of the setting

    def find(self, needed: bool) -> Database | None:
        """Unless it is `needed`, return None where there is no history yet."""
        own, place = self._connection.call("HMGET", keys.META, "history", "history_place")
        if self._found and self._found[0] == own:
            return self._found[1]
        if not own and not needed and not self._may_have_runs():
            return None
        database = self._recorded(own.decode(), place.decode()) if own else None
        if not database:
            self.adopt(self.configured(), replaces=own)
            return self.find(needed)  # another process may have been first
        if format_1_archive.import_files(database, self._old_files()):
            self.adopt(database, replaces=own)
        self._found = own, database
        return database

    def forget(self) -> None:
        """Have the next use look for the database, and check it, anew."""
        self._found = None

    def configured(self) -> Database:
        """Return this host's own choice of database, whatever the ledger has recorded."""
        if url := self._url():
            return postgres(url)
        if not self.root:
            raise HistoryUnavailable(f"This ledger has no history. Set {SETTING}.")
        is_new = not (folder := (self.root / FILE).parent).exists()
        database = SQLite.create(self.root / FILE)
        if is_new:  # as in an adopted app's repository, whose own .gitignore does not list it
            with suppress(OSError):
                (folder / ".gitignore").write_text("*\n")
        return database

    def is_configured(self) -> bool:
        return bool(self._url())

    def is_postgres(self) -> bool:
        """Whether the ledger has recorded a history in Postgres."""
        place = self._connection.call("HGET", keys.META, "history_place")
        return bool(place and place.startswith(b"postgresql://"))

    def checked(self, database: Database) -> dict[str, str]:
        """Make a database ready to be this workspace's history, and return its `meta`."""
        meta, workspace = database.migrate(), identity.id_of(self.root) if self.root else None
        if workspace and not isinstance(database, SQLite) and meta.get("workspace") != workspace:
            if "workspace" in meta:
                raise HistoryUnavailable(
                    f"The history at {database.place} belongs to another workspace. Give each a "
                    f"database of its own in {SETTING}."
                )
            database.note("workspace", workspace)
        return meta

    def adopt(self, database: Database, *, replaces: bytes | None) -> None:
        """Make a database the ledger's history, unless that is no longer the one that it `replaces`."""
        meta = self.checked(database)
        host = f"{socket.gethostname()}:" * isinstance(database, SQLite)
        request = {"id": meta["id"], "place": host + database.place}
        request["replaces"] = (replaces or b"").decode()
        has_runs = bool(database.query("SELECT 1 FROM runs LIMIT 1"))
        self._connection.run(replies.ADOPT_HISTORY, {**request, "has_runs": has_runs})

    def _url(self) -> str:
        return os.environ.get(SETTING, "").strip() if self.url is None else self.url

    def _old_files(self) -> list[Path]:
        folder = os.environ.get(ARCHIVE) or ".duly/archive"
        return format_1_archive.files(self.root / folder) if self.root else []

    def _may_have_runs(self) -> bool:
        return bool(self.root and (self._url() or (self.root / FILE).exists() or self._old_files()))

    def _recorded(self, own: str, place: str) -> Database | None:
        """Return the history with this id. None means that the user has asked for a new one."""
        is_file, url = not place.startswith("postgresql://"), self._url()
        # The file may have moved with its workspace, or be on a volume that has another path here.
        paths = [Path(place.partition(":")[2]), *([self.root / FILE] if self.root else [])]
        files = [SQLite(path) for path in paths if is_file and os.path.exists(path)]
        for database in [postgres(url)] if url else files:
            if database.meta().get("id") == own:
                database.migrate()
                if database.place != place.partition(":")[2] and is_file:
                    self.adopt(database, replaces=own.encode())
                return database
        if NEW_HISTORY in safety.accepted() and self.root:
            return None
        if is_file:
            fix = "Run `duly move --history URL` on that host, to share it in Postgres"
        else:
            fix = f"Set {SETTING} to that database"
        problem = f"{SETTING} names another" if url else "this host cannot reach it"
        raise HistoryUnavailable(
            f"The history is at {place}, and {problem}. {fix}. If it is lost, restore a backup, or "
            f"start once with {safety.SETTING}={NEW_HISTORY}."
        )
