"""A SQLite index of where each run and graph is. It can be rebuilt from the files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from duly.archive.files import FORMAT
from duly.errors import DulyError, UsageError

if TYPE_CHECKING:
    import sqlite3

NAME = "index.sqlite"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (file INTEGER PRIMARY KEY AUTOINCREMENT, name UNIQUE, size, damaged);
CREATE TABLE IF NOT EXISTS graphs (hash PRIMARY KEY, file, offset) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS runs (id UNIQUE, name, state, created, ended, first_slot, file, offset);
CREATE INDEX IF NOT EXISTS by_time ON runs (created);
CREATE INDEX IF NOT EXISTS by_name ON runs (name, created);
CREATE INDEX IF NOT EXISTS by_state ON runs (state, ended) WHERE state != 'succeeded';
CREATE INDEX IF NOT EXISTS by_both ON runs (name, state, created) WHERE state != 'succeeded';
CREATE INDEX IF NOT EXISTS by_range ON runs (name, first_slot) WHERE first_slot IS NOT NULL;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@contextmanager
def opened(folder: Path) -> Iterator[sqlite3.Connection]:
    """Connect anew for each use, which is quick, and safe across threads and forks."""
    import sqlite3

    try:
        with closing(sqlite3.connect(folder / NAME, timeout=60)) as index:
            if (found := index.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise UsageError(
                    f"The archive in {folder} has format {found}, and this duly reads up to "
                    f"{FORMAT}. Upgrade duly."
                )
            if not found:
                index.executescript(_SCHEMA)
            yield index
    except sqlite3.OperationalError as error:  # a full disk, among others
        raise DulyError(f"{folder / NAME} cannot be used: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise DulyError(
            f"{folder / NAME} is damaged: {error}. Delete it, and it is rebuilt from the files."
        ) from error
